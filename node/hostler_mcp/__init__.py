"""The MCP client that Hostler's node and `mcp-tool-router serve` share. It is not a public library.

It reads server definitions from config files, keeps sessions open, and removes secrets from their output.
"""
