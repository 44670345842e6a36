"""One process of a backend. It knows nothing of HTTP."""

import secrets
import socket
from collections.abc import Callable, Mapping, Sequence

from hostler_common.tasks import wait_for_event
from hostler_node.system import keeper
from hostler_node.system.child import Child
from hostler_node.system.lines import Output
from hostler_node.system.processes import Launcher
from mcp_tool_router._servers.redaction import Redactor


class BackendProcess:
    """Owns a child and its recent output. It picks the loopback port and the key to start it with."""

    def __init__(
        self,
        program: str,
        redactor: Redactor,
        on_line: Callable[[str], None] = lambda line: None,
        key: str = "",
    ) -> None:
        self.program = program
        self.on_terminal = False  # for a program that flushes its output only there
        self.key = key or secrets.token_hex(24)
        self.output = Output(redactor.including(self.key), on_line)
        self.child: Child | None = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    async def start(
        self, launcher: Launcher, command: Sequence[str], env: Mapping[str, str], *, hosts_tools: bool
    ) -> None:
        # Its MCP servers get no signal at first, so that they can end when their stdin closes.
        first_step = keeper.SIGNAL_LEADER if hosts_tools else keeper.SIGNAL_ALL
        stdout, stderr = self.output.splitter(), self.output.splitter()
        self.child = await launcher.start(
            command, env, stdout, stderr, first_step=first_step, on_terminal=self.on_terminal
        )

    async def exits_within(self, seconds: float) -> bool:
        assert self.child is not None
        return await wait_for_event(self.child.exited, seconds)

    async def wait(self) -> str:
        """Returns when it ends, saying how."""
        assert self.child is not None
        return f"{self.program} {await self.child.wait()}: {self.output.tail()}"

    async def stop(self) -> None:
        if self.child is not None:
            await self.child.stop()
