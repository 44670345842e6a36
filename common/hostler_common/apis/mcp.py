"""The MCP methods besides those for tools, which all cross the node route as one operation.

Also how a reply that reports progress crosses it: as JSON lines, of which the last holds the outcome.
"""

from typing import NamedTuple

import msgspec


class Method(NamedTuple):
    capability: str  # that a model must have
    items: str = ""  # for a listing, the result's member that holds them
    named_by: str = ""  # the parameter that names its target, which modern clients repeat in `Mcp-Name`
    has_cache_hints: bool = True


METHODS = {
    "prompts/list": Method("prompts", items="prompts"),
    "prompts/get": Method("prompts", named_by="name", has_cache_hints=False),
    "resources/list": Method("resources", items="resources"),
    "resources/templates/list": Method("resources", items="resourceTemplates"),
    "resources/read": Method("resources", named_by="uri"),
    "completion/complete": Method("completions", has_cache_hints=False),
}
CAPABILITIES = ("tools", "prompts", "resources", "completions")
# The master's own question, for a handshake. It starts the servers, and gives a list from CAPABILITIES.
ASK_CAPABILITIES = "capabilities"

CLIENT_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
PROGRESS_LINES = "application/x-ndjson"


class ProgressLine(msgspec.Struct, omit_defaults=True):
    """Has exactly one member."""

    progress: dict[str, float | int | str] | None = None  # a notification's parameters, without its token
    result: msgspec.Raw = msgspec.Raw()
    error: msgspec.Raw = msgspec.Raw()
