"""How an engine runs MCP servers by itself, if it can. No I/O."""

from pathlib import Path
from typing import Any

from hostler_common.config.settings import Config
from hostler_mcp.definition import ServerConfig

USE_NODE = 'set "router_mcp_host": "node"'


class ToolHosting:
    takes_urls = True  # It can reach HTTP servers, as well as start programs.

    def defaults(self, config: Config) -> dict[str, Any]:
        """Returns the keys that the engine reads in a server's definition beyond the usual, with values."""
        return {}

    def unsupported_keys(self, server: ServerConfig) -> list[str]:
        """Returns the keys of this definition that the engine would ignore."""
        used = {
            "includeTools": server.include_tools not in (None, ["*"]),
            "excludeTools": server.exclude_tools,
            "prefix": server.prefix,
            "scope": server.is_personal,
        }
        return [key for key, is_used in used.items() if is_used]

    def command(self, server: ServerConfig) -> list[str]:
        """Returns the command line by which the engine is to start a server."""
        return [server.command, *server.args]

    def overlay(self, servers_file: Path) -> dict[str, Any] | None:
        """Returns the settings that name `servers_file`, if the engine's users expect a file of them."""
        return None
