"""Keeps two servers from having `npx` install one package at the same time.

npm 10, which comes with Node 20 and 22, takes no lock on the folder in which `npx` installs a package.
Two installs at once can leave it broken, and every later start fails until someone deletes it.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hostler_mcp.definition import ServerConfig

INSTALL_SECONDS = 60  # after this, a silent server is taken to be stuck for a reason of its own

_PACKAGE = re.compile(r"\b(?:npx(?:\.cmd)?|npm\s+(?:exec|x))\s+(?:-\S*\s+)*(\S+)")


def npx_package(server: ServerConfig) -> str:
    """Returns the package that a server runs with `npx`, even behind `sh -c` or `cmd /c`, or else ""."""
    found = _PACKAGE.search(" ".join([server.command, *server.args]))
    return found[1] if found else ""


def is_servers_own(line: str) -> bool:
    """Returns whether a line of output is the installed program's, and not npm's or Node's."""
    return bool(line) and not line.startswith(("npm ", "("))


class NpxStarts:
    """Lets one server of each package start first. Once that runs, all that waited for it start together."""

    def __init__(self) -> None:
        self._first_starts: dict[str, asyncio.Future[bool]] = {}  # each result says whether it is installed

    @asynccontextmanager
    async def turn(self, server: ServerConfig) -> AsyncIterator[Callable[[], None]]:
        """Yields a function to call at any sign that the server runs."""
        package = npx_package(server)
        if not package or await self._wait_for_install(package):
            yield lambda: None
            return
        loop = asyncio.get_running_loop()
        self._first_starts[package] = outcome = loop.create_future()

        def end_turn(is_installed: bool = True) -> None:
            if not outcome.done():
                del self._first_starts[package]
                outcome.set_result(is_installed)

        timer = loop.call_later(INSTALL_SECONDS, end_turn)
        try:
            yield end_turn
        finally:
            timer.cancel()
            end_turn(is_installed=False)

    async def _wait_for_install(self, package: str) -> bool:
        """Waits for another server to install the package. Returns False if the caller must do that."""
        while package in self._first_starts:
            if await asyncio.shield(self._first_starts[package]):
                return True
        return False
