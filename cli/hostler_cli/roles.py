"""Starts a master or a node, and drains it when it is told to stop. It touches nothing process-wide."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from hostler_common.config.reloading import LiveConfig
from hostler_common.config.settings import Limits
from hostler_common.tasks import Tasks, race, wait_for_event

log = logging.getLogger("hostler")


class Shutdown:
    """The first request lets running work finish. A second, or `limits.drain_timeout`, aborts it."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self._asked_again = asyncio.Event()

    def ask(self) -> None:
        (self._asked_again if self.asked.is_set() else self.asked).set()

    async def drain(self, finished: Coroutine[Any, Any, Any], limits: Limits) -> None:
        log.info("stopping once running requests end; signal again to exit at once")
        await race(finished, wait_for_event(self._asked_again, limits.drain_timeout))


async def run_role(live: LiveConfig, shutdown: Shutdown, on_started: Callable[[], None]) -> None:
    async with AsyncExitStack() as stack:
        run = _run_node if live.config.cluster.role == "node" else _run_master
        await run(live, shutdown, on_started, stack)


async def _run_node(
    live: LiveConfig, shutdown: Shutdown, on_started: Callable[[], None], stack: AsyncExitStack
) -> None:
    from hostler_cli.reload_mailbox import answer_requests
    from hostler_node.node import Node
    from hostler_node.uplink.masters import Masters

    node, background = await Node.create(live), Tasks()
    masters = Masters(node)
    stack.push_async_callback(node.close)
    stack.push_async_callback(background.close)
    await node.start()
    background.keep_running(partial(answer_requests, live))
    stack.push_async_callback(masters.close)
    masters.start()
    on_started()
    await shutdown.asked.wait()
    node.begin_stopping()
    await shutdown.drain(masters.released(), live.config.limits)


async def _https_certificate(live: LiveConfig, background: Tasks) -> Callable[[], ssl.SSLContext | None]:
    if live.config.ca_file is None:
        return lambda: live.certificates.http
    from hostler_master.http.own_certificate import OwnCertificate

    own = await asyncio.to_thread(OwnCertificate, live.config)
    background.keep_running(own.keep_renewing)
    return lambda: own.context


async def _run_master(
    live: LiveConfig, shutdown: Shutdown, on_started: Callable[[], None], stack: AsyncExitStack
) -> None:
    from hostler_master.api.app import build_app
    from hostler_master.http.port import HttpPort
    from hostler_master.master import Master
    from hostler_master.store.store import Store

    config, background, serving = live.config, Tasks(), Tasks()
    master = Master(live, await asyncio.to_thread(Store, config), shutdown.asked)
    stack.push_async_callback(master.close)
    stack.push_async_callback(background.close)
    certificate = await _https_certificate(live, background)
    # The port is bound first: if this config is already running, we must fail before touching its files.
    port = HttpPort(config, await asyncio.to_thread(build_app, master), certificate)
    stack.callback(port.close)
    await master.start()
    if live.hosts_models:
        from hostler_cli.local_node import local_node

        await stack.enter_async_context(local_node(master))
    stack.push_async_callback(serving.join)
    stack.callback(port.abort)
    serving.spawn(port.serve()).add_done_callback(lambda _: shutdown.asked.set())
    nodes = f"; nodes join at {config.route_bind}" if config.cluster.role == "master" else ""
    log.info("serving %s://%s%s", config.scheme, config.server.bind, nodes)
    on_started()
    await shutdown.asked.wait()
    port.stop()
    await shutdown.drain(serving.join(), config.limits)
