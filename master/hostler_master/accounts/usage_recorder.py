"""Saves this master's usage in the store, reads what other masters have saved, and answers queries."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql

from hostler_common.errors import BadRequest, StoreError, Unavailable
from hostler_common.patterns import Patterns, matches
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.store import usage
from hostler_master.store.client import StoreClient
from hostler_master.store.store import Store
from hostler_master.store.usage import Activity, Batch, UsageQuery

log = logging.getLogger("hostler.master")

SHARED_SAVE_SECONDS = 2  # other masters need it for their daily limits
ANSWER_SECONDS = 10
MAX_ANSWER_ROWS = 100_000
_UNSAVED_FILES = "unsaved-usage-*.json"


class UsageRecorder:
    """Owns the usage buffer. A batch stays until the store confirms it, so none is lost or doubled."""

    def __init__(self, store: Store, folder: Path) -> None:
        """`folder` takes what cannot be saved at a stop, until the next start."""
        writer = secrets.token_hex(8)
        self.buffer = UsageBuffer(writer)
        self.store = StoreClient(store, "usage is counted in memory until it can be saved")
        self._file = folder / _UNSAVED_FILES.replace("*", writer)
        self._inherited_files: list[Path] = []
        self._revision = 0
        self._saving = asyncio.Lock()

    async def load(self) -> None:
        """Reads the stored totals, and any usage that an earlier process could not save.

        Raises StoreError.
        """
        await self._exchange(None)
        self.buffer.inherit(await asyncio.to_thread(self._read_unsaved))

    async def run(self) -> None:
        await self.store.poll(self.save, SHARED_SAVE_SECONDS)

    async def save(self) -> None:
        """Saves the buffered usage, and reads the totals of other masters. Raises StoreError."""
        async with self._saving:
            # Older batches first, so that during an outage new counts merge, and do not pile up.
            await self._save_batches()
            self.buffer.seal(time.time())
            if self.store.is_shared and not self.buffer.batches:
                await self._exchange(None)
            await self._save_batches()
            while self._inherited_files:
                with suppress(OSError):  # a file that stays is read again, and adds nothing
                    await asyncio.to_thread(self._inherited_files.pop().unlink)
        if self.buffer.dropped:
            log.error("%d requests were not counted while the store was down", self.buffer.dropped)
            self.buffer.dropped = 0

    async def summarize(self, query: UsageQuery, models: Patterns) -> list[dict[str, Any]]:
        def read(connection: sql.Connection) -> list[dict[str, Any]]:
            used = usage.models_since(connection, query.since) if models else []
            among = [model for model in used if matches(models, model)] if models else None
            return usage.summarize(connection, replace(query, among=among), MAX_ANSWER_ROWS + 1)

        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self.save()
                rows = await self.store.run(read)
        except (StoreError, TimeoutError) as error:
            cause = str(error) or "the store did not answer"
            raise Unavailable(f"usage is still counted, but cannot be read now: {cause}") from error
        if len(rows) > MAX_ANSWER_ROWS:
            raise BadRequest(f"the answer has over {MAX_ANSWER_ROWS} rows; shorten `since`, or group by less")
        return rows

    async def tidy(self) -> None:
        """Compacts old usage in the store. Raises StoreError."""
        while await self.store.run(partial(usage.tidy, now=time.time())):
            pass

    async def close(self) -> None:
        self.buffer.seal(time.time())
        try:
            await self._save_batches()
        except StoreError:
            await asyncio.to_thread(self._write_unsaved)
        self.store.close()

    async def _save_batches(self) -> None:
        while self.buffer.batches:
            await self._exchange(self.buffer.batches[0])

    async def _exchange(self, batch: Batch | None) -> None:
        def work(connection: sql.Connection, seen: int = self._revision) -> tuple[int, dict[str, Activity]]:
            if batch is not None:
                usage.save(connection, batch)
            return usage.read_activity(connection, seen)

        self._revision, activity = await self.store.run(work)
        self.buffer.apply_stored_totals(activity, batch)

    def _read_unsaved(self) -> list[Batch]:
        batches: dict[tuple[str, int], Batch] = {}  # one may be in several files
        for file in self._file.parent.glob(_UNSAVED_FILES):
            try:
                found = msgspec.json.decode(file.read_bytes(), type=list[Batch])
            except (OSError, ValueError) as error:
                log.error("%s cannot be read, so its usage is not counted: %s", file, error)
                continue
            batches |= {(batch.writer, batch.number): batch for batch in found}
            self._inherited_files.append(file)
        return [batches[place] for place in sorted(batches)]

    def _write_unsaved(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(msgspec.json.encode(self.buffer.batches))
            log.warning("the store is down, so the last usage waits in %s for the next start", self._file)
        except OSError as error:
            log.error("the last usage is lost: the store is down, and %s: %s", self._file, error.strerror)
