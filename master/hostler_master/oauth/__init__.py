"""OAuth in three roles: client of the sign-on provider, server for MCP clients, and client of MCP servers.

Authlib and the MCP SDK take a second to import, so the modules that need them are loaded at first use.
"""
