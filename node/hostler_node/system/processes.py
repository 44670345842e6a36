"""Starts child processes, and decides what they inherit."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed
from hostler_common.lines import LineReader
from hostler_common.spec.engines import CACHE_VARIABLES
from hostler_mcp.secret_values import secrets_in_settings
from hostler_node.sandbox.child_folder import remove_abandoned
from hostler_node.sandbox.monitor import SandboxMonitor
from hostler_node.sandbox.sandbox import Confinement, Sandbox
from hostler_node.system import keeper
from hostler_node.system.child import Child
from hostler_node.system.digest import digest
from hostler_node.system.orphans import OWNER_VARIABLE, end_orphans, owner_tag
from hostler_node.system.pacing import LoopShare

QUESTION_SECONDS = 20  # a GPU build starts its drivers first

_INHERITED = re.compile(
    r"""PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|LANG|LANGUAGE|TMPDIR|TE?MP
    |(LC|XDG|LD|DYLD|SSL_CERT)_.*|(HTTPS?|ALL|NO)_PROXY
    |(CUDA|NVIDIA|NCCL|HIP|ROCR|ROCM|ROCBLAS|HSA|AMD|GPU|VK|VULKAN|MESA|RADV|GGML)_.*
    |(OMP|MKL|OPENBLAS|ONEAPI|SYCL|ZES?)_.*
    |HF_ENDPOINT|UV_CACHE_DIR|NPM_CONFIG_CACHE|PYTHONPATH
    |NODE_EXTRA_CA_CERTS|(REQUESTS|CURL)_CA_BUNDLE
    |SYSTEMROOT|SYSTEMDRIVE|WINDIR|COMSPEC|PATHEXT|USERPROFILE|USERNAME|HOMEDRIVE|HOMEPATH
    |(LOCAL)?APPDATA|PROGRAMDATA|PROGRAMFILES.*|PROCESSOR_.*""",
    re.VERBOSE | re.IGNORECASE,
)


# These may hold a login, or give the run of the host. So a child gets one only when it is asked for.
_OFTEN_NEEDED = re.compile(
    r"HF_TOKEN|DOCKER_(HOST|CONTEXT)|(PIP|UV)_.*INDEX.*|NPM_CONFIG_(REGISTRY|USERCONFIG)", re.IGNORECASE
)


def withheld_hint(given: Mapping[str, str]) -> str:
    """Returns advice for a server that did not start, if the node has a variable that it may need."""
    names = sorted(name for name in os.environ if _OFTEN_NEEDED.fullmatch(name) and name not in given)
    return f" (if it needs the node's {', '.join(names)}, list that in mcp.pass_env)" if names else ""


def inherited_environment(environ: Mapping[str, str], credentials: Sequence[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if (_INHERITED.fullmatch(name) or name.upper() in CACHE_VARIABLES) and value not in credentials
    }


@cache
def inherited_secrets() -> list[str]:
    """Returns the secrets in the variables that children inherit, such as the password in a proxy's URL."""
    return list(secrets_in_settings(inherited_environment(os.environ, ())))


def output_of(
    command: Sequence[str], config: Config, env: Mapping[str, str] = {}, seconds: float = QUESTION_SECONDS
) -> str:
    """Returns what a program prints when asked about itself, or "" if it cannot be asked. It blocks."""
    try:
        return subprocess.run(
            command,
            env={**inherited_environment(os.environ, config.credentials), **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=seconds,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


class Launcher:
    """Starts each child under a keeper, in a session of its own, and with a filtered environment."""

    def __init__(self, config: Config) -> None:
        self._environment = inherited_environment(os.environ, config.credentials)
        self.sandbox = Sandbox(config)
        self.monitor = SandboxMonitor(self.sandbox, config.timings.sandbox_check)
        self._stop_seconds = config.timings.stop_request, config.timings.stop_term
        self._folder = config.models.config_dir
        # Scoped to this host and config: a PID seen from another container means nothing here.
        self._family = digest([socket.gethostname(), str(config.file), config.cluster.node_id])

    async def start(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        confinement: Confinement,
        stdout: LineReader,
        stderr: LineReader,
        *,
        cwd: str | None = None,
        first_step: str = keeper.SIGNAL_ALL,
        share: LoopShare | None = None,
        on_terminal: bool = False,
    ) -> Child:
        """`first_step` is how it will be asked to end, and `share` what reading its output may cost.

        With `on_terminal`, its stdout is a pseudo-terminal, except on Windows.
        """
        environment = {
            **self._environment,
            **confinement.default_env,
            **env,
            OWNER_VARIABLE: owner_tag(self._family),
        }
        folder = self._folder / (cwd or "")
        program = None
        if Path(command[0]).name == command[0]:
            program = await asyncio.to_thread(shutil.which, command[0], path=environment.get("PATH"))
        arguments = [program or str(folder / os.path.expanduser(command[0])), *command[1:]]
        child, loop = Child(stdout, stderr, share or LoopShare()), asyncio.get_running_loop()
        try:
            if sys.platform == "win32":
                flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
                await loop.subprocess_exec(
                    lambda: child, *arguments, env=environment, cwd=folder, creationflags=flags
                )
            else:
                launch = {
                    "command": arguments,
                    "env": environment,
                    "cwd": str(folder),
                    "waits": self._stop_seconds,
                }
                confined = {"grants": confinement.grants, "folder": str(confinement.folder)}
                await child.start_under_keeper(
                    await self._keeper_for(child),
                    {**launch, **confined, "first_step": first_step, "on_terminal": on_terminal},
                )
        except OSError as error:
            raise BackendFailed(f"cannot run {command[0]} ({error.strerror}); check its path") from error
        return child

    async def end_orphans(self) -> None:
        await end_orphans(self._family)
        await asyncio.to_thread(remove_abandoned)

    async def _keeper_for(self, child: Child) -> socket.socket:
        """Starts a keeper that has no command yet, and returns our end of its socket."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                await asyncio.get_running_loop().subprocess_exec(
                    lambda: child,
                    *(sys.executable, "-I", "-S", keeper.__file__, str(theirs.fileno())),
                    stdin=subprocess.PIPE,
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except BaseException:
            ours.close()
            raise
        return ours
