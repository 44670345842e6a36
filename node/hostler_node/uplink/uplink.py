"""A node's membership of one master: joins, reports, and joins again when the connection ends."""

import asyncio
import logging
import random
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import Protocol

from hostler_common import __version__
from hostler_common.backoff import Backoff
from hostler_common.errors import LinkDown, WrongToken
from hostler_common.rpc.link import Link
from hostler_common.rpc.pipes import ROUTE_VERSION, Pipe
from hostler_common.rpc.route_pb2 import Hello, MasterMessage, NodeMessage, Snapshot
from hostler_common.tasks import Changes, race, wait_for_event
from hostler_node.node import Node

log = logging.getLogger("hostler.node")

JOIN_SECONDS = 10
REJOIN_BACKOFF = Backoff(0.05, 1.5)
SPARE_SECONDS = 30  # a spare address is tried this often, as it may come to lead to another master

Write = Callable[[NodeMessage], Awaitable[None]]


class Dialer(Protocol):
    name: str

    def control(self, token: str) -> AbstractAsyncContextManager[Pipe]: ...

    def route(self, token: str, session: str) -> AbstractAsyncContextManager[Pipe]: ...


class JoinedMasters:
    """The masters that a node has joined. Its uplinks share it, as one master may have several addresses."""

    def __init__(self) -> None:
        self._by_uplink: dict[str, str] = {}
        self._changes = Changes()

    def __bool__(self) -> bool:
        return bool(self._by_uplink)

    @contextmanager
    def holding(self, uplink: str, master: str) -> Iterator[None]:
        self._by_uplink[uplink] = master
        try:
            yield
        finally:
            del self._by_uplink[uplink]
            self._changes.notify()

    async def until_left(self, master: str) -> None:
        await self._changes.wait_until(lambda: master not in self._by_uplink.values(), SPARE_SECONDS)


class Uplink:
    """Owns the two streams to one master. When either ends, it closes both and joins again."""

    def __init__(self, node: Node, dialer: Dialer, joined: JoinedMasters) -> None:
        self._id = secrets.token_hex(8)
        self._node = node
        self._dialer = dialer
        self._joined = joined
        self._changed = asyncio.Event()
        self._last_warning = ""
        self.is_joined = False

    async def run(self) -> None:
        """Returns when the node is stopping and this master has no more work for it."""
        failures = 1
        self._node.listeners.add(self._changed)
        try:
            while not self._node.stopping:
                try:
                    await self._try_each_token()
                except (LinkDown, TimeoutError) as error:
                    self._warn_once(str(error) or f"no answer within {JOIN_SECONDS} s")
                failures = 1 if self.is_joined else failures + 1
                self.is_joined = False
                await wait_for_event(self._changed, REJOIN_BACKOFF.delay(failures) * random.uniform(0.5, 1))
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
            uplink=self._id,
            snapshot=snapshot,
        )
        async with self._dialer.control(token) as control:
            async with asyncio.timeout(JOIN_SECONDS):
                answer = await greet(control, hello)
            if answer.HasField("welcome"):
                with self._joined.holding(self._id, answer.welcome.master):
                    return await self._serve(control, token, answer.welcome.session, snapshot)
        if not answer.already_joined:
            raise LinkDown(answer.refusal)
        return await self._joined.until_left(answer.already_joined)

    async def _serve(self, control: Pipe, token: str, session: str, reported: Snapshot) -> None:
        async with self._dialer.route(token, session) as route:
            self.is_joined, self._last_warning = True, ""
            log.info("joined %s as %s", self._dialer.name, self._node.config.cluster.node_id)
            link = Link(route, partial(self._node.accept, session), is_node=True)
            writing = asyncio.Lock()

            async def write(message: NodeMessage) -> None:
                async with writing:
                    await control.write(message)

            telling = self._node.prompt_log.keep_telling(
                session, lambda news: write(NodeMessage(sent_prompts=news))
            )
            with self._node.masters.through(link):
                await race(link.run(), self._report(write, reported), telling, self._listen(control))

    async def _report(self, write: Write, reported: Snapshot) -> None:
        await write(NodeMessage(heartbeat=self._node.heartbeat()))  # so that its devices show at once
        while True:
            changed = await wait_for_event(self._changed, self._node.config.timings.heartbeat)
            self._changed.clear()
            if changed and (snapshot := self._node.snapshot()) != reported:
                await write(NodeMessage(snapshot=snapshot))
                reported = snapshot
            await write(NodeMessage(heartbeat=self._node.heartbeat()))

    async def _listen(self, control: Pipe) -> None:
        while not (message := await control.read(MasterMessage)).release:
            if message.HasField("refusal"):
                raise LinkDown(message.refusal)
            if message.HasField("desired_state"):
                self._node.apply(message.desired_state)
            elif message.HasField("removed_owners"):
                self._node.remove_owners(message.removed_owners.owners)
            elif message.HasField("ranking"):
                self._node.masters.follow(message.ranking)
            elif message.probe:
                self._changed.set()

    def _warn_once(self, cause: str) -> None:
        if cause != self._last_warning and not self._node.stopping:
            self._last_warning = cause
            log.warning("not joined to %s, and will keep trying: %s", self._dialer.name, cause)


async def greet(control: Pipe, hello: Hello) -> MasterMessage:
    """Returns the master's answer. Raises LinkDown."""
    with suppress(LinkDown):  # reading tells why
        await control.write(NodeMessage(hello=hello))
    return await control.read(MasterMessage)
