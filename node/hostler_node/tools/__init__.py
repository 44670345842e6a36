"""A model's MCP tools: who hosts them, their listing, and searching it."""
