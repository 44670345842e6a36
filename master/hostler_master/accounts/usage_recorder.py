"""Saves this master's usage in the store, reads what other masters have saved, and answers queries."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import sqlalchemy as sql

from hostler_common.errors import BadRequest, StoreError, Unavailable
from hostler_common.tasks import KeyedSemaphore
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.store import usage
from hostler_master.store.client import MAX_SECONDS, StoreClient
from hostler_master.store.spans import read_in_spans
from hostler_master.store.store import Store
from hostler_master.store.usage import DAY, HOUR, MAX_TOTALS, Activity, Batch, UsageQuery

log = logging.getLogger("hostler.master")

SHARED_SAVE_SECONDS = 2  # other masters need it for their daily limits
ANSWER_SECONDS = 60
_UNSAVED_FILES = "unsaved-usage-*.json"


def _today() -> int:
    return int(time.time() // DAY)


class UsageRecorder:
    """Owns the usage buffer. A batch stays until the store confirms it, so none is lost or doubled."""

    def __init__(self, store: Store, folder: Path) -> None:
        """`folder` takes what cannot be saved at a stop, until the next start."""
        writer = secrets.token_hex(8)
        self.buffer = UsageBuffer(writer)
        self.store = StoreClient(store, "usage is counted in memory until it can be saved")
        self._file = folder / _UNSAVED_FILES.replace("*", writer)
        self._inherited_files: list[Path] = []
        self._reports = StoreClient(store, "")  # They have threads of their own, and so delay no save.
        self._report_turns = KeyedSemaphore(1)
        self._last_read = Activity(0, 0)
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
            if (self.store.is_shared or self._last_read.day != _today()) and not self.buffer.batches:
                await self._exchange(None)
            await self._save_batches()
            while self._inherited_files:
                with suppress(OSError):  # a file that stays is read again, and adds nothing
                    await asyncio.to_thread(self._inherited_files.pop().unlink)
        if self.buffer.dropped:
            log.error("%d requests were not counted while the store was down", self.buffer.dropped)
            self.buffer.dropped = 0

    async def summarize(self, query: UsageQuery, asked_by: str) -> usage.Totals:
        """Sums the usage of all masters. Each key's reports run one at a time."""
        totals: usage.Totals = {}
        read = partial(usage.add_to_totals, query=query, totals=totals)
        try:
            async with asyncio.timeout(ANSWER_SECONDS), self._report_turns.of(asked_by):
                async with asyncio.timeout(MAX_SECONDS):
                    await self.save()
                async for _ in read_in_spans(self._reports, usage.HOURS, int(query.since // HOUR), read):
                    if len(totals) > MAX_TOTALS:
                        raise BadRequest(
                            f"the answer has over {MAX_TOTALS} rows; shorten `since`, or group by less"
                        )
        except (StoreError, TimeoutError) as error:
            cause = str(error) or "the store did not answer in time"
            raise Unavailable(f"usage is still counted, but cannot be read now: {cause}") from error
        return totals

    async def close(self) -> None:
        self.buffer.seal(time.time())
        try:
            await self._save_batches()
        except StoreError:
            await asyncio.to_thread(self._write_unsaved)
        self.store.close()
        self._reports.close()

    async def _save_batches(self) -> None:
        while self.buffer.batches:
            await self._exchange(self.buffer.batches[0])

    async def _exchange(self, batch: Batch | None) -> None:
        today = _today()
        seen = self._last_read.revision if self._last_read.day == today else 0

        def work(connection: sql.Connection) -> Activity:
            if batch is not None:
                usage.save(connection, batch)
            return usage.read_activity(connection, seen, today)

        self._last_read = await self.store.run(work)
        self.buffer.apply_stored_totals(self._last_read, batch)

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
