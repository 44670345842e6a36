"""Runs a role, reloads it on SIGHUP, and drains it when it is told to stop."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import ssl
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from hostler_common.config import router_files
from hostler_common.config.reloading import LiveConfig
from hostler_common.config.settings import Limits
from hostler_common.errors import ConfigError
from hostler_common.logs import adjust_logging, configure_logging
from hostler_common.sizes import MB
from hostler_common.tasks import Tasks, race, wait_for_event

log = logging.getLogger("hostler")

WANTED_DESCRIPTORS = 65_536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


class Shutdown:
    """The first signal lets running requests finish. A second, or `limits.drain_timeout`, aborts them."""

    def __init__(self, limits: Limits) -> None:
        self.asked = asyncio.Event()
        self._asked_again = asyncio.Event()
        self._limits = limits
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            if sys.platform == "win32":
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._on_signal))
            else:
                loop.add_signal_handler(number, self._on_signal)

    async def drain(self, finished: Coroutine[Any, Any, Any]) -> None:
        log.info("stopping once running requests end; signal again to exit at once")
        await race(finished, wait_for_event(self._asked_again, self._limits.drain_timeout))

    def _on_signal(self) -> None:
        (self._asked_again if self.asked.is_set() else self.asked).set()


async def _reload_on_hangup(live: LiveConfig) -> None:
    if sys.platform == "win32":
        return
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    while await asked.wait():
        asked.clear()
        with suppress(ConfigError):  # it has been logged
            await live.reload("SIGHUP")


def _start_reloading(live: LiveConfig, stack: AsyncExitStack) -> Tasks:
    tasks = Tasks()
    stack.push_async_callback(tasks.close)
    tasks.keep_running(partial(_reload_on_hangup, live))
    live.listeners.append(lambda: tasks.spawn(asyncio.to_thread(router_files.record, live.config)))
    return tasks


def run(live: LiveConfig) -> None:
    config = live.config
    if platform.libc_ver()[0] == "glibc":
        _tune_malloc()
    configure_logging(config.logging.level, config.logging.format)
    live.listeners.append(lambda: adjust_logging(config.logging.level, config.logging.format))
    router_files.record(config)
    role = _run_node if config.cluster.role == "node" else _run_master
    if sys.platform == "win32":
        asyncio.run(role(live))
        return

    import resource

    import uvloop

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # the usual 1,024 would hold only a few hundred streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, WANTED_DESCRIPTORS)), hard))
    uvloop.run(role(live))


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


async def _run_node(live: LiveConfig) -> None:
    from hostler_cli.reload_mailbox import answer_requests
    from hostler_node.engines.hardware import find_devices_in_time
    from hostler_node.node import Node
    from hostler_node.uplink.masters import Masters

    shutdown = Shutdown(live.config.limits)
    node = Node(live, await find_devices_in_time(live.config))
    masters = Masters(node)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(node.close)
        reloading = _start_reloading(live, stack)
        await node.start()
        reloading.keep_running(partial(answer_requests, live))
        stack.push_async_callback(masters.close)
        masters.start()
        _settle_memory()
        await shutdown.asked.wait()
        node.begin_stopping()
        await shutdown.drain(masters.released())


async def _https_certificate(live: LiveConfig, background: Tasks) -> Callable[[], ssl.SSLContext | None]:
    if live.config.ca_file is None:
        return lambda: live.certificates.http
    from hostler_master.http.own_certificate import OwnCertificate

    own = await asyncio.to_thread(OwnCertificate, live.config)
    background.keep_running(own.keep_renewing)
    return lambda: own.context


async def _run_master(live: LiveConfig) -> None:
    from hostler_master.api.app import build_app
    from hostler_master.http.port import HttpPort
    from hostler_master.master import Master
    from hostler_master.store.store import Store

    config = live.config
    shutdown = Shutdown(config.limits)
    master = Master(live, await asyncio.to_thread(Store, config), shutdown.asked)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(master.close)
        background = _start_reloading(live, stack)
        certificate = await _https_certificate(live, background)
        # Bound first: if this config is already running, we must fail before touching its files.
        port = HttpPort(config, build_app(master), certificate)
        await master.start()
        if config.hosts_models:
            from hostler_cli.local_node import local_node

            await stack.enter_async_context(local_node(master))
        tasks = Tasks()
        stack.push_async_callback(tasks.join)
        stack.callback(port.abort)
        tasks.spawn(port.serve()).add_done_callback(lambda _: shutdown.asked.set())
        nodes = f"; nodes join at {config.route_bind}" if config.cluster.role == "master" else ""
        log.info("serving %s://%s%s", config.scheme, config.server.bind, nodes)
        _settle_memory()
        await shutdown.asked.wait()
        port.stop()
        await shutdown.drain(tasks.join())
