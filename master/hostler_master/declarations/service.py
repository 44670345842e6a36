"""The parts that know declarations, and what an admin can do to one."""

import time
from contextlib import suppress
from functools import partial
from typing import Any

from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest, Conflict, NotFound, StoreError, Unavailable, Unconfirmed
from hostler_common.spec.document import Document
from hostler_common.spec.hub import Pin
from hostler_common.spec.versions import MAX_DECLARATIONS, NAME, NAME_RULE, Stage
from hostler_common.tasks import Tasks
from hostler_master.declarations.applying import applied, checked_document, pinned_as_before
from hostler_master.declarations.cache import DeclarationCache
from hostler_master.declarations.controller import Controller
from hostler_master.declarations.node_status import key_of, selects
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.store import public_ids
from hostler_master.store.client import saving
from hostler_master.store.declarations import Declaration, Edit
from hostler_master.store.ledger import Ledger
from hostler_master.store.store import Store

ANSWER_SECONDS = 3  # a change waits this long for the nodes, so that the next request already sees it


def not_declared(name: str) -> NotFound:
    return NotFound(f'there is no declaration "{name[:200]}"; `hostler model list` shows them')


class Declarations:
    """Owns its tasks from `start` to `close`. No request for a model waits on it."""

    def __init__(
        self,
        config: Config,
        store: Store,
        registry: Registry,
        ledger_cache: LedgerCache,
        sessions: NodeSessions,
    ) -> None:
        self.cache = DeclarationCache(store, registry.changes.notify)
        self._config = config
        self._registry = registry
        self._ledger_cache = ledger_cache
        self._controller = Controller(self.cache, registry, ledger_cache, sessions)
        self._tasks = Tasks()

    async def start(self) -> None:
        """Loads the declarations, and starts the controller. Raises StoreError."""
        await self.cache.refresh()
        self._tasks.keep_running(self.cache.run)
        self._tasks.keep_running(self._controller.run)

    async def close(self) -> None:
        await self._tasks.close()
        if self.cache.rows and not (self.cache.store.is_shared or self.cache.store.error):
            with suppress(StoreError):
                await self.cache.refresh()  # a store that was lost since the last poll gets its rows back
        self.cache.store.close()

    async def current(self) -> list[Declaration]:
        """Returns the declarations, with any other master's last change unless the store is down."""
        if self.cache.store.is_shared and not self.cache.store.error:
            with suppress(StoreError):
                await self.cache.refresh()
        return self.cache.declared

    async def apply(self, name: str, values: dict[str, Any], *, refresh: bool) -> Declaration:
        """Stores a declaration. With `refresh`, unchanged `hf:` weights are resolved again."""
        if not NAME.fullmatch(name):
            raise BadRequest(NAME_RULE)
        document = checked_document(values)
        declared = {row.name: row for row in await self.current()}
        if name not in declared and len(declared) >= MAX_DECLARATIONS:
            raise Conflict(f"there are {MAX_DECLARATIONS} declarations already; remove one")
        pin = await self._pin(document, None if refresh else declared.get(name))
        entry = self._ledger_cache.by_key.get(key := key_of(name))
        has_replicas = bool(entry and entry.holders) or key in self._registry.pools
        await self._change(
            name, partial(applied, document=document, pin=pin, now=time.time(), has_replicas=has_replicas)
        )
        nodes, stamp = self._nodes_for(document), self.cache.rows[name].applied

        def has_answered(node: NodeConnection) -> bool:
            if node.departed_at is not None:
                return True
            observed = node.observed_states.get(name)
            return bool(observed and observed.assignment.applied >= stamp and observed.stage != Stage.WAITING)

        await self._registry.changes.wait_until(lambda: all(map(has_answered, nodes)), ANSWER_SECONDS)
        return self.cache.rows[name]

    async def remove(self, name: str) -> None:
        """Removes a declaration, even one that only nodes still have, as after the loss of a store."""
        nodes, key = self._registry.nodes.values(), key_of(name)

        def is_held() -> bool:
            return any(name in node.observed_states and node.departed_at is None for node in nodes)

        if name not in [row.name for row in await self.current()] and not is_held():
            raise not_declared(name)
        await self._change(name, lambda row, _: Declaration(row.name))
        await self._registry.changes.wait_until(
            lambda: not is_held() and key not in self._registry.pools, ANSWER_SECONDS
        )
        view = self._registry.view()

        def free_its_ids(ledger: Ledger) -> None:
            public_ids.reconcile(ledger, view)
            for entry in [entry for entry in ledger.entries if entry.key == key and not view.is_live(entry)]:
                for public_id in entry.ids[::-1]:
                    public_ids.forget(ledger, public_id, view)

        try:
            await self._ledger_cache.change(free_its_ids)
        except Unavailable as error:
            remedy = f"once the store is back, run `hostler forget {name}`"
            raise Unconfirmed(f"{name} is removed, but its ID may not be free; {remedy}") from error

    async def _pin(self, document: Document, earlier: Declaration | None) -> Pin | None:
        if (reference := document.reference) is None:
            return None
        if isinstance(target := pinned_as_before(earlier, reference) if earlier else reference, Pin):
            return target
        from hostler_master.declarations.pinning import pin_weights  # httpx2, which most masters never need

        return await pin_weights(target, self._nodes_for(document), self._config.limits)

    def _nodes_for(self, document: Document) -> list[NodeConnection]:
        nodes = self._registry.nodes.values()
        return [node for node in nodes if node.departed_at is None and selects(document.nodes, node)]

    async def _change(self, name: str, edit: Edit) -> None:
        with saving():
            await self.cache.change(name, edit)
