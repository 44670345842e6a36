"""Runs masters and nodes in the test's own process, on one event loop in a thread of its own.

They are the real roles, on real sockets, with real children. Only what belongs to a whole process is
missing: signals, the environment, the log's level, and a reading of memory.
"""

import asyncio
import logging
import os
import signal
import threading
import traceback
from functools import cache, partial
from pathlib import Path

import uvloop
from blockbuster import BlockBuster

from hostler_cli.roles import Shutdown, run_role
from hostler_common import logs
from hostler_common.config import router_files
from hostler_common.errors import HostlerError
from tests.support.processes import live_config, until

NEEDS_A_PROCESS = "this needs a router with a process of its own; mark the test with `processes`"

THREAD = "routers"

_writers = set()


class _Writer(logs.LogWriter):
    """An event in its queue is set once the lines before it are in the file."""

    def handle(self, record):
        if isinstance(record, threading.Event):
            self.write()
            record.set()
        else:
            super().handle(record)


class _ToRoutersLog(logging.Handler):
    def emit(self, record):
        if (writer := logs.writer.get()) in _writers:
            writer.add(record)
        elif record.name.startswith(("hostler", "asyncio")):
            # A pool's thread, or the loop itself, belongs to no one router.
            for writer in list(_writers):
                writer.add(record)


def _forbid_blocking():
    """Makes a call that waits for a disk or a socket raise, if a router makes it on its loop."""
    guard = BlockBuster(["hostler_common", "hostler_master", "hostler_node", "hostler_mcp", "hostler_cli"])
    for name, function in guard.functions.items():
        function.can_block_predicate = partial(_may_block, function.can_block_predicate)
        function.can_block_in("fastapi/routing.py", "_extract_endpoint_context")  # It is cached.
        function.can_block_in("<frozen importlib._bootstrap>", "_find_and_load")  # So is an import.
        if "acquire" not in name:  # Starting a thread waits for a lock.
            function.activate()


def _may_block(is_harmless, *arguments, **options):
    return threading.current_thread().name != THREAD or is_harmless(*arguments, **options)


@cache
def _loop():
    logging.getLogger().addHandler(_ToRoutersLog())
    logs.adjust_logging("info", "text")
    logs.silence_libraries()
    _forbid_blocking()
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD, daemon=True).start()
    return loop


class InProcess:
    def __init__(self, config, timings, env, log):
        self.started = threading.Event()
        self._shutdown = Shutdown()
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._writer = _Writer(descriptor, flush_seconds=0)
        self._ended = asyncio.run_coroutine_threadsafe(self._run(config, timings, env, descriptor), _loop())

    @property
    def pid(self):
        raise AssertionError(NEEDS_A_PROCESS)

    def poll(self):
        return self._ended.result() if self._ended.done() else None

    def send_signal(self, number):
        assert number in (signal.SIGTERM, signal.SIGINT), NEEDS_A_PROCESS
        _loop().call_soon_threadsafe(self._shutdown.ask)

    def flush_log(self):
        self._writer.queue.put(written := threading.Event())
        until(lambda: self._ended.done() or written.wait(0.1))

    async def _run(self, config, timings, env, log):
        logs.writer.set(writer := self._writer)
        writer.start()
        _writers.add(writer)
        last_words = ""
        try:
            live = await asyncio.to_thread(_read_and_record, config, timings, env)
            logs.adjust_logging("info", live.config.logging.format)
            await run_role(live, self._shutdown, self.started.set)
        except HostlerError as error:
            last_words = f"error: {error}\n"
        except Exception:
            last_words = traceback.format_exc()
        await asyncio.to_thread(_close, writer, log, last_words)
        return 1 if last_words else 0


def _read_and_record(file, timings, env):
    live = live_config(file, timings)
    live.config.records_dir = Path(env["XDG_CONFIG_HOME"], "hostler/routers")
    router_files.record(live.config)
    return live


def _close(writer, log, last_words):
    _writers.remove(writer)
    writer.stop()
    os.write(log, last_words.encode())
    os.close(log)
