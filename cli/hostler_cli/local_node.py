"""A node in its master's process, joined by the same route as any other, but in memory."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from hostler_common.rpc.pipes import MemoryPipe, Pipe
from hostler_common.tasks import Tasks
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.master import Master
from hostler_node.node import Node
from hostler_node.uplink.uplink import JoinedMasters, Uplink


class _LocalDialer:
    name = "the master in this process"

    def __init__(self, sessions: NodeSessions) -> None:
        self._sessions = sessions

    def control(self, token: str) -> AbstractAsyncContextManager[Pipe]:
        return _connected(lambda pipe: self._sessions.serve_control(pipe, "local"))

    def route(self, token: str, session: str) -> AbstractAsyncContextManager[Pipe]:
        return _connected(lambda pipe: self._sessions.serve_route(pipe, session))


@asynccontextmanager
async def _connected(serve: Callable[[Pipe], Awaitable[None]]) -> AsyncIterator[Pipe]:
    ours, theirs = MemoryPipe.pair()
    serving = asyncio.ensure_future(serve(theirs))
    serving.add_done_callback(lambda _: theirs.close())
    try:
        yield ours
    finally:
        ours.close()
        await serving


@asynccontextmanager
async def local_node(master: Master) -> AsyncIterator[None]:
    """Enters once the node has joined, so that the first client already finds its models."""
    node, tasks = await Node.create(master.live), Tasks()
    try:
        await node.start()
        uplink = tasks.keep_running(Uplink(node, _LocalDialer(master.sessions), JoinedMasters()).run)
        registry, node_id = master.registry, master.config.cluster.node_id
        uplink.add_done_callback(lambda _: registry.changes.notify())
        await registry.changes.wait_until(lambda: node_id in registry.nodes or uplink.done())
        await master.ledger_cache.caught_up()
        yield
    finally:
        node.begin_stopping()
        await tasks.close()
        await node.close()
