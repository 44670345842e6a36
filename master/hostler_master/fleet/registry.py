"""Which nodes are here and what they offer, rebuilt from their snapshots. No I/O."""

from collections.abc import Callable, Collection, Iterable

from hostler_common.config.timings import Timings
from hostler_common.rpc import route_pb2
from hostler_common.tasks import Changes
from hostler_master.fleet.peer_masters import LONG_GONE_SECONDS, PeerMasters
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.refused import RefusedNodes
from hostler_master.fleet.replicas import NO_LOAD, NodeConnection, Replica
from hostler_master.fleet.toolset_groups import ToolsetGroup, toolset_groups
from hostler_master.store.ledger import ClusterView, Ledger, LedgerEntry, ModelKey, Offer, by_local_id
from hostler_master.store.matching import routing_identity


class Registry:
    """Owns every NodeConnection, Replica and Pool. Node sessions write it, and routing and status read it.

    A pool holds only replicas on connected nodes, and is never empty.
    """

    def __init__(self, clock: Callable[[], float], timings: Timings) -> None:
        self.timings = timings
        self.clock = clock
        self.started_at = clock()
        self.nodes: dict[str, NodeConnection] = {}  # with those that departed lately
        self.pools: dict[ModelKey, Pool] = {}  # a broken file's replicas have the identity ""
        self.changes = Changes()
        self.peers = PeerMasters()
        self.refused = RefusedNodes(clock)
        self.offers_version = 0  # rises whenever public IDs may have to be assigned again
        self.reports = 0  # rises with each snapshot and each departure
        self._offers: dict[str, dict[str, Offer]] = {}
        self._drained: Collection[str] = set()
        self._namesakes: dict[str, list[LedgerEntry]] = {}  # the ledger's entries, by local ID
        self._groups: dict[ModelKey, ToolsetGroup] | None = None

    @property
    def toolset_groups(self) -> dict[ModelKey, ToolsetGroup]:
        """Has each model whose pool names a toolset."""
        if self._groups is None:
            self._groups = toolset_groups(self.pools)
        return self._groups

    def join(self, node: NodeConnection) -> None:
        if earlier := self.nodes.get(node.node_id):
            self.leave(earlier)
        self.nodes[node.node_id] = node
        self.refused.forget(node.address, node.node_id)
        node.drained = node.node_id in self._drained
        self.update(node, node.snapshot)

    def update(self, node: NodeConnection, snapshot: route_pb2.Snapshot) -> None:
        has_begun_to_stop = snapshot.stopping and not node.stopping
        node.snapshot, node.stopping = snapshot, snapshot.stopping
        if self.nodes.get(node.node_id) is not node or node.departed_at is not None:
            return
        self.reports += 1
        node.observed_states = {observed.name: observed for observed in snapshot.observed_states}
        node.downloads = {download.local_id: download for download in snapshot.downloads}
        reports = {report.local_id: report for report in snapshot.models}
        for name, replica in list(node.replicas.items()):
            if name not in reports or reports[name].identity != replica.report.identity:
                self._withdraw(node.replicas.pop(name))
        offers = {}
        for name, report in reports.items():
            earlier = node.replicas[name].report if name in node.replicas else route_pb2.Model()
            if report.toolsets != earlier.toolsets or (report.toolsets and report.mcp != earlier.mcp):
                self._groups = None
            if name in node.replicas:
                node.replicas[name].update(report)
            else:
                node.replicas[name] = Replica(node, report)
            offers[name] = node.replicas[name].offer
            self._place(node.replicas[name], offers[name])
        if offers != self._offers.get(node.node_id) or has_begun_to_stop:
            self._offers[node.node_id] = offers
            self.offers_version += 1
        self.changes.notify()

    def note_prompts(self, node: NodeConnection, sent: route_pb2.SentPrompts) -> None:
        """Takes a node's report of what other masters have sent it."""
        if self.nodes.get(node.node_id) is not node or node.departed_at is not None:
            return
        for name, replica in node.replicas.items():
            replica.from_other_masters = sent.loads.get(name, NO_LOAD)
        for prompt in sent.prompts:
            if holder := node.replicas.get(prompt.local_id):
                self.pools[holder.key].prefixes.add(holder, prompt.prefixes)

    def leave(self, node: NodeConnection) -> None:
        if node.departed_at is not None:
            return
        node.departed_at = self.clock()
        self.reports += 1
        if self.nodes.get(node.node_id) is node:
            for replica in node.replicas.values():
                self._withdraw(replica)
            del self._offers[node.node_id]
            self.offers_version += 1
        self.changes.notify()

    def follow(self, ledger: Ledger) -> None:
        """Takes a new copy of the ledger, which says who is drained, and which pool each replica is in."""
        if self._drained != set(ledger.drained):
            self._drained = set(ledger.drained)
            self.offers_version += 1  # A replica that is still hashing may have to stand in.
        for node in self.nodes.values():
            node.drained = node.node_id in self._drained
        earlier, self._namesakes = self._namesakes, by_local_id(ledger.entries)
        changed = {
            name
            for name in earlier.keys() | self._namesakes.keys()
            if _routing_facts(earlier.get(name, ())) != _routing_facts(self._namesakes.get(name, ()))
        }
        for pool in [pool for (name, _), pool in self.pools.items() if name in changed]:
            for replica in list(pool.replicas.values()):
                self._place(replica, replica.offer)
        self.reports += bool(changed)

    def drop_long_gone(self) -> list[str]:
        cutoff = self.clock() - LONG_GONE_SECONDS
        gone = [
            name
            for name, node in self.nodes.items()
            if node.departed_at is not None and node.departed_at < cutoff
        ]
        for name in gone:
            del self.nodes[name]
        if gone:
            self.offers_version += 1  # the ledger may now forget them too
            self.changes.notify()
        return gone

    @property
    def uptime(self) -> float:
        return self.clock() - self.started_at

    @property
    def is_settled(self) -> bool:
        return self.uptime >= self.timings.settle

    def connected(self) -> dict[str, bool]:
        """Returns whether each connected node is stopping, by node ID."""
        return {node_id: self.nodes[node_id].stopping for node_id in self._offers}

    def downloading(self, local_id: str) -> list[NodeConnection]:
        return [
            node for node in self.nodes.values() if local_id in node.downloads and node.departed_at is None
        ]

    def view(self) -> ClusterView:
        """Returns a copy of the cluster's state that is safe to read from another thread."""
        elsewhere = self.peers.elsewhere
        return ClusterView(
            dict(self._offers),
            settled=self.is_settled,
            is_long_gone=self.peers.long_gone(self._offers, self.clock()).__contains__,
            elsewhere=set(elsewhere),
            departed=self.nodes.keys() - self._offers.keys(),
            stopping={
                node_id for node_id, is_stopping in (elsewhere | self.connected()).items() if is_stopping
            },
        )

    def _place(self, replica: Replica, offer: Offer) -> None:
        """Puts a replica in the pool that it belongs to now."""
        name, node_id = replica.key[0], replica.node.node_id
        key = name, routing_identity(node_id, offer, self._namesakes.get(name, ()))
        if key != replica.key and replica.key in self.pools and node_id in self.pools[replica.key].replicas:
            self._withdraw(replica)
        replica.key = key
        if key not in self.pools:
            self.pools[key] = Pool()
        self.pools[key].replicas[node_id] = replica
        self.pools[key].changed()

    def _withdraw(self, replica: Replica) -> None:
        pool = self.pools[replica.key]
        del pool.replicas[replica.node.node_id]
        pool.changed()
        if replica.report.toolsets:
            self._groups = None
        if not pool.replicas:
            del self.pools[replica.key]


def _routing_facts(entries: Iterable[LedgerEntry]) -> list[tuple[str | None, ...]]:
    return [(entry.identity, entry.settings, entry.contents, entry.provisional) for entry in entries]
