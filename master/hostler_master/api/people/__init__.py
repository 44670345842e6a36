"""The routes by which people sign in, let MCP clients in, and keep their own keys and secrets."""
