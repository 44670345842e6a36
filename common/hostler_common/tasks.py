"""Owning and waking asyncio tasks: none is left running, and no failure goes unseen."""

import asyncio
import importlib
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from hostler_common.backoff import Backoff

log = logging.getLogger("hostler")

T = TypeVar("T")

IN_THREAD_BYTES = 512 * 1024
SERVICE_BACKOFF = Backoff(0.1, 5)
SERVICE_STABLE_SECONDS = 60
# Work on a body holds the GIL, so more threads would only multiply the copies that it makes.
_BODY_THREAD = ThreadPoolExecutor(1, thread_name_prefix="bodies")
_imported: set[str] = set()  # `sys.modules` also has a module that another thread is still loading.


async def race(*jobs: Coroutine[Any, Any, Any]) -> Any:
    """Runs jobs until one ends, stops the others, and returns or raises what the first one did."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def start_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Runs a call that may never return, as into a GPU's driver, in a thread that cannot delay the exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


async def in_daemon_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(start_daemon_thread(work))


async def import_in_thread(module: str) -> None:
    """Loads a module that takes long, so that an `import` of it then holds up nothing."""
    if module not in _imported:
        await asyncio.to_thread(importlib.import_module, module)
        _imported.add(module)


class Changes:
    """Lets tasks wait for a condition on some state, whose owner calls `notify` after each change."""

    def __init__(self) -> None:
        self._next_change: asyncio.Event | None = None  # None while nobody waits

    def notify(self) -> None:
        if self._next_change is not None:
            self._next_change.set()
            self._next_change = None

    async def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Returns once `condition` is true or `seconds` have passed, without saying which."""
        if condition():
            return  # most calls end here, and set no timer
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._next_change = self._next_change or asyncio.Event()
                    await self._next_change.wait()


class Wakeup:
    """Lets one task sleep until a callback fires. Cheaper than an asyncio.Event."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._future = asyncio.get_running_loop().create_future()
        return self._future

    def fire(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)


class KeyedSemaphore:
    """A semaphore for each key. Ahead of a shared resource, it keeps one key from filling the whole line."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._in_use: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, key: str) -> asyncio.Semaphore:
        return self._in_use.setdefault(key, asyncio.Semaphore(self._count))


class Tasks:
    """Background tasks that live no longer than their owner, and fail independently."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def keep_running(self, service: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Spawns a service loop, and starts it again whenever it raises."""
        return self.spawn(_restart_on_error(service))

    async def join(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await self.join()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            log.error("a background task failed", exc_info=error)


async def _restart_on_error(service: Callable[[], Coroutine[Any, Any, None]]) -> None:
    failures = 0
    while True:
        began = time.monotonic()
        try:
            return await service()
        except Exception:
            failures = 1 if time.monotonic() - began > SERVICE_STABLE_SECONDS else failures + 1
            log.exception("%s failed, and is started again", getattr(service, "__qualname__", "a service"))
        await asyncio.sleep(SERVICE_BACKOFF.delay(failures))


async def in_thread_if_large(work: Callable[[], T], size: int) -> T:
    """Runs work in a thread if `size` is so large that it would hold up other requests."""
    return work() if size < IN_THREAD_BYTES else await asyncio.wrap_future(_BODY_THREAD.submit(work))
