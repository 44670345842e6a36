"""Runs one command for a node, and ends every process that the command started.

This file is a program of its own, run once for each child, and imports only the standard library
and `landlock`.
On Linux it is a subreaper: a descendant that loses its parent becomes its child, so none can hide
in another session, and none is left once `waitpid` finds no child.

It talks to the node over a socket, a line at a time. The node sends the launch settings as JSON, and later
`stop`. The keeper answers `started PID` or `failed ERRNO`, and later `exited CODE`. The socket
closes when the node dies, even by SIGKILL, and the keeper then stops the command by itself.
"""

import ctypes
import errno
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

if __name__ == "__main__":
    sys.path.append(os.path.join(os.path.dirname(__file__), "..", ".."))

from hostler_node.sandbox import landlock

# How a command is first asked to end. After that, all its processes get SIGTERM, and then SIGKILL.
CLOSE_STDIN = "close stdin"  # done by the node, which has the other end
SIGNAL_LEADER = "signal leader"  # its own children then see their stdin close
SIGNAL_ALL = "signal all"

HURRIED = 0.4  # This share of each wait is left once the node or the command has died.

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # from linux/prctl.h


class Keeper:
    """Owns one command's processes, and exits only when they are all gone."""

    def __init__(self, link: int) -> None:
        self._link = link
        self._leader_has_exited = False
        self._wakeup, on_signal = os.pipe()
        os.set_blocking(on_signal, False)
        signal.set_wakeup_fd(on_signal)
        # SIGCHLD only has to wake us. A service manager sends the others to all of a node's processes.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        with open(self._link, "rb", closefd=False) as lines:
            launch = json.loads(lines.readline() or "null")
        if launch is not None:
            _lock(launch["folder"])
            self._keep(launch)
            shutil.rmtree(launch["folder"], ignore_errors=True)

    def _keep(self, launch: dict[str, Any]) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            terminal = os.openpty() if launch["on_terminal"] else None
            self._leader = subprocess.Popen(
                launch["command"],
                env=launch["env"],
                cwd=launch["cwd"],
                stdout=terminal[1] if terminal else None,
                start_new_session=True,
                preexec_fn=lambda: _prepare(launch["grants"]),
            )
        except OSError as error:
            self._tell(f"failed {error.errno}")
            return
        except subprocess.SubprocessError:  # it could not be confined
            self._tell(f"failed {errno.EPERM}")
            return
        if terminal:
            os.close(terminal[1])
            threading.Thread(target=_copy, args=(terminal[0], os.dup(1))).start()
        os.closerange(0, 3)  # the pipes are the command's, and must close when it closes them
        self._tell(f"started {self._leader.pid}")
        share = 1 if self._await_stop() else HURRIED
        self._end_all(launch["first_step"], *(seconds * share for seconds in launch["waits"]))

    def _await_stop(self) -> bool:
        """Returns True once the node asks for a stop, or False once the node or the command has died."""
        while True:
            self._reap()
            watched = [self._link, self._wakeup]
            readable, _, _ = select.select(watched, [], [], 0 if self._leader_has_exited else None)
            if self._link in readable:
                with suppress(OSError):
                    return bool(os.read(self._link, 64))
                return False
            if self._leader_has_exited:
                return False
            os.read(self._wakeup, 4096)

    def _end_all(self, first_step: str, first_seconds: float, seconds: float) -> None:
        signalled = []
        if first_step == SIGNAL_LEADER and not self._leader_has_exited:
            signalled = [self._leader.pid]
            _signal(signalled, signal.SIGTERM, signal.SIGCONT)
        if self._all_end_within(0 if first_step == SIGNAL_ALL else first_seconds):
            return
        # A second SIGTERM would cut llama-server's clean-up short. A stopped process needs the SIGCONT.
        _signal([pid for pid in self._family() if pid not in signalled], signal.SIGTERM, signal.SIGCONT)
        while not self._all_end_within(seconds):
            _signal(self._family(), signal.SIGKILL)
            seconds = 0.1

    def _all_end_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._reap() or (sys.platform != "linux" and _signal([-self._leader.pid], 0)):
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if select.select([self._wakeup], [], [], min(left, 0.1))[0]:
                os.read(self._wakeup, 4096)
        return True

    def _reap(self) -> bool:
        """Collects the children that have ended. Returns whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._leader.pid and not self._leader_has_exited:
                    self._leader_has_exited = True
                    self._tell(f"exited {os.waitstatus_to_exitcode(ended[1])}")
        except ChildProcessError:
            return False
        return True

    def _family(self) -> list[int]:
        """Returns every descendant, or the command's process group where the system does not list them."""
        return descendants(os.getpid()) or [-self._leader.pid]

    def _tell(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._link, f"{line}\n".encode())


def _lock(folder: str) -> None:
    """Locks a folder until we exit, so that neither a node nor systemd-tmpfiles takes it for abandoned."""
    import fcntl  # not at the top, as a node on Windows imports this file

    with suppress(OSError):
        fcntl.flock(os.open(folder, os.O_DIRECTORY), fcntl.LOCK_SH)


def _prepare(grants: list[landlock.Rule] | None) -> None:
    """Runs in the command's process, before the command does."""
    if grants is not None:
        landlock.confine(grants, landlock.version())
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # in case we are killed


def _copy(terminal: int, pipe: int) -> None:
    """Ends with the last process that holds the terminal."""
    with suppress(OSError), open(pipe, "wb") as output:
        while data := os.read(terminal, 65536):
            output.write(data)
            output.flush()


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listed:
                children += map(int, listed.read().split())
    return children + [descendant for child in children for descendant in descendants(child)]


def _signal(pids: list[int], *numbers: int) -> bool:
    """Returns whether any of them was there."""
    was_there = False
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            for number in numbers:
                os.kill(pid, number)
            was_there = True
    return was_there


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    Keeper(int(sys.argv[1])).run()
