"""Remembers which nodes have joined, so that one which is down while the master restarts is still shown."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from hostler_common.errors import StoreError
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.whereabouts import LONG_GONE_SECONDS
from hostler_master.store import roster
from hostler_master.store.calls import StoreCalls
from hostler_master.store.roster import Enrolled
from hostler_master.store.store import Store

REVIEW_SECONDS = 5  # for the end of an outage, and for nodes that have become long gone
GATHER_SECONDS = 0.1  # nodes join in crowds after a restart
MAX_VERSION = 64


class Roster:
    """Owns this master's copy of the table. Only listings read it: no ID or placement depends on it."""

    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry = registry
        self._calls = StoreCalls(store, "the nodes that join are saved later")
        self._saved: dict[str, Enrolled] = {}
        self._expected: dict[str, Enrolled] = {}  # known at the start, and not heard of since

    async def load(self, holders: Iterable[str]) -> None:
        """`holders` come from the ledger, which is all that a store from before the roster has.

        Raises StoreError.
        """
        self._saved = {node.node_id: node for node in await self._calls.run(roster.read)}
        self._expected = {node_id: Enrolled(node_id) for node_id in holders} | self._saved

    def missing(self) -> dict[str, Enrolled]:
        """Those that have joined no master since this one started, for as long as a departure is shown."""
        registry = self._registry
        self._expected = {
            node_id: node
            for node_id, node in self._expected.items()
            if node_id not in registry.members and registry.uptime <= LONG_GONE_SECONDS
        }
        elsewhere = registry.whereabouts.elsewhere
        return {node_id: node for node_id, node in self._expected.items() if node_id not in elsewhere}

    async def run(self) -> None:
        registry, seen = self._registry, 0

        def has_news() -> bool:
            return registry.offers_version != seen  # it rises when a node joins

        while True:
            await registry.changes.wait_until(has_news, REVIEW_SECONDS)
            seen = registry.offers_version
            with suppress(StoreError):  # the directory reports an outage
                await self._save()
            await asyncio.sleep(GATHER_SECONDS)

    def close(self) -> None:
        self._calls.close()

    async def _save(self) -> None:
        members = self._registry.members
        known = {*self.missing(), *members, *self._registry.whereabouts.elsewhere}
        gone = self._saved.keys() - known
        present = (
            Enrolled(node_id, member.address, "".join(filter(str.isprintable, member.version[:MAX_VERSION])))
            for node_id, member in members.items()
            if member.address != "local"
        )
        joined = {node.node_id: node for node in present if node != self._saved.get(node.node_id)}
        if joined or gone:
            await self._calls.run(partial(roster.change, joined=joined.values(), gone=gone))
            self._saved = {name: node for name, node in self._saved.items() if name not in gone} | joined
