"""Follows KoboldCpp's log as it starts its MCP servers, the only account of how they fared. No I/O."""

import asyncio
from collections.abc import Mapping, Sequence

from hostler_mcp.definition import ServerConfig


class ToolLog:
    """KoboldCpp starts every server, and then greets each, both in the order of their names.

    A failure of the first step follows the server's name. One of the second names nobody.
    """

    def __init__(self, servers: Mapping[str, ServerConfig]) -> None:
        self.is_complete = asyncio.Event()
        self._servers = dict(sorted(servers.items()))
        self._starting = ""
        self._not_started: dict[str, str] = {}
        self._not_greeted: list[str] = []
        self._its_output: str | None = None  # the last line of a server that has just ended

    def read(self, line: str) -> None:
        line = line.strip()
        if self.is_complete.is_set():
            return
        if line.startswith(("Completed load of MCP json file", "Failed to parse MCP json file")):
            self.is_complete.set()
        elif line.startswith("Connecting to MCP Server "):
            self._starting = line.removeprefix("Connecting to MCP Server ").removesuffix("...")
        elif line.startswith("MCP Init Error: ") and self._starting in self._servers:
            self._not_started[self._starting] = line.partition(": ")[2]
        elif line.startswith("MCP Setup Error: "):
            self._not_greeted.append(": ".join(filter(None, (line.partition(": ")[2], self._its_output))))
            self._its_output = None
        elif line == "[MCP Server Error!]":
            self._its_output = ""
        elif self._its_output is not None:
            self._its_output = line

    def failures(self, still_running: Sequence[bool]) -> dict[str, str]:
        """Returns why each server failed to start, by name.

        `still_running` is about KoboldCpp's children, oldest first.
        """
        started = [name for name in self._servers if name not in self._not_started]
        commands = [name for name in started if self._servers[name].command]
        running = (
            dict(zip(commands, still_running, strict=True)) if len(commands) == len(still_running) else {}
        )
        causes = dict(self._not_started)
        ended = [name for name in started if running.get(name) is False]
        suspects = [name for name in started if not running.get(name)]
        for names in (ended, suspects, started):
            if len(names) == len(self._not_greeted):
                causes |= zip(names, self._not_greeted, strict=True)
                break
        else:
            if self._not_greeted:
                causes[" or ".join(suspects or started)] = "; ".join(self._not_greeted)
        return {name: f"it failed to start in KoboldCpp: {cause}" for name, cause in causes.items()}
