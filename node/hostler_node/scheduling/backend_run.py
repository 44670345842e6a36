"""One backend's course, from its start through any sleeps, until it is to stop."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, ConfigError, DeadlineExceeded
from hostler_common.tasks import race
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.base import Backend
from hostler_node.models.model import BackendSpec, EngineModel
from hostler_node.scheduling.lease import BackendLease
from hostler_node.scheduling.memory import MemoryTracker
from hostler_node.scheduling.residents import Resident
from hostler_node.scheduling.scheduler import Scheduler
from hostler_node.scheduling.sleep import Sleep
from hostler_node.scheduling.watchdog import watch

log = logging.getLogger("hostler.node")


@dataclass(frozen=True)
class RunContext:
    """The parts of the runner that all its runs use."""

    limits: Limits
    scheduler: Scheduler[BackendSpec]
    memory: MemoryTracker
    sleep: Sleep
    artifacts: Artifacts
    closing: asyncio.Event
    last_error: dict[str, str]
    on_started: Callable[["BackendRun"], None]
    on_change: Callable[[], None]


class BackendRun:
    """Tells the scheduler what becomes of a backend. The runner sets its events, and stops the backend."""

    def __init__(
        self, context: RunContext, model: EngineModel, resident: Resident[BackendSpec], backend: Backend
    ) -> None:
        self.model = model
        self.resident = resident
        self.backend = backend
        self.stop = asyncio.Event()
        self.wake = asyncio.Event()
        self.gone = asyncio.Event()
        self.movable: set[BackendLease] = set()
        self.is_ready = False  # It has loaded or woken, and has not died since.
        self.is_evicted = False
        self.is_hung = False
        self.is_outdated = False  # Its sandbox is, so nothing may keep it loaded.
        self.needs_replacing = False  # It has hung for good, while it was still wanted.
        self._context = context
        self._has_slept = False

    async def serve(self) -> None:
        """Returns once the backend is to stop. Raises RequestError if it cannot start."""
        await race(self._start(), self.stop.wait())
        while await self._sleep_until_wanted():
            await race(self._wake(), self.stop.wait())

    async def save_conversations(self) -> None:
        if self.is_ready and not self.is_hung:
            await race(self._context.closing.wait(), self.backend.prompt_cache.save())

    async def _start(self) -> None:
        seconds = self._context.limits.load_timeout
        log.info("loading %s", self.model.name)
        try:
            async with asyncio.timeout(seconds):
                if self.model.tools.enabled:
                    await asyncio.to_thread(self._context.artifacts.write, self.model)
                await self.backend.start()
        except TimeoutError:
            raise DeadlineExceeded(f"not ready within limits.load_timeout ({seconds:g} s)") from None
        except (ConfigError, OSError) as error:
            raise BackendFailed(f"could not start: {error}") from error
        await self._report_ready()
        self._context.on_started(self)
        await self._watch()

    async def _wake(self) -> None:
        if await self._context.sleep.end(self.backend):
            await self._report_ready()
            await self._watch()

    async def _report_ready(self) -> None:
        context, resident, layout = self._context, self.resident, self.backend.slot_layout
        if resident.devices:
            await context.memory.monitor.read()  # All that has grown is still known to be this load's.
        log.info("%s is ready after %.1f s", self.model.name, time.monotonic() - resident.since)
        context.last_error.pop(self.model.name, None)
        self.is_ready = True
        context.scheduler.loaded(
            resident, self.backend.reported_slots, layout.shared_context if layout else 0
        )
        context.memory.loaded(resident)
        context.on_change()

    async def _watch(self) -> None:
        """Returns if it dies, or hangs for good."""
        context, name = self._context, self.model.name
        context.last_error[name] = await race(
            self.backend.wait(), watch(self.backend, self.resident, context.limits, self._set_hang)
        )
        log.error("%s: %s", name, context.last_error[name])
        self.is_ready, self.needs_replacing = False, self.is_hung and not self.resident.leaving
        context.scheduler.died(self.resident)

    def _set_hang(self, cause: str) -> None:
        """`cause` is empty once the backend answers again."""
        context, name, self.is_hung = self._context, self.model.name, bool(cause)
        context.last_error[name] = cause
        log.warning("%s: %s", name, cause or f"{self.backend.program} answers again")
        context.scheduler.set_responsive(self.resident, not cause)
        for lease in list(self.movable) if cause else ():
            lease.interrupt(f"{name}: {cause}")
        context.on_change()

    async def _sleep_until_wanted(self) -> bool:
        """Returns True once it is to wake, and False if it is to stop."""
        context, model, resident = self._context, self.model, self.resident
        if not (model.backend.sleeps and self.is_evicted and self.is_ready) or self.is_hung:
            return False
        self.is_ready = False
        # An engine keeps the RAM of its first sleep for the next.
        size = 0 if self._has_slept else model.size or sum(resident.measured.values())
        held = await race(context.closing.wait(), context.sleep.begin(resident, self.backend, size))
        if context.closing.is_set() or held is None:
            return False
        log.info("%s is asleep", model.name)
        self._has_slept = True
        self.stop.clear()
        self.wake.clear()
        context.scheduler.fell_asleep(resident, held)
        context.on_change()
        await race(self.wake.wait(), self.stop.wait(), self._end_in_sleep())
        return not self.stop.is_set()

    async def _end_in_sleep(self) -> None:
        log.error("%s ended in its sleep: %s", self.model.name, await self.backend.wait())
        self._context.scheduler.died(self.resident)
