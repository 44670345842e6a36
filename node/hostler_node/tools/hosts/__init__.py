"""The two programs that can run a model's MCP servers: its backend, or the node."""
