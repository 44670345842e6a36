"""One child process as the node sees it: its pipes, how it ended, and the way to stop it."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from hostler_common.config.timings import Timings
from hostler_common.lines import LineReader
from hostler_common.tasks import wait_for_event
from hostler_node.system import keeper
from hostler_node.system.pacing import LoopShare, PacedReader

log = logging.getLogger("hostler.node")

# A driver may need seconds to free the memory of a process that was killed.
STOP_SECONDS = Timings.stop_request + Timings.stop_term + 10


class Child(asyncio.SubprocessProtocol):
    """One process and its descendants. Whoever started it must call `stop`, even after it has exited.

    The process that the event loop runs is its keeper. Windows has none, and runs the command itself.
    """

    def __init__(self, stdout: LineReader, stderr: LineReader, share: LoopShare) -> None:
        self.exited = asyncio.Event()
        self._readers = {
            1: PacedReader(stdout, share, self._on_output_end),
            2: PacedReader(stderr, share, self._on_output_end),
        }
        self._open_outputs = len(self._readers)
        self._drained = asyncio.Event()
        self._started = asyncio.Event()
        self._gone = asyncio.Event()
        self._link: asyncio.WriteTransport | None = None
        self._pid = 0
        self._errno = 0
        self._code: int | None = None
        self._is_stopped = False

    @property
    def pid(self) -> int:
        return int(self._pid or self._transport.get_pid())

    def connection_made(self, transport: Any) -> None:
        self._transport: Any = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if not self._is_stopped:
            self._readers[fd].feed(data, self._transport.get_pipe_transport(fd))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd in self._readers:
            self._readers[fd].end()

    def process_exited(self) -> None:
        self._gone.set()
        if self._link is None:
            self._on_keeper_end()
        if self._is_stopped:
            self._transport.close()

    async def start_under_keeper(self, link: Any, launch: Mapping[str, Any]) -> None:
        """`link` is our end of the keeper's socket. Raises OSError if the command cannot be run."""
        try:
            self._link, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: _KeeperLink(self._on_report, self._on_keeper_end), sock=link
            )
            self._link.write(json.dumps(launch).encode() + b"\n")
            await self._started.wait()
            if not self._pid:
                raise OSError(self._errno, os.strerror(self._errno) if self._errno else "its keeper died")
        except BaseException:
            self._let_go()
            raise

    def write(self, data: bytes) -> int:
        """Returns how many bytes now wait for the child to read them, beyond what its pipe holds."""
        stdin = self._transport.get_pipe_transport(0)
        if stdin is None or stdin.is_closing():
            return 0
        stdin.write(data)
        return int(stdin.get_write_buffer_size())

    async def wait(self) -> str:
        """Returns how the process ended, once the last of its output has been read."""
        await self.exited.wait()
        for _ in range(20):  # bounded, as a grandchild may hold the pipes open and write on
            is_drained = await wait_for_event(self._drained, 0.05)
            if is_drained or not any(reader.is_behind for reader in self._readers.values()):
                break
        code = self._code or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def descendants(self) -> list[psutil.Process]:
        """Returns every process that it has started. It blocks."""
        with suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def pids(self) -> list[int]:
        """Returns its own ID and its descendants'. It blocks, but costs less than `descendants`."""
        return keeper.descendants(self._transport.get_pid()) or [self.pid]

    async def stop(self) -> None:
        """Returns once the process and all that it started are gone, or after STOP_SECONDS."""
        try:
            if self._link is not None and not self._link.is_closing():
                self._link.write(b"stop\n")
            if (stdin := self._transport.get_pipe_transport(0)) and not stdin.is_closing():
                stdin.abort()  # `close` would first wait for the child to read what is left
            if self._link is None:
                await asyncio.to_thread(kill_all, self.descendants())
                with suppress(ProcessLookupError):
                    self._transport.kill()
            if not await wait_for_event(self._gone, STOP_SECONDS):
                log.warning("process %d or one of its descendants has outlasted SIGKILL", self._pid)
        finally:
            self._let_go()

    def _let_go(self) -> None:
        """Closes our ends of its pipes.

        A keeper that still runs sees its socket close, and finishes by itself.
        """
        self._is_stopped = True
        for reader in self._readers.values():
            reader.close()
        if self._link is not None:
            self._link.close()
        if self._gone.is_set():  # not before, as closing the transport kills the keeper
            self._transport.close()

    def _on_report(self, line: bytes) -> None:
        word, number = line.split()
        if word == b"exited":
            self._code = int(number)
            self.exited.set()
            return
        self._pid, self._errno = (int(number), 0) if word == b"started" else (0, int(number))
        self._started.set()

    def _on_keeper_end(self) -> None:
        if self._code is None and self._link is None:
            self._code = self._transport.get_returncode()
        elif self._code is None and self._pid and not self._is_stopped and sys.platform != "win32":
            self._code = -signal.SIGKILL  # someone has killed the keeper, so its work is ours
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        self._started.set()
        self.exited.set()

    def _on_output_end(self) -> None:
        self._open_outputs -= 1
        if not self._open_outputs:
            self._drained.set()


class _KeeperLink(asyncio.Protocol):
    def __init__(self, on_line: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        self._lines = LineReader(256, on_line, lambda *_: None)
        self._on_end = on_end

    def data_received(self, data: bytes) -> None:
        self._lines.feed(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end()


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
