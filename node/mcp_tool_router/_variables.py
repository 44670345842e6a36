"""The environment variables that the command reads."""

KEY_VARIABLE = "MCP_TOOL_ROUTER_KEY"
