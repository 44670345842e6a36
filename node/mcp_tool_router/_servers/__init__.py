"""Reads MCP servers' definitions, connects to them, and hides their secrets.

`mcp-tool-router serve` and Hostler's node share this package. It is not part of the library's API.
"""
