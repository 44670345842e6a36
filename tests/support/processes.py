"""Starts routers as real processes, and waits for things to become true."""

import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle

import psutil

# gRPC reads these when it is imported, which here is before the command can set them.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# Forking from a process that has done the imports saves two seconds on every router.
_forker = multiprocessing.get_context("forkserver")
_forker.set_forkserver_preload(
    [
        *("hostler_cli.main", "hostler_cli.serve", "hostler_cli.local_node", "hostler_common.config.file"),
        *("hostler_master.api.app", "hostler_master.http.port", "hostler_node.uplink.masters"),
        *("hostler_node.tools.client.connection", "hostler_cli.reload_mailbox", "encodings.idna"),
        *("pydantic.v1", "sqlalchemy.dialects.sqlite", "sqlite3", "uvloop", __name__),
        *(
            "hostler_master.fleet.port",
            "hostler_common.spec.hub_client",
            "httpcore",
            "hostler_cli.model_views",
            "tests.support.preloaded",
        ),
    ]
)

# Below the range that the kernel hands out, with a block for each pytest worker.
_first_port = 20_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw11")[2:])
_ports = cycle(range(_first_port + os.getpid() % 500, _first_port + 1000))


def free_port():
    while True:
        try:
            with socket.create_server(("127.0.0.1", next(_ports))) as probe:
                return probe.getsockname()[1]
        except OSError:
            continue


def until(condition, seconds=20):
    """The first true value of `condition`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(min(0.01 + waited / 5, 0.2))  # most conditions cost a request, which slows other tests
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def suspend(pid):
    """Returns once every thread has stopped. Until one of them has taken the signal, the others work on."""

    def has_stopped():
        with suppress(psutil.NoSuchProcess):  # a thread has just ended
            threads = psutil.Process(pid).threads()
            return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads)

    os.kill(pid, signal.SIGSTOP)
    until(has_stopped)


def hostler(*arguments, env=None, cwd=None):
    """Runs the command to its end."""
    command = [sys.executable, "-m", "hostler_cli", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as records:  # `init` and `join` record what they write
        environment = {**os.environ, "COLUMNS": "200", "XDG_CONFIG_HOME": records, **(env or {})}
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=110)


def _run_forked(arguments, env, log):
    from hostler_cli.main import main

    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(env)
    sys.argv = ["hostler", *arguments]
    try:
        main()
    finally:
        logging.shutdown()


class Forked:
    def __init__(self, arguments, env, log):
        self._process = _forker.Process(target=_run_forked, args=(arguments, env, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode


def run_forked(folder, *arguments):
    """As `hostler`, but without the imports' second. Gives the exit status, and all that was printed."""
    with tempfile.NamedTemporaryFile("r", dir=folder) as log, tempfile.TemporaryDirectory() as records:
        command = Forked(list(map(str, arguments)), {"COLUMNS": "200", "XDG_CONFIG_HOME": records}, log.name)
        until(lambda: command.poll() is not None, 100)
        return command.poll(), log.read()


def spawned(arguments, env, log, prefix=()):
    """As a user starts it, for when start-up time or memory matters."""
    with open(log, "ab") as file:
        command = [*prefix, sys.executable, "-m", "hostler_cli", *arguments]
        return subprocess.Popen(command, env={**os.environ, **env}, stdout=file, stderr=file)
