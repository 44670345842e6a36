"""Turns a public ID into a model and its replicas, or into the reason why it has none."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from hostler_common.errors import Downloading, NotFound, RequestError, Unavailable
from hostler_common.rpc import route_pb2
from hostler_common.sizes import format_size
from hostler_master.accounts.caller import Caller
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection, Replica
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.node_request import ask, ask_node
from hostler_master.store import public_ids
from hostler_master.store.ledger import LedgerEntry

MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 2, 60  # OpenAI's clients ignore a longer Retry-After
RESCAN_SECONDS = 3
SNAPSHOT_SECONDS = 1  # a node's snapshot travels apart from its replies, and may trail them


def not_found(public_id: str) -> NotFound:
    return NotFound(f'model "{public_id[:200]}" was not found')


def _still_downloading(public_id: str, local_id: str, nodes: list[NodeConnection]) -> Downloading:
    """Returns the error for a model that is downloading, with the progress of the furthest node."""

    def progress_on(node: NodeConnection) -> route_pb2.Progress:
        return node.heartbeat.downloads.get(local_id) or route_pb2.Progress()

    node = max(nodes, key=lambda each: (not each.downloads[local_id].error, progress_on(each).bytes))
    download, progress = node.downloads[local_id], progress_on(node)
    done = min(progress.bytes, download.size)
    share = f"{done * 100 // download.size}% of {format_size(download.size)}" if download.size else "0%"
    cause = f"; the last attempt failed: {download.error}" if download.error else ""
    error = Downloading(f"{public_id} is still downloading: {share} on node {node.node_id}{cause}")
    if download.error:
        error.retry_after = MAX_RETRY_SECONDS
    elif progress.bytes_per_second or done == download.size:
        seconds = (download.size - done) / max(progress.bytes_per_second, 1)
        error.retry_after = min(max(seconds, MIN_RETRY_SECONDS), MAX_RETRY_SECONDS)
    return error


class Resolver:
    def __init__(self, registry: Registry, ledger_cache: LedgerCache) -> None:
        self._registry = registry
        self._ledger_cache = ledger_cache

    async def resolve(
        self, public_id: str, caller: Caller, *, tools: bool = False
    ) -> tuple[LedgerEntry, Pool]:
        """Returns a model's ledger entry and its pool. With `tools`, some replica in the pool has MCP on."""

        def will_do(pool: Pool) -> bool:
            return not tools or pool.has_mcp

        self.known_id(public_id, caller)
        entry, pool = self._look_up(public_id)
        if entry is not None and pool is not None and will_do(pool):
            return entry, pool
        if pool is None:
            await self._ledger_cache.caught_up()
            await self._recheck_broken(public_id)
        await self.await_rejoining_nodes(public_id, lambda _, pool: will_do(pool))
        self.known_id(public_id, caller)  # again, as the ID may have passed to another model meanwhile
        entry, pool = self._look_up(public_id)
        if entry is None or pool is None:
            raise self._no_replica(public_id, entry, caller)
        if not will_do(pool):
            raise self._no_tools(public_id, entry)
        return entry, pool

    async def look_for_new_file(self, public_id: str) -> None:
        """Has the nodes read their folders now if no model has this ID, as its file may be new."""

        async def has_it(node: NodeConnection) -> bool:
            request = route_pb2.Request(local_id=public_id, rescan=route_pb2.Rescan())
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(RESCAN_SECONDS):
                    return await ask_node(node, request, 1024) == b"true"
            return False

        def is_known() -> bool:
            return public_id in self._ledger_cache.by_id

        nodes = (node for node in self._registry.nodes.values() if node.departed_at is None)
        if not is_known() and any(await asyncio.gather(*map(has_it, nodes))):
            await self._registry.changes.wait_until(is_known, RESCAN_SECONDS)

    def known_id(self, public_id: str, caller: Caller) -> str:
        """Returns a model's own ID, or "" if there is no such model.

        Raises NotFound for one outside the caller's patterns, before any other error could reveal it.
        """
        if not caller.sees(own_id := self._ledger_cache.own_id(public_id)):
            raise not_found(public_id)
        return own_id if public_id in self._ledger_cache.by_id else ""

    def pool_with_a_choice(self, public_id: str) -> Pool | None:
        """Returns a model's pool, if that has several replicas."""
        _, pool = self._ledger_cache.look_up(public_id)
        return pool if pool is not None and len(pool.replicas) > 1 else None

    @property
    def nodes_may_be_rejoining(self) -> bool:
        return self._registry.uptime < self._registry.timings.rejoin

    async def await_rejoining_nodes(
        self, public_id: str, is_enough: Callable[[LedgerEntry, Pool], bool]
    ) -> None:
        """Waits, just after a start, until all the model's nodes are back or those that are back are enough.

        Nodes rejoin in any order, so a decision taken on the first few could be wrong.
        """

        def is_decided() -> bool:
            entry, pool = self._look_up(public_id)
            if entry is not None and pool is not None and is_enough(entry, pool):
                return True
            all_are_back = entry is None or all(node in self._registry.nodes for node in entry.holders)
            return all_are_back and self._ledger_cache.is_caught_up()

        if self.nodes_may_be_rejoining:
            await self._registry.changes.wait_until(
                is_decided, self._registry.timings.rejoin - self._registry.uptime
            )

    async def await_report_after(self, replica: Replica, report: route_pb2.Model) -> None:
        """Waits for the node's next snapshot, after a reply has shown this report to be out of date."""
        node = replica.node

        def has_changed() -> bool:
            is_replaced = node.replicas.get(report.local_id) is not replica
            return is_replaced or replica.report is not report or node.departed_at is not None

        await self._registry.changes.wait_until(has_changed, SNAPSHOT_SECONDS)
        await self._ledger_cache.caught_up()

    async def await_reports(self, replicas: Sequence[Replica], *, loaded: bool) -> None:
        """Waits until the replicas' snapshots show a load or an unload, so that the next listing agrees."""

        def agrees(replica: Replica) -> bool:
            return replica.is_loaded if loaded else replica.report.state == "stopped"

        await self._registry.changes.wait_until(lambda: all(map(agrees, replicas)), SNAPSHOT_SECONDS)

    def _look_up(self, public_id: str) -> tuple[LedgerEntry | None, Pool | None]:
        entry, pool = self._ledger_cache.look_up(public_id)
        if entry is not None and entry.disabled:
            raise NotFound(f'model "{public_id}" was not found: it is disabled')
        return entry, pool

    async def _recheck_broken(self, public_id: str) -> None:
        """Has a node read a broken file again, so that a fix works at once and a fault gives its cause."""
        entry, pool = self._look_up(public_id)
        broken = self._registry.pools.get((entry.local_id if entry else public_id, ""))
        if pool is not None or broken is None:
            return
        for node_id, replica in broken.replicas.items():
            if entry is None or node_id in entry.holders:
                await ask(replica, route_pb2.Request(rescan=route_pb2.Rescan()), 1024)
                await self.await_report_after(replica, replica.report)
                return

    def _no_replica(self, public_id: str, entry: LedgerEntry | None, caller: Caller) -> RequestError:
        local_id = entry.local_id if entry else public_id
        if nodes := self._registry.downloading(local_id):
            return _still_downloading(public_id, local_id, nodes)
        if self._awaits_the_store(local_id):
            change = "is new, and gets its public ID" if entry is None else "has changed, and is served again"
            return Unavailable(f"{public_id} {change} when the store is back")
        if entry and entry.holders and (refused := self._registry.refused.offering(local_id, entry.holders)):
            node = f"node {refused.node_id}" if refused.node_id else "its node"
            return Unavailable(
                f"{public_id} has no replica that is up, as {node} is refused: {refused.reason}"
            )
        successor = entry and public_ids.find_successor(
            self._ledger_cache.ledger, public_id, self._registry.view()
        )
        if entry is None or not (entry.holders or successor):
            return not_found(public_id)
        remedy = f"if it is gone for good, `hostler forget {public_id}` frees the ID"
        if successor and caller.sees(successor.ids[0]):
            remedy += f" for the different model that is now served as {successor.ids[0]}"
        return Unavailable(f"{public_id} has no replica that is up; {remedy}")

    def _awaits_the_store(self, local_id: str) -> bool:
        """Returns whether a node offers a model of this name that the store has not been able to record."""
        cache = self._ledger_cache
        # A store that hangs gives its first error only some seconds after requests have stopped waiting.
        is_down = bool(cache.store_error) or not cache.is_caught_up()
        return is_down and any(key[0] == local_id and key not in cache.by_key for key in self._registry.pools)

    def _no_tools(self, public_id: str, entry: LedgerEntry) -> RequestError:
        """Returns the error for a model without tools.

        A 404 tells a client to give up, so it is not for tools whose node is only down.
        """
        for node_id in entry.holders:
            if self._had_tools(node_id, entry):
                return Unavailable(f"{public_id} has its tools on node {node_id}, which is down")
        return NotFound(
            f'MCP model "{public_id}" was not found: it has no toolsets and no mcp_enabled, '
            "or its node's mcp.enabled is off"
        )

    def _had_tools(self, node_id: str, entry: LedgerEntry) -> bool:
        node = self._registry.nodes.get(node_id)
        if node is None:  # not seen since the master started
            return node_id == entry.home
        replica = node.replicas.get(entry.local_id)
        return replica is not None and replica.key == entry.key and replica.mcp
