"""A node's membership of one master: joins, reports, and joins again when the connection ends."""

import asyncio
import logging
import random
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol

from hostler_common import __version__
from hostler_common.errors import LinkDown, WrongToken
from hostler_common.link import Link
from hostler_common.pipes import HEARTBEAT_SECONDS, ROUTE_VERSION, Pipe
from hostler_common.route_pb2 import Hello, MasterMessage, NodeMessage, Snapshot
from hostler_common.tasks import race, wait_for_event
from hostler_node.node import Node

log = logging.getLogger("hostler.node")

JOIN_SECONDS = 10
MAX_RETRY_SECONDS = 1.5


class Dialer(Protocol):
    name: str

    def control(self, token: str) -> AbstractAsyncContextManager[Pipe]: ...

    def route(self, token: str, session: str) -> AbstractAsyncContextManager[Pipe]: ...


class Uplink:
    """Owns the two streams to one master. When either ends, it closes both and joins again."""

    def __init__(self, node: Node, dialer: Dialer, joined: set[str]) -> None:
        """`joined` is shared by a node's uplinks, and holds the masters that they have joined."""
        self._node = node
        self._dialer = dialer
        self._joined = joined
        self._changed = asyncio.Event()
        self._last_warning = ""
        self.is_joined = False

    async def run(self) -> None:
        """Returns when the node is stopping and this master has no more work for it."""
        delay = 0.05
        self._node.listeners.add(self._changed)
        try:
            while not self._node.stopping:
                try:
                    await self._try_each_token()
                except (LinkDown, TimeoutError) as error:
                    self._warn_once(str(error) or f"no answer within {JOIN_SECONDS} s")
                delay = 0.05 if self.is_joined else min(delay * 2, MAX_RETRY_SECONDS)
                self.is_joined = False
                await wait_for_event(self._changed, delay * random.uniform(0.5, 1))
                self._changed.clear()
        finally:
            self._node.listeners.discard(self._changed)

    async def _try_each_token(self) -> None:
        *earlier, last = self._node.config.cluster.token or [""]  # a standalone router needs none
        for token in earlier:
            with suppress(WrongToken):
                return await self._join_and_serve(token)
        return await self._join_and_serve(last)

    async def _join_and_serve(self, token: str) -> None:
        node, snapshot = self._node, self._node.snapshot()
        hello = Hello(
            route_version=ROUTE_VERSION,
            node_id=node.config.cluster.node_id,
            instance=node.instance,
            version=__version__,
            masters=self._joined,
            snapshot=snapshot,
        )
        async with self._dialer.control(token) as control:
            async with asyncio.timeout(JOIN_SECONDS):
                await control.write(NodeMessage(hello=hello))
                answer = await control.read(MasterMessage)
            if answer.already_joined:
                return
            if not answer.HasField("welcome"):
                raise LinkDown(answer.refusal)
            self._joined.add(answer.welcome.master)
            try:
                async with self._dialer.route(token, answer.welcome.session) as route:
                    self.is_joined, self._last_warning = True, ""
                    log.info("joined %s as %s", self._dialer.name, hello.node_id)
                    link = Link(route, node.accept)
                    await race(link.run(), self._report(control, snapshot), self._listen(control))
            finally:
                self._joined.discard(answer.welcome.master)

    async def _report(self, control: Pipe, reported: Snapshot) -> None:
        await control.write(NodeMessage(heartbeat=self._node.heartbeat()))  # so that its devices show at once
        while True:
            changed = await wait_for_event(self._changed, HEARTBEAT_SECONDS)
            self._changed.clear()
            if changed and (snapshot := self._node.snapshot()) != reported:
                await control.write(NodeMessage(snapshot=snapshot))
                reported = snapshot
            await control.write(NodeMessage(heartbeat=self._node.heartbeat()))

    async def _listen(self, control: Pipe) -> None:
        while not (message := await control.read(MasterMessage)).release:
            if message.HasField("refusal"):
                raise LinkDown(message.refusal)
            if message.HasField("order"):
                self._node.obey(message.order)
            else:
                self._changed.set()  # a probe

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning and not self._node.stopping:
            self._last_warning = cause
            log.warning("not joined to %s, and will keep trying: %s", self._dialer.name, cause)
