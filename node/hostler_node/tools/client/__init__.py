"""Runs the MCP servers that the node hosts. Of the node, only this folder imports the MCP SDK."""
