"""The process of `hostler serve`: its log, its limits, its memory settings and its signals."""

import asyncio
import ctypes
import gc
import platform
import signal
import sys
from contextlib import suppress
from functools import partial

from hostler_cli.roles import Shutdown, run_role
from hostler_common.config import router_files
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import ConfigError
from hostler_common.logs import adjust_logging, configure_logging
from hostler_common.sizes import MB
from hostler_common.tasks import Tasks

WANTED_DESCRIPTORS = 65_536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def run(live: LiveConfig) -> None:
    config = live.config
    if platform.libc_ver()[0] == "glibc":
        _tune_malloc()
    configure_logging(config.logging.level, config.logging.format)
    live.listeners.append(lambda: adjust_logging(config.logging.level, config.logging.format))
    router_files.record(config)
    if sys.platform == "win32":
        asyncio.run(_serve(live))
        return

    import resource

    import uvloop

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # the usual 1,024 would hold only a few hundred streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_DESCRIPTORS)), hard))
    uvloop.run(_serve(live))


async def _serve(live: LiveConfig) -> None:
    loop, shutdown, tasks = asyncio.get_running_loop(), Shutdown(), Tasks()
    for number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(shutdown.ask))
        else:
            loop.add_signal_handler(number, shutdown.ask)
    if sys.platform != "win32":
        hung_up = asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, hung_up.set)
        tasks.keep_running(partial(_reload_when, hung_up, live))
    live.listeners.append(lambda: tasks.spawn(asyncio.to_thread(router_files.record, live.config)))
    try:
        await run_role(live, shutdown, _settle_memory)
    finally:
        await tasks.close()


async def _reload_when(asked: asyncio.Event, live: LiveConfig) -> None:
    while await asked.wait():
        asked.clear()
        with suppress(ConfigError):  # It has been logged.
            await live.reload("SIGHUP")


def _tune_malloc() -> None:
    mallopt = ctypes.CDLL(None).mallopt
    # With a heap for each thread, what one of them has freed stays resident, and no other can use it.
    mallopt(_M_ARENA_MAX, 1)
    # Left to adapt, this rises to 32 MB, and large bodies then leave holes in the heap that stay resident.
    mallopt(_M_MMAP_THRESHOLD, 2 * MB)
    mallopt(_M_TRIM_THRESHOLD, 8 * MB)


def _settle_memory() -> None:
    """Exempts what is loaded by now from garbage collection, as it lasts until the exit."""
    gc.freeze()
    gc.set_threshold(10_000)
