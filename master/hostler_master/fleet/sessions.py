"""Admits nodes, listens to them, and notices when they are gone."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from hostler_common import __version__
from hostler_common.config.settings import Config
from hostler_common.config.values import NODE_ID
from hostler_common.errors import LinkDown, ProtocolError
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import Stream
from hostler_common.rpc.pipes import KEEPALIVE_SECONDS, ROUTE_VERSION, Pipe
from hostler_common.rpc.route_pb2 import Hello, MasterMessage, NodeMessage, RankingSettings, Snapshot, Welcome
from hostler_common.tasks import race, wait_for_event
from hostler_master.fleet.admission import reason_to_disconnect
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection

log = logging.getLogger("hostler.master")

HELLO_SECONDS = 10
PROBE_SECONDS = 2
MAX_NODES = 2000
# Silence is counted in sweeps and not by the clock, so a master that was paused drops no node.
SWEEP_SECONDS = 0.5
MAX_DUPLICATES = 100


@dataclass(eq=False)
class _Session:
    node: NodeConnection
    uplink: str
    cluster_token: str | None  # that it joined with; None for the node in this process
    reauth_ticks: int | None = None  # set from a reload, until it is seen to be still admissible
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    silent_sweeps: int = 0
    batches_at_last_sweep: int = 0
    duplicates: set[str] = field(default_factory=set)  # other processes that asked for its node ID
    heard: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    outbox: asyncio.Queue[MasterMessage] = field(default_factory=asyncio.Queue)

    def count_sweep(self) -> None:
        """Replies end a silence as reports do.

        After packet loss, TCP backs off on each connection separately. So a node can be answering
        requests again for seconds before its next report arrives.
        """
        batches = self.node.link.batches_received if self.node.link else 0
        if batches != self.batches_at_last_sweep:
            self.batches_at_last_sweep, self.silent_sweeps = batches, 0
        self.silent_sweeps += 1


class NodeSessions:
    """Owns one session for each node ID. A node is in the registry while both its streams are open."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._config = config
        self._registry = registry
        self.on_call: Callable[[NodeConnection, Link, Stream], None]  # Whoever answers nodes' calls sets it.
        self._ranking = RankingSettings()
        self._instance = secrets.token_hex(8)
        self._by_node: dict[str, _Session] = {}
        self._by_token: dict[str, _Session] = {}
        # Recently closed sessions. A duplicate process cannot claim their node ID for a grace period.
        self._reserved: dict[str, _Session] = {}

    async def serve_control(self, pipe: Pipe, address: str, cluster_token: str | None = None) -> None:
        with suppress(LinkDown, TimeoutError):
            async with asyncio.timeout(HELLO_SECONDS):
                hello = (await pipe.read(NodeMessage)).hello
            if refusal := await self._reason_to_refuse(hello):
                if not hello.only_checks:
                    self.note_refusal(address, hello, refusal)
                await pipe.write(MasterMessage(refusal=refusal))
            elif hello.node_id in self._by_node:  # only the same process, at another address, comes this far
                await pipe.write(MasterMessage(already_joined=self._instance))
            elif hello.only_checks:
                await pipe.write(MasterMessage(welcome=Welcome(master=self._instance)))
            else:
                node = NodeConnection(hello.node_id, hello.instance, hello.version, address, hello.snapshot)
                await self._run_session(pipe, _Session(node, hello.uplink, cluster_token))

    def note_refusal(self, address: str, hello: Hello, reason: str) -> None:
        if node := self._registry.refused.add(address, hello, reason):
            log.warning("refused node %s at %s: %s", node.node_id or "(unnamed)", address, reason)

    async def serve_route(self, pipe: Pipe, token: str) -> None:
        session = self._by_token.pop(token, None)
        if session is None:
            return
        node = session.node
        node.link = Link(pipe, partial(self.on_call, node), is_node=False)
        self._registry.join(node)
        log.info("node %s joined from %s; models: %d", node.node_id, node.address, len(node.replicas))
        cause = "its route stream ended"
        try:
            await race(node.link.run(), session.ended.wait())
        except LinkDown as error:
            cause = str(error)
        finally:
            self._end(session, cause)

    async def sweep(self) -> None:
        timings = self._config.timings
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for session in list(self._by_node.values()):
                session.count_sweep()
                if session.silent_sweeps * SWEEP_SECONDS > timings.node_silence:
                    self._end(session, "it fell silent")
                else:
                    self._release_if_done(session)
                    self._disconnect_if_unauthorized(session)
            for node_id, session in list(self._reserved.items()):
                session.silent_sweeps += 1
                # Its pause may have begun as late as one heartbeat after the last that we heard.
                if session.silent_sweeps * SWEEP_SECONDS > timings.node_silence + timings.heartbeat:
                    del self._reserved[node_id]

    def reauthenticate_all(self) -> None:
        """Has each node's token and address checked again, as a reload may have withdrawn either."""
        for session in self._by_node.values():
            session.reauth_ticks = session.reauth_ticks or 0

    async def is_idle(self, node_id: str) -> bool:
        """Returns whether the node has no request from any master, by a heartbeat that is asked for now."""
        if (session := self._by_node.get(node_id)) is None:
            return True
        node, has_answered = session.node, await _probe(session)
        load = node.heartbeat
        return has_answered and not (node.leases or load.requests or load.active or load.queued)

    def send(self, node: NodeConnection, message: MasterMessage) -> None:
        if (session := self._by_node.get(node.node_id)) and session.node is node:
            session.outbox.put_nowait(message)

    def set_ranking(self, ranking: RankingSettings) -> None:
        """Tells every node, and each one that joins later."""
        if ranking != self._ranking:
            self._ranking = ranking
            for session in self._by_node.values():
                session.outbox.put_nowait(MasterMessage(ranking=ranking))

    def close(self) -> None:
        for session in list(self._by_node.values()):
            self._end(session, "the master is stopping")

    async def _reason_to_refuse(self, hello: Hello) -> str:
        if hello.route_version != ROUTE_VERSION:
            older = "node" if hello.route_version < ROUTE_VERSION else "master"
            return (
                f"the node speaks route version {hello.route_version}, and the master "
                f"(Hostler {__version__}) speaks {ROUTE_VERSION}; upgrade the {older}"
            )
        if not NODE_ID.fullmatch(hello.node_id) or not _is_well_formed(hello.snapshot):
            return "the node's ID or one of its model IDs is malformed"
        if owner := await self._owner_of_id(hello):
            taken = f"the node ID {hello.node_id} belongs to a live node at {owner.address}"
            return f"{taken}; give this one another cluster.node_id"
        is_full = len(self._by_node) >= MAX_NODES and hello.node_id not in self._by_node
        return f"the master already has {MAX_NODES} nodes" if is_full else ""

    async def _owner_of_id(self, hello: Hello) -> NodeConnection | None:
        """Returns another process that has this node ID, and has not been silent long enough to lose it.

        A process that ran beside the owner is a duplicate, and must wait even if the owner's connection
        ends. Any other may be the owner after a restart.
        """
        while existing := self._by_node.get(hello.node_id):
            if existing.node.instance == hello.instance:
                if existing.uplink == hello.uplink:
                    self._end(existing, "it connected again")
                break
            # If its host has restarted, writing to the old connection ends it.
            await _probe(existing)
            if not existing.ended.is_set():
                if len(existing.duplicates) < MAX_DUPLICATES:
                    existing.duplicates.add(hello.instance)
                return existing.node
        ended = self._reserved.get(hello.node_id)
        return ended.node if ended and hello.instance in ended.duplicates else None

    async def _run_session(self, pipe: Pipe, session: _Session) -> None:
        node = session.node
        self._by_node[node.node_id] = self._by_token[session.token] = session
        session.outbox.put_nowait(
            MasterMessage(welcome=Welcome(session=session.token, master=self._instance))
        )
        session.outbox.put_nowait(MasterMessage(ranking=self._ranking))
        cause = "its control stream ended"
        try:
            await race(
                self._receive_reports(pipe, session),
                self._send_messages(pipe, session),
                _keep_alive(session),
                session.ended.wait(),
            )
        except LinkDown as error:
            cause = str(error)
        finally:
            self._end(session, cause)

    async def _receive_reports(self, pipe: Pipe, session: _Session) -> None:
        node = session.node
        while True:
            message = await pipe.read(NodeMessage)
            session.heard.set()
            if node.link is not None:  # a node that never opens its route stream runs out of time
                session.silent_sweeps = 0
            if message.HasField("heartbeat"):
                node.heartbeat = message.heartbeat
            elif message.HasField("sent_prompts"):
                await self._registry.changes.wait_until(lambda: node.link is not None, HELLO_SECONDS)
                self._registry.note_prompts(node, message.sent_prompts)
            elif message.HasField("snapshot") and _is_well_formed(message.snapshot):
                self._registry.update(node, message.snapshot)
                self._release_if_done(session)
            else:
                raise ProtocolError("it sent a malformed report")

    async def _send_messages(self, pipe: Pipe, session: _Session) -> None:
        while True:
            await pipe.write(await session.outbox.get())

    def _release_if_done(self, session: _Session) -> None:
        """Tells a stopping node that it may exit.

        It cannot know by itself, as a request may be on its way.
        """
        node = session.node
        if node.stopping and not node.leases and session.outbox.empty():
            session.outbox.put_nowait(MasterMessage(release=True))

    def _disconnect_if_unauthorized(self, session: _Session) -> None:
        """Stops giving requests to a node that a reload has shut out, and disconnects it once they end."""
        if session.reauth_ticks is None or session.cluster_token is None:
            return
        node = session.node
        reason = reason_to_disconnect(self._config, node, session.cluster_token)
        session.reauth_ticks = session.reauth_ticks + 1 if reason else None
        is_late = (session.reauth_ticks or 0) * SWEEP_SECONDS > self._config.timings.reauth_grace
        node.disconnect_reason = reason if is_late else ""
        if node.disconnect_reason and not node.leases:
            self._end(session, node.disconnect_reason)

    def _end(self, session: _Session, cause: str) -> None:
        if session.ended.is_set():
            return
        node = session.node
        session.ended.set()
        session.heard.set()
        del self._by_node[node.node_id]
        self._by_token.pop(session.token, None)
        if session.duplicates and not node.stopping:
            self._reserved[node.node_id] = session
        self._registry.leave(node)
        if node.link is not None:
            node.link.close()
            log.info("node %s left: %s", node.node_id, "it stopped" if node.stopping else cause)


async def _keep_alive(session: _Session) -> None:
    while True:
        await asyncio.sleep(KEEPALIVE_SECONDS)
        session.outbox.put_nowait(MasterMessage())


async def _probe(session: _Session) -> bool:
    session.heard.clear()
    session.outbox.put_nowait(MasterMessage(probe=True))
    return await wait_for_event(session.heard, PROBE_SECONDS)


def _is_well_formed(snapshot: Snapshot) -> bool:
    names = [model.local_id for model in snapshot.models] + [each.local_id for each in snapshot.downloads]
    names += [observed.name for observed in snapshot.observed_states]
    return all(0 < len(name) <= 255 and name.isprintable() for name in names)
