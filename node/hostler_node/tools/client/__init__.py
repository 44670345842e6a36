"""The MCP client for servers that the node hosts. Only this folder imports the MCP SDK."""
