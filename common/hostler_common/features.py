"""What a master or a node can do beyond route version 1. Each side lists its own in the handshake.

The route version never changes, so that any node can join any master. A peer that lists nothing has
none of these, and a name that we do not know is ignored.
"""

TRAILER = "trailer"  # a reply ends with the node's part of the request's record
TOOL_PATTERNS = "tool_patterns"  # the node hides the tools outside a request's patterns
RELOAD = "reload"  # the node reads its config again when asked
TOOLSETS = "toolsets"  # the node obeys a server's filters, prefix and variables
MCP_METHODS = "mcp_methods"  # the MCP operation, progress, and results that ask for input
DECLARATIONS = "declarations"  # the node takes orders, and resolves hub names for its master
OLLAMA = "ollama"  # the node translates Ollama's API, and describes its models
LEARNING = "learning"  # the node makes lessons of tool calls, and ranks with what it is taught

FEATURES = frozenset({TRAILER, TOOL_PATTERNS, RELOAD, TOOLSETS, MCP_METHODS, DECLARATIONS, OLLAMA, LEARNING})
