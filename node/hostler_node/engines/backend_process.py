"""One process of a backend. It knows nothing of HTTP."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hostler_common.config.paths import ON_WINDOWS
from hostler_common.tasks import wait_for_event
from hostler_node.engines.launch import Launch
from hostler_node.sandbox.child_folder import ChildFolder
from hostler_node.sandbox.sandbox import Confinement, EngineNeeds
from hostler_node.system import keeper
from hostler_node.system.child import Child
from hostler_node.system.output import Output


class BackendProcess:
    """Owns a child, its private folder and its recent output. It picks the address and the key to give it."""

    def __init__(
        self,
        program: str,
        launch: Launch,
        folder: ChildFolder,
        *,
        takes_socket: bool,
        on_line: Callable[[str], None],
        key: str,
    ) -> None:
        self.program = program
        self.on_terminal = False  # for a program that flushes its output only there
        self.key = key or secrets.token_hex(24)
        self.output = Output(launch.redactor.including(self.key), on_line)
        self.child: Child | None = None
        self.confinement = Confinement(None, folder.path)  # until it starts
        self._launch = launch
        self._folder = folder
        # Any user of the host can reach a loopback port, and engines leave some routes without a key.
        self.socket = self.folder / "engine.sock" if takes_socket and not ON_WINDOWS else None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]

    @property
    def folder(self) -> Path:
        return self._folder.path

    async def start(self, command: Sequence[str], env: Mapping[str, str], needs: EngineNeeds) -> None:
        launch, launcher = self._launch, self._launch.launcher
        needs = replace(needs, key=self.key)
        confinement = await asyncio.to_thread(launcher.sandbox.for_engine, command, env, needs, self.folder)
        self.confinement = confinement
        # Its MCP servers get no signal at first, so that they can end when their stdin closes.
        first_step = keeper.SIGNAL_LEADER if launch.spec.servers else keeper.SIGNAL_ALL
        stdout, stderr = self.output.splitter(), self.output.splitter()
        self.child = await launcher.start(
            command, env, confinement, stdout, stderr, first_step=first_step, on_terminal=self.on_terminal
        )

    async def exits_within(self, seconds: float) -> bool:
        assert self.child is not None
        return await wait_for_event(self.child.exited, seconds)

    async def wait(self) -> str:
        """Returns when it ends, saying how."""
        assert self.child is not None
        how = await self.child.wait()
        return f"{self.program} {how}: {self._launch.launcher.sandbox.with_denial_hint(self.output.tail())}"

    async def stop(self) -> None:
        try:
            if self.child is not None:
                await self.child.stop()
        finally:
            await self._folder.remove()
