"""The MCP servers that run once for each owner, with that owner's secrets, tokens and folder."""
