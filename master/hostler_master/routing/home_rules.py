"""Decides whether tool calls may leave their home, and for where. No I/O.

1. They never go to a copy of the tools that differs from the home's.
2. If every server is stateless, they go as soon as the home cannot take them. One that is dialled on loopback
   is stateless only between nodes of the same host.
3. Any other server may have data on the home. Its calls go only once the home is released: drained, or
   away for `limits.tool_home_timeout`.
"""

from hostler_common.config.settings import Config
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.store.ledger import LedgerEntry, ModelKey


class HomeRules:
    """Owns the time since which each possible home has been away. `review` keeps that current."""

    def __init__(self, config: Config, registry: Registry, ledger_cache: LedgerCache) -> None:
        self._config = config
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._away_since: dict[tuple[ModelKey, str], float] = {}

    def review(self) -> None:
        now, earlier = self._registry.clock(), self._away_since
        self._away_since = {
            (entry.key, node): earlier.get((entry.key, node), now)
            for entry in self._ledger_cache.by_key.values()
            for node in {entry.home, *entry.tools_digests}
            if node and self._is_away(entry, node)
        }

    def is_released(self, entry: LedgerEntry, home: str) -> bool:
        if self._config.cluster.role == "standalone" and home != self._config.cluster.node_id:
            return True  # It is this same host, under an earlier name.
        if home in self._ledger_cache.ledger.drained:
            return True
        if not self._is_away(entry, home):
            return False
        is_forgotten = home != entry.home and home not in (*entry.tools_digests, *entry.holders)
        now = self._registry.clock()
        away = now - self._away_since.setdefault((entry.key, home), now)
        return is_forgotten or away >= self._config.limits.tool_home_timeout

    def destinations(
        self, entry: LedgerEntry, pool: Pool, home: str, *, is_unused: bool = False
    ) -> list[Replica]:
        """Returns the replicas that calls may move to. `is_unused` says that the home has run none."""
        replicas = [replica for replica in pool.replicas.values() if replica.takes_tool_calls]
        is_released, digest = is_unused or self.is_released(entry, home), self._digest_on(entry, pool, home)
        if not home or (is_released and (not digest or self._config.cluster.role == "standalone")):
            return replicas
        if is_released:
            return [
                each for each in replicas if _on_any_host(each.report.tools_digest) == _on_any_host(digest)
            ]
        return [each for each in replicas if self.loses_no_data(entry, pool, home, each)]

    def loses_no_data(self, entry: LedgerEntry, pool: Pool, home: str, new: Replica) -> bool:
        return new.report.tools_are_stateless and new.report.tools_digest == self._digest_on(
            entry, pool, home
        )

    def why_held(self, entry: LedgerEntry, pool: Pool, home: str) -> str:
        """Returns why calls wait for a home that takes none, although another node could. Otherwise ""."""
        replica, name = pool.replicas.get(home), entry.ids[0]
        if (replica is not None and replica.takes_tool_calls) or self.destinations(entry, pool, home):
            return ""
        if not (others := self.destinations(entry, pool, "")):
            return ""
        stays = f"the tools of {name} stay on node {home}, which {self._state_of(home)}"
        by_hand = f"`hostler move-tools {name} {others[0].node.node_id}`"
        if not self.destinations(entry, pool, home, is_unused=True):
            return f"{stays}, as every other node's copy of them differs; {by_hand} moves them all the same"
        seconds = self._config.limits.tool_home_timeout
        return (
            f"{stays}, as their servers may have data there; they move after limits.tool_home_timeout "
            f"({seconds:g} s), when {home} is drained, or with {by_hand}"
        )

    def _state_of(self, node_id: str) -> str:
        node = self._registry.nodes.get(node_id)
        if node is None or node.departed_at is not None:
            return "reaches only other masters" if node_id in self._registry.peers.elsewhere else "is down"
        return "does not serve them now" if node.state == "up" else f"is {node.state}"

    def _digest_on(self, entry: LedgerEntry, pool: Pool, home: str) -> str:
        replica = pool.replicas.get(home)
        return (replica and replica.report.tools_digest) or entry.tools_digests.get(home, "")

    def _is_away(self, entry: LedgerEntry, node_id: str) -> bool:
        """A node that is stopping, is hashing the model's files, or reaches another master is not away."""
        node = self._registry.nodes.get(node_id)
        if node is None or node.departed_at is not None:
            return node_id not in self._registry.peers.elsewhere or node_id not in entry.holders
        replica = node.replicas.get(entry.local_id)
        return (
            replica is None or not replica.mcp or (replica.key != entry.key and node_id not in entry.holders)
        )


def _on_any_host(tools_digest: str) -> str:
    return tools_digest.partition("@")[0]
