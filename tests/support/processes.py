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
from pathlib import Path

import psutil

# gRPC reads these when it is imported, which here is before the command can set them.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# Forking from a process that has done the imports saves two seconds on every router.
_forker = multiprocessing.get_context("forkserver")
_forker.set_forkserver_preload(
    [
        *(
            "hostler_cli.main",
            "hostler_cli.roles",
            "hostler_cli.serve",
            "hostler_cli.local_node",
            "hostler_common.config.file",
        ),
        *("hostler_master.api.app", "hostler_master.http.port", "hostler_node.uplink.masters"),
        *("hostler_node.tools.client.connection", "hostler_cli.reload_mailbox", "encodings.idna"),
        *("pydantic.v1", "sqlalchemy.dialects.sqlite", "sqlite3", "uvloop", __name__),
        *(
            "hostler_master.fleet.port",
            "hostler_common.spec.hub_client",
            "httpcore2",
            "hostler_cli.model_views",
            "tests.support.preloaded",
        ),
    ]
)

_TESTS = str(Path(__file__).parents[1])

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
    """Returns the first true value of `condition`.

    If none comes, the failure shows its last value, and what the calls in it last returned.
    """
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            value, seen = _traced(condition)
            assert value, f"still {value!r} after {seconds} s" + "".join(f"\n  {line}" for line in seen)
            break
        time.sleep(min(0.005 + waited / 5, 0.2))  # Most conditions cost a request, which slows other tests.
    return value


def _traced(condition):
    """Calls it once more. `lambda: router.rows() == []` only gives False, so this also notes the rows."""
    import httpx  # Forked routers inherit this module's imports, and have no use for this one.

    seen = []

    def note(frame, event, value):
        code = frame.f_code
        is_ours = code.co_filename.startswith(_TESTS) and not code.co_name.startswith("<")
        if event == "return" and (is_ours or code.co_name == "json"):
            is_refusal = isinstance(value, httpx.Response) and value.is_error and value.is_closed
            body = f" {value.text:.500}" if is_refusal else ""
            seen.append(f"{code.co_name} returned {value!r:.2000}{body}")

    sys.setprofile(note)
    try:
        return condition(), seen[-10:]
    finally:
        sys.setprofile(None)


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


def hostler(*arguments, env=None, cwd=None, stderr=None):
    """Runs the command to its end. `stderr` is a file in which the test can follow it."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        env = {"COLUMNS": "200", "XDG_CONFIG_HOME": folder, **(env or {})}  # `init` records what it writes.
        if any(name.startswith(("LD_", "PYTHON")) for name in env):  # Only a new interpreter reads these.
            command = [sys.executable, "-m", "hostler_cli", *arguments]
            env = os.environ | env
            return subprocess.run(command, capture_output=True, text=True, env=env, cwd=cwd, timeout=110)
        outputs = Path(folder, "out"), stderr or Path(folder, "err")
        process = _forker.Process(target=_in_fork, args=(_command, [arguments], env, cwd, *outputs))
        process.start()
        process.join(110)
        process.kill()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *(each.read_text() for each in outputs)
        )


def status_and_output(*arguments, **options):
    result = hostler(*arguments, **options)
    return result.returncode, result.stdout + result.stderr


def live_config(file, timings):
    from hostler_common.config.file import read_config
    from hostler_common.config.reloading import LiveConfig

    findings = read_config(file)
    config = findings.require_config()
    config.timings = timings
    return LiveConfig(config, findings.certificates)


def _in_fork(work, arguments, env, cwd, *outputs):
    for descriptor, output in enumerate(outputs, 1):
        with open(output, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.update(env)
    os.chdir(cwd or ".")
    try:
        work(*arguments)
    finally:
        logging.shutdown()


def _command(arguments):
    from hostler_cli.main import main

    sys.argv = ["hostler", *arguments]
    main()


def _serve(config, timings):
    from hostler_cli.serve import run
    from hostler_common.errors import HostlerError

    try:
        run(live_config(config, timings))
    except HostlerError as error:
        sys.exit(f"error: {error}")


class Forked:
    """A router with a process of its own."""

    def __init__(self, config, timings, env, log):
        self._process = _forker.Process(
            target=_in_fork, args=(_serve, (config, timings), env, None, log, log)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)


def spawned(config, timings, env, log, prefix=()):
    """A router as a user starts it, and so with the real timings."""
    with open(log, "ab") as file:
        command = [*prefix, sys.executable, "-m", "hostler_cli", "serve", "--config", config]
        return subprocess.Popen(command, env={**os.environ, **env}, stdout=file, stderr=file)
