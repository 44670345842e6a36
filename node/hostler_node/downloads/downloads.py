"""Runs the downloads that the node's models wait for, and tries again those that fail."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Config
from hostler_common.errors import OverLimit, RequestError
from hostler_common.sizes import format_size
from hostler_common.spec.hub import DownloadTarget, Pin, Reference
from hostler_common.tasks import Tasks, in_daemon_thread, start_daemon_thread, wait_for_event
from hostler_node.downloads.cache import Cache
from hostler_node.downloads.own_pins import OwnPins
from hostler_node.downloads.transfer import Transfer

log = logging.getLogger("hostler.node")

MAX_TRANSFERS = 4
REPORT_SECONDS = 0.5
RETRY_BACKOFF = Backoff(10, 600)
WASTEFUL_BACKOFF = Backoff(10, 86_400)  # for a source that keeps sending whole files that are wrong


@dataclass
class DownloadState:
    done_bytes: int = 0
    bytes_per_second: float = 0
    is_wasteful: bool = False
    error: str = ""  # of the last attempt, until another gets further
    retry: asyncio.Event = field(default_factory=asyncio.Event)


async def resolve(reference: Reference, config: Config) -> Pin:
    """Asks the hub which files a reference means now. Raises RequestError."""

    def ask_the_hub() -> Pin:
        from hostler_common.spec import hub_client

        return hub_client.resolve(reference, config.limits.hub_timeout)

    return await in_daemon_thread(ask_the_hub)


class Downloads:
    """Owns one task for each DownloadTarget, which models with the same weights share. None touches a GPU."""

    def __init__(
        self,
        config: Config,
        cache: Cache,
        pins: OwnPins,
        on_done: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._config = config
        self._cache = cache
        self._pins = pins
        self._on_done = on_done
        self._on_progress = on_progress
        self._jobs: dict[DownloadTarget, tuple[DownloadState, asyncio.Task[None]]] = {}
        self._arriving: list[Pin] = []
        self._transfers = asyncio.Semaphore(MAX_TRANSFERS)
        self._tasks = Tasks()

    def follow(self, wants: Collection[DownloadTarget]) -> None:
        for want in self._jobs.keys() - set(wants):
            self._jobs.pop(want)[1].cancel()
        for want in wants:
            if want not in self._jobs:
                progress = DownloadState()
                self._jobs[want] = progress, self._tasks.spawn(self._keep_trying(want, progress))

    def progress(self, want: DownloadTarget) -> DownloadState:
        return self._jobs[want][0]

    def retry_now(self, want: DownloadTarget) -> None:
        if want in self._jobs and (progress := self.progress(want)).error:
            progress.error = ""
            progress.retry.set()

    async def close(self) -> None:
        await self._tasks.close()

    async def _keep_trying(self, want: DownloadTarget, progress: DownloadState) -> None:
        """Downloads, and retries after failures. It is cancelled once a scan has found the files whole."""
        for failures in count(1):
            progress.retry.clear()
            asked_wait = 0.0
            try:
                async with self._transfers:
                    if isinstance(want, Reference):
                        self._pins.add(want, await resolve(want, self._config))
                    else:
                        await self._download(want, progress)
                self._on_done()
            except Exception as error:
                is_ours = isinstance(error, RequestError)
                asked_wait = error.retry_after if isinstance(error, OverLimit) else 0
                progress.error = str(error) if is_ours else "it failed; the node's log has the cause"
                log.error("cannot download %s: %s", want.repository, progress.error, exc_info=not is_ours)
                self._on_progress()
            backoff = WASTEFUL_BACKOFF if progress.is_wasteful else RETRY_BACKOFF
            await wait_for_event(progress.retry, asked_wait or backoff.delay(failures))

    async def _download(self, pin: Pin, progress: DownloadState) -> None:
        log.info("downloading %s at %s (%s)", pin.repository, pin.commit[:12], format_size(pin.size))
        transfer = Transfer(self._cache, pin, self._config.limits.hub_timeout)
        outcome = asyncio.wrap_future(start_daemon_thread(partial(transfer.run, self._arriving)))
        fetched = 0
        try:
            while not outcome.done():
                await asyncio.wait([outcome], timeout=REPORT_SECONDS)
                gained, fetched = transfer.fetched_bytes - fetched, transfer.fetched_bytes
                progress.done_bytes = min(transfer.done_bytes, pin.size)
                progress.bytes_per_second += (gained / REPORT_SECONDS - progress.bytes_per_second) / 4
                if gained:
                    progress.error = ""
                self._on_progress()
            outcome.result()
        finally:
            progress.bytes_per_second = 0
            progress.is_wasteful = transfer.fetched_bytes > transfer.done_bytes
            transfer.stop.set()  # its thread ends at its next chunk, and keeps the file's lock until then
            outcome.cancel()
        log.info("downloaded %s", pin.repository)
