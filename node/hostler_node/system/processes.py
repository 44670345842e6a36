"""Child processes: what they inherit, and how they and their descendants are stopped."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hostler_common.config import Config
from hostler_common.errors import BackendFailed
from hostler_common.tasks import wait_for_event
from hostler_node.system.digest import digest
from hostler_node.system.lines import LineSplitter

# Descendants inherit this tag, so they are found even after leaving their process group.
OWNER_VARIABLE = "ROUTER_CHILD_OF"
TERM_GRACE_SECONDS = 5

_INHERITED = re.compile(
    r"""PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|LANG|LANGUAGE|TMPDIR|TE?MP
    |(LC|XDG|LD|DYLD|SSL_CERT)_.*|(HTTPS?|ALL|NO)_PROXY
    |(CUDA|NVIDIA|NCCL|HIP|ROCR|ROCM|ROCBLAS|HSA|AMD|GPU|VK|VULKAN|MESA|RADV|GGML)_.*
    |(OMP|MKL|OPENBLAS|ONEAPI|SYCL|ZES?)_.*
    |LLAMA_CACHE|HF_HOME|HF_ENDPOINT|UV_CACHE_DIR|NPM_CONFIG_CACHE|NODE_EXTRA_CA_CERTS|PYTHONPATH
    |SYSTEMROOT|SYSTEMDRIVE|WINDIR|COMSPEC|PATHEXT|USERPROFILE|USERNAME|HOMEDRIVE|HOMEPATH
    |(LOCAL)?APPDATA|PROGRAMDATA|PROGRAMFILES.*|PROCESSOR_.*""",
    re.VERBOSE | re.IGNORECASE,
)


def inherited_environment(environ: Mapping[str, str], credentials: Sequence[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if _INHERITED.fullmatch(name) and value not in credentials
    }


class Child(asyncio.SubprocessProtocol):
    """One process and its descendants. Whoever started it must call `stop`, even after it has exited."""

    def __init__(self, tag: str, stdout: LineSplitter, stderr: LineSplitter) -> None:
        self._tag = tag
        self._splitters = {1: stdout, 2: stderr}
        self._drained = asyncio.Event()
        self.exited = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.SubprocessTransport = transport
        self.pid: int = transport.get_pid()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._splitters[fd].feed(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if splitter := self._splitters.pop(fd, None):
            splitter.flush()
        if not self._splitters:
            self._drained.set()

    def process_exited(self) -> None:
        self.exited.set()

    def write(self, data: bytes) -> None:
        stdin: Any = self._transport.get_pipe_transport(0)
        if stdin is not None and not stdin.is_closing():
            stdin.write(data)

    async def wait(self) -> str:
        """How the process ended, once the last of its output has been read."""
        await self.exited.wait()
        await wait_for_event(self._drained, 0.05)  # a grandchild may hold the pipes open
        code = self._transport.get_returncode() or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    async def stop(self) -> None:
        """End the process and all that it started: with SIGTERM, then SIGKILL."""
        try:
            self._signal(force=False)
            await wait_for_event(self.exited, TERM_GRACE_SECONDS)
        finally:
            self._signal(force=True)
            await asyncio.to_thread(_kill_tagged, self._tag.__eq__)
            await wait_for_event(self.exited, TERM_GRACE_SECONDS)
            self._transport.close()

    def _signal(self, *, force: bool) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL if force else signal.SIGTERM)


class Launcher:
    """Starts each child in its own process group, with a filtered environment and an owner tag."""

    def __init__(self, config: Config) -> None:
        self._environment = inherited_environment(os.environ, config.credentials)
        self._folder = config.models.config_dir
        # Scoped to this host and config: a PID seen from another container means nothing here.
        self._family = digest([socket.gethostname(), str(config.file), config.cluster.node_id])

    async def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdout: LineSplitter,
        stderr: LineSplitter,
        cwd: str | None = None,
    ) -> Child:
        tag = f"{self._family}:{os.getpid()}:{secrets.token_hex(8)}"
        environment = {**self._environment, **env, OWNER_VARIABLE: tag}
        folder = self._folder / (cwd or "")
        program = (
            shutil.which(command[0], path=environment.get("PATH"))
            if Path(command[0]).name == command[0]
            else None
        )
        group: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
        try:
            _, child = await asyncio.get_running_loop().subprocess_exec(
                lambda: Child(tag, stdout, stderr),
                program or str(folder / os.path.expanduser(command[0])),
                *command[1:],
                stdin=subprocess.PIPE,
                env=environment,
                cwd=folder,
                **group,
            )
        except OSError as error:
            raise BackendFailed(f"cannot run {command[0]} ({error.strerror}); check its path") from error
        return child

    async def reap_orphans(self) -> None:
        """End what an earlier run of this node left behind when it was killed."""

        def is_orphan(tag: str) -> bool:
            family, _, rest = tag.partition(":")
            owner = rest.partition(":")[0]
            return family == self._family and owner.isdecimal() and not _is_other_live_process(int(owner))

        await asyncio.to_thread(_kill_tagged, is_orphan)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_other_live_process(pid: int) -> bool:
    try:
        return pid != os.getpid() and is_running(psutil.Process(pid))
    except psutil.Error:
        return False


def _kill_tagged(is_ours: Callable[[str], bool]) -> None:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if is_ours(process.environ().get(OWNER_VARIABLE, "")):
                found += [process, *process.children(recursive=True)]
    for process in found:
        with suppress(psutil.Error):
            process.kill()
