"""Which nodes other masters have, and which nodes no master has had for a long time. No I/O."""

from collections.abc import Collection, Iterable

from hostler_master.store.heartbeats import MasterHeartbeat
from hostler_master.store.ledger import Ledger, ModelKey

BEAT_SECONDS = 2
DEAD_MASTER_SECONDS = 8
LONG_GONE_SECONDS = 3600


class PeerMasters:
    """A node may reach only some masters, so none of them can tell by itself that a node is gone."""

    def __init__(self) -> None:
        self.elsewhere: dict[str, bool] = {}  # the nodes of other live masters, and whether each is stopping
        self.dead_masters: list[str] = []
        self._beats: dict[str, tuple[int, float]] = {}  # by master, with when we first saw that beat
        self._last_seen: dict[str, float] = {}  # for each node in the ledger
        self._held: set[tuple[ModelKey, str]] = set()

    def apply_heartbeats(self, others: Iterable[MasterHeartbeat], now: float) -> bool:
        """Returns whether `elsewhere` has changed."""
        earlier, earlier_beats = self.elsewhere, self._beats
        self.elsewhere, self.dead_masters, self._beats = {}, [], {}
        for master, beat, nodes in others:
            known = earlier_beats.get(master)
            _, since = self._beats[master] = known if known and known[0] == beat else (beat, now)
            if now - since < DEAD_MASTER_SECONDS:
                self.elsewhere |= nodes
            else:
                self.dead_masters.append(master)
        return self.elsewhere != earlier

    def follow(self, ledger: Ledger, now: float) -> None:
        """Notes the nodes that are new in the ledger as seen, as no heartbeat may have listed them."""
        held = {(entry.key, node) for entry in ledger.entries for node in (*entry.holders, *entry.leavers)}
        self._last_seen = {node: self._last_seen.get(node, now) for _, node in held}
        self._last_seen |= {node: now for _, node in held - self._held}
        self._held = held

    def long_gone(self, connected: Collection[str], now: float) -> set[str]:
        for node in self._last_seen.keys() & {*connected, *self.elsewhere}:
            self._last_seen[node] = now
        return {node for node, seen in self._last_seen.items() if now - seen > LONG_GONE_SECONDS}
