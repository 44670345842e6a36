"""The cluster as the listing routes show it. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from hostler_common.config.settings import Config
from hostler_common.rpc import route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.fleet.known_nodes import KnownNodes
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.resolver import not_found
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.status.node_rows import NodeLister, node_row
from hostler_master.status.replica_rows import ReplicaLister, replica_row
from hostler_master.status.rows import AliasRow, NodeRow, ReplicaRow

AGENT_CONTEXT = 32768  # A coding agent's first request takes up to 20,000 tokens.


class Served(NamedTuple):
    described_by: Replica
    loaded: list[Replica]

    @property
    def report(self) -> route_pb2.Model:
        return self.described_by.report

    @property
    def context(self) -> int:
        """The tokens that a request may take, or 0 if unknown. A running server may have told its own."""
        told = [replica.report.card.context for replica in self.loaded if replica.report.card.context]
        return min(told, default=self.report.card.context)


class Choice(msgspec.Struct):
    name: str
    chats: bool
    has_tools: bool


class ClusterStatus:
    def __init__(
        self,
        config: Config,
        registry: Registry,
        known_nodes: KnownNodes,
        ledger_cache: LedgerCache,
        homes: ToolHomes,
        aliases: Aliases,
        cache: DeclarationCache,
    ) -> None:
        self._config = config
        self._aliases = aliases
        self._registry = registry
        self._ledger_cache = ledger_cache
        self.replica_lister = ReplicaLister(config.models, registry, known_nodes, ledger_cache, homes, cache)
        self.node_lister = NodeLister(config.cluster, registry, known_nodes, ledger_cache, cache)

    def served(self, caller: Caller) -> dict[str, Served]:
        """Returns each enabled model that has weights and a replica, by its ID."""
        entries = sorted(self._ledger_cache.by_key.values(), key=lambda entry: entry.ids[0])
        return {entry.ids[0]: model for entry in entries if (model := self._served(entry.ids[0], caller))}

    def callable_names(self, caller: Caller) -> dict[str, Served]:
        """Returns each model that is served, and each alias of one."""
        names = sorted(
            {*(entry.ids[0] for entry in self._ledger_cache.by_key.values()), *self._aliases.names()}
        )
        return {name: model for name in names if (model := self._behind(name, caller))}

    def callable_as(self, name: str, caller: Caller) -> Served:
        """Returns the model behind any name that a request could give. Raises NotFound."""
        if model := self._behind(self._aliases.untagged(name), caller):
            return model
        raise not_found(name)

    def aliases(self, caller: Caller) -> list[AliasRow]:
        return [
            AliasRow(name=name, models=ids, serving=next(filter(self._is_up, ids), None))
            for name, ids in sorted(self._aliases.visible_to(caller).items())
        ]

    def default_model(self, capability: str, caller: Caller) -> str | None:
        """Returns the only loaded model that has this capability, or else the only one at all."""
        served = self.served(caller)
        able = [name for name, model in served.items() if capability in model.report.capabilities]
        names = [name for name in able if served[name].loaded] or able
        return names[0] if len(names) == 1 else None

    def a_model_with_tools(self, caller: Caller) -> str | None:
        """Prefers a toolset, as `init` turns MCP on for every model, whether or not it has servers."""
        entries = [
            entry
            for entry in self._ledger_cache.by_key.values()
            if caller.sees(entry.ids[0])
            and self._is_up(entry.ids[0])
            and self._registry.pools[entry.key].has_mcp
        ]
        return min(((bool(entry.weights), entry.ids[0]) for entry in entries), default=(False, None))[1]

    def a_model_for_agents(self, caller: Caller) -> tuple[str, int] | None:
        """Returns a chat model's ID and context. It prefers tools, then room for an agent, then size."""

        def merit(name: str) -> tuple[bool, int, int]:
            report = served[name].report
            return "tools" in report.card.capabilities, min(report.card.context, AGENT_CONTEXT), report.size

        served = self.served(caller)
        chatting = [name for name, model in served.items() if "completion" in model.report.capabilities]
        best = max(chatting, key=merit, default=None)
        return None if best is None else (best, served[best].context)

    def choices(self, caller: Caller) -> list[Choice]:
        """Returns each enabled model with a replica, and each alias of one."""
        own = {
            entry.ids[0]: Choice(entry.ids[0], _chats(pool), pool.has_mcp)
            for entry in self._ledger_cache.by_key.values()
            if (pool := self._registry.pools.get(entry.key))
            and not entry.disabled
            and caller.sees(entry.ids[0])
        }
        aliases = {}
        for name in self._aliases.names():
            ids = self._config.models.aliases[name]
            targets = [own.get(self._ledger_cache.own_id(public_id)) for public_id in ids]
            has_tools = bool(targets[0] and targets[0].has_tools)  # an alias's tools never fall back
            aliases[name] = Choice(name, any(target and target.chats for target in targets), has_tools)
        return [choice for choice in (own | aliases).values() if choice.chats or choice.has_tools]

    def replicas(self, caller: Caller) -> Iterator[ReplicaRow]:
        """Captures the replicas now, and makes their rows lazily, so that a thread can do that part."""
        found = sorted(self.replica_lister.facts(caller), key=lambda facts: (facts.name, facts.node_id or ""))
        return (replica_row(facts, caller) for facts in found)

    def nodes(self, caller: Caller) -> Iterator[NodeRow]:
        """Captures the nodes as they are now, and makes their rows lazily."""
        return map(node_row, sorted(self.node_lister.facts(caller), key=lambda facts: facts.node_id))

    def _behind(self, name: str, caller: Caller) -> Served | None:
        ids = self._aliases.look_up(name, caller) or [name]
        return next(filter(None, (self._served(public_id, caller) for public_id in ids)), None)

    def _served(self, public_id: str, caller: Caller) -> Served | None:
        entry, pool = self._ledger_cache.look_up(public_id)
        if not (entry and pool and entry.weights) or entry.disabled or not caller.sees(entry.ids[0]):
            return None
        replicas = pool.replicas.values()
        oldest = min(replicas, key=lambda each: each.report.created)
        return Served(oldest, [replica for replica in replicas if replica.is_loaded])

    def _is_up(self, public_id: str) -> bool:
        entry, pool = self._ledger_cache.look_up(public_id)
        if entry is None or pool is None or entry.disabled:
            return False
        return any(replica.node.accepts_requests for replica in pool.replicas.values())


def _chats(pool: Pool) -> bool:
    return "completion" in next(iter(pool.replicas.values())).report.capabilities
