"""The environment variables that the command reads."""

KEY_VARIABLE = "MCP_TOOL_ROUTER_KEY"
API_KEY_VARIABLE = "MCP_TOOL_ROUTER_API_KEY"  # for the model that writes examples
