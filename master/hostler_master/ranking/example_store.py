"""The master's access to the stored example requests, for nodes and for admins."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import sqlalchemy as sql

from hostler_common.rpc.examples import Claim, Written
from hostler_master.store import examples
from hostler_master.store.client import StoreClient
from hostler_master.store.examples import Counts, ToolRow
from hostler_master.store.store import Store
from hostler_master.store.usage import DAY

POLL_SECONDS = 1


class ExampleStore:
    """Owns this master's copy of the revision. Each call raises StoreError."""

    def __init__(self, store: Store, on_revision: Callable[[], None]) -> None:
        self.client = StoreClient(store, "nodes rank with the examples that they have")
        self.revision = 0  # It changes with each correction and reset, on any master.
        self._on_revision = on_revision
        self._cleaned_at = time.monotonic()

    async def run(self, is_in_use: Callable[[], object]) -> None:
        async def refresh() -> None:
            if is_in_use():
                self._follow(await self.client.run(examples.revision))
                # Nodes report their tools daily, and all have had the chance since this master started.
                if time.monotonic() > self._cleaned_at + 2 * DAY:
                    await self.client.run(partial(examples.delete_unused, now=time.time()))
                    self._cleaned_at = time.monotonic()

        await self.client.poll(refresh, POLL_SECONDS)

    async def for_node(self, subject: str, versions: Mapping[str, str], model: str) -> dict[str, list[str]]:
        """Records the tools that a node has, and returns the examples of those that need none written."""

        def read(connection: sql.Connection) -> dict[str, list[str]]:
            examples.note_tools(connection, subject, versions, time.time())
            found = {row.tool: row.examples_under(model) for row in examples.read_tools(connection, subject)}
            return {tool: each for tool, each in found.items() if each is not None and tool in versions}

        return await self.client.run(read)

    async def claim(self, version: str, model: str, node_id: str) -> Claim:
        return await self.client.run(
            partial(examples.claim, version=version, model=model, writer=node_id, now=time.time())
        )

    async def save(self, version: str, model: str, written: Written) -> None:
        await self.client.run(
            partial(examples.save, version=version, model=model, written=written, now=time.time())
        )

    async def counts(self) -> list[Counts]:
        return await self.client.run(examples.count_tools)

    async def tools(self, subject: str, tool: str | None) -> list[ToolRow]:
        return await self.client.run(partial(examples.read_tools, subject=subject, tool=tool))

    async def correct(self, subject: str, tool: str, requests: Sequence[str]) -> bool:
        return await self._change(partial(examples.correct, subject=subject, tool=tool, examples=requests))

    async def reset(self, subject: str, tool: str | None) -> bool:
        return await self._change(partial(examples.reset, subject=subject, tool=tool))

    async def _change(self, change: Callable[[sql.Connection], int]) -> bool:
        """Returns whether it found what it was to change."""
        found, revision = await self.client.run(
            lambda connection: (change(connection), examples.revision(connection))
        )
        self._follow(revision)
        return bool(found)

    def _follow(self, revision: int) -> None:
        if revision != self.revision:
            self.revision = revision
            self._on_revision()
