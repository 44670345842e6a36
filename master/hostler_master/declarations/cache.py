"""Keeps this master's copy of the declarations in step with the store, and makes every change to one."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from hostler_common.errors import StoreError
from hostler_master.store import declarations
from hostler_master.store.client import StoreClient
from hostler_master.store.declarations import Declaration, Edit
from hostler_master.store.store import Store

SHARED_POLL_SECONDS = 0.5


class DeclarationCache:
    """A change is in the store before it is in `rows`. While the store is down, `rows` stays."""

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self.store = StoreClient(store, "declared models are still served, and rollouts and replicas wait")
        self.rows: dict[str, Declaration] = {}  # with those that were removed
        self.changes = 0  # rises with each
        self._keys = store.data_keys
        self._on_change = on_change
        self._revision = 0

    @property
    def declared(self) -> list[Declaration]:
        return [row for _, row in sorted(self.rows.items()) if row.wanted]

    async def run(self) -> None:
        await self.store.poll(self.refresh, SHARED_POLL_SECONDS)

    async def refresh(self) -> None:
        """Reads the declarations that have changed in the store. Raises StoreError."""
        seen = self._revision
        revision, changed = await self.store.run(partial(declarations.read_since, keys=self._keys, seen=seen))
        if revision < seen:  # it was emptied or restored
            await self.store.run(
                partial(declarations.restore, keys=self._keys, rows=list(self.rows.values()), seen=seen)
            )
            await self.refresh()
        else:
            self._revision = max(self._revision, revision)
            self._take(changed)

    async def change(self, name: str, edit: Edit) -> Declaration:
        """Raises StoreError, or what `edit` does."""
        await self.refresh()
        row = await self.store.run(partial(declarations.change, keys=self._keys, name=name, edit=edit))
        self._take([row])
        with suppress(StoreError):  # The change is saved, whatever the store does next.
            await self.refresh()
        return row

    def _take(self, rows: Iterable[Declaration]) -> None:
        for row in rows:
            if row.revision > (self.rows[row.name].revision if row.name in self.rows else 0):
                self.rows[row.name] = row
                self.changes += 1
                self._on_change()
