"""The routes that serve and rank MCP tools."""
