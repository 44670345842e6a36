"""Finds, in what nodes have reported, the MCP servers that need something of each owner. No I/O."""

from collections.abc import Iterator

from hostler_common.rpc.route_pb2 import Model, PersonalServer
from hostler_master.accounts.caller import Caller
from hostler_master.fleet.registry import Registry
from hostler_master.oauth.upstream_names import server_id
from hostler_master.routing.ledger_cache import LedgerCache


class PersonalServers:
    def __init__(self, registry: Registry, ledger_cache: LedgerCache) -> None:
        self._registry = registry
        self._ledger_cache = ledger_cache

    def visible_to(self, caller: Caller | None) -> Iterator[PersonalServer]:
        """With no caller, it yields them all. A server comes once for each replica that has it."""
        for _, reports in self._models(caller):
            for report in reports:
                yield from report.personal_servers

    def with_oauth(self, caller: Caller | None) -> dict[str, PersonalServer]:
        return {server_id(each.oauth.url): each for each in self.visible_to(caller) if each.oauth.url}

    def untried(self, caller: Caller) -> list[str]:
        """Returns the models with an HTTP server that no node has dialled yet."""
        return [
            name for name, reports in self._models(caller) if all(each.has_untried_urls for each in reports)
        ]

    def _models(self, caller: Caller | None) -> Iterator[tuple[str, list[Model]]]:
        for key, entry in self._ledger_cache.by_key.items():
            pool = self._registry.pools.get(key)
            if pool and pool.has_mcp and not entry.disabled and (caller is None or caller.sees(entry.ids[0])):
                yield entry.ids[0], [replica.report for replica in pool.replicas.values() if replica.mcp]
