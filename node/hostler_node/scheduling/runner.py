"""Carries out the scheduler's decisions: owns each backend from launch until its processes are gone."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from hostler_common.errors import (
    BackendFailed,
    Blame,
    DeadlineExceeded,
    Phase,
    RequestError,
    StaleModel,
)
from hostler_common.rpc.route_pb2 import Device, Trailer
from hostler_common.tasks import Tasks, Wakeup, race, wait_for_event
from hostler_node.devices.survey import Devices
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.base import Backend
from hostler_node.engines.launch import Launch
from hostler_node.engines.registry import ENGINES
from hostler_node.models.card import ModelCard
from hostler_node.models.model import BackendSpec, EngineModel
from hostler_node.prompt_cache.files import ConversationFiles
from hostler_node.sandbox.monitor import RESTART_REASON
from hostler_node.scheduling.backend_run import BackendRun, RunContext
from hostler_node.scheduling.lease import BackendLease
from hostler_node.scheduling.memory import MemoryTracker
from hostler_node.scheduling.queues import NOBODY, Sender, Ticket
from hostler_node.scheduling.read_ahead import ReadAhead
from hostler_node.scheduling.residents import Needs, Resident, State
from hostler_node.scheduling.room import is_too_large
from hostler_node.scheduling.scheduler import Scheduler
from hostler_node.scheduling.sizing import Sizing
from hostler_node.scheduling.sleep import Sleep
from hostler_node.system.processes import Launcher

log = logging.getLogger("hostler.node")

TICK_SECONDS = 0.2


class Runner:
    """Owns every backend on the node. The relay and the tool hosts reach one only through a BackendLease.

    Backends are known by their BackendSpec, so one outlives any edit that leaves that the same.
    """

    def __init__(
        self,
        devices: Devices,
        sizing: Sizing,
        launcher: Launcher,
        artifacts: Artifacts,
        conversations: ConversationFiles,
        on_change: Callable[[], None],
    ) -> None:
        self._devices = devices
        self._config = config = devices.config
        self.has_gpu = not devices.is_ram
        self._launcher = launcher
        self._artifacts = artifacts
        self._conversations = conversations
        self._on_change = on_change
        self._closing = asyncio.Event()
        self._tasks = Tasks()
        self._services = Tasks()  # These are cancelled at the close, which waits for the others.
        self.models: dict[str, EngineModel] = {}
        self.load_failed_after_eviction: set[BackendSpec] = set()
        self._runs: dict[BackendSpec, BackendRun] = {}
        self._newly_loaded: asyncio.Queue[Backend] = asyncio.Queue()
        self._scheduler: Scheduler[BackendSpec] = Scheduler(
            devices.indexes, config.limits, self, time.monotonic
        )
        self._memory = MemoryTracker(devices, sizing, self._scheduler, self._backends, on_change)
        self._sizing = sizing
        self._monitor = self._memory.monitor
        self.read_ahead = ReadAhead(lambda: self._backends().values(), on_change)
        # By model name, so that they outlast both a run and an edit.
        self.last_backend: dict[str, Backend] = {}
        self.last_error: dict[str, str] = {}
        self.loads: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()
        self.backlog: Counter[str] = Counter()  # the parts of batches that have yet to join the queue
        self._context = RunContext(
            config.limits,
            self._scheduler,
            self._memory,
            Sleep(self._monitor, self._stop_a_sleeper),
            artifacts,
            self._closing,
            self.last_error,
            self._on_started,
            on_change,
        )

    def follow(self, models: Mapping[str, EngineModel]) -> None:
        """Takes the node's models after a change, and retires the backends that no longer match."""
        # The old revisions stay until the end, as each of these steps may start a backend for one.
        for name, old in self.models.items():
            new = models.get(name)
            if new is None or (new is not old and new.backend != old.backend):
                self._scheduler.retire(old.backend)
                self._sizing.forget_raise(old.backend)
                self.last_error.pop(name, None)
            elif new is not old:
                self._scheduler.restarts.allow_load(new.backend)
                self._scheduler.change_policy(new.backend, self._memory.needs_of(new))
        earlier, self.models = self.models, dict(models)
        self._memory.follow(self.models)
        for spec in list(self._scheduler.residents):
            before, now = earlier.get(spec.name), models.get(spec.name)
            if now is not None and now.backend == spec and (before is None or before.backend != spec):
                self._scheduler.change_policy(spec, self._memory.needs[spec.name])
                if not self._runs[spec].is_outdated:
                    self._scheduler.reinstate(spec)
        self._report_backoffs()

    async def load(self, spec: BackendSpec, trailer: Trailer | None = None) -> None:
        """Waits in its queue as a request would, and then sends nothing."""
        (await self.acquire(spec, trailer or Trailer())).release()

    async def acquire(
        self,
        spec: BackendSpec,
        trailer: Trailer,
        size: int = 0,
        *,
        takes_slot: bool = False,
        sender: Sender = NOBODY,
        while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> BackendLease:
        """Waits until the backend is loaded and has room. The wait goes in `trailer`, however it ends."""
        model = self.models.get(spec.name)
        if model is None or (model.backend is not spec and model.backend != spec):
            raise StaleModel(f"{spec.name} has just changed on its node; send the request again")
        answered = Wakeup()
        ticket = Ticket(
            spec, self._memory.needs[spec.name], size, takes_slot, sender, on_answer=answered.fire
        )
        self._scheduler.request(ticket)
        try:
            if ticket.resident is None and ticket.error is None:
                if self._waits_for_room(spec):
                    self._services.spawn(self.read_ahead.read(model, partial(self._waits_for_room, spec)))
                with while_waiting():
                    await answered.wait()
                queued, loading = ticket.waits(time.monotonic())
                trailer.queue_seconds += queued
                trailer.load_seconds += loading
            if ticket.error is not None:
                raise ticket.error.reworded(str(ticket.error))  # a copy, as raising adds a traceback
            if (run := self._runs.get(spec)) is None or run.is_hung:
                raise _just_stopped(spec)
        except BaseException:
            self._scheduler.finish(ticket)
            raise
        return BackendLease(self._scheduler, ticket, run.backend, run.movable)

    def ready_backend(self, spec: BackendSpec) -> Backend | None:
        resident = self._scheduler.residents.get(spec)
        return self._runs[spec].backend if resident and resident.state is State.READY else None

    @property
    def residents(self) -> Mapping[BackendSpec, Resident[BackendSpec]]:
        return self._scheduler.residents

    def is_loaded_or_awaited(self, spec: BackendSpec) -> bool:
        return self.is_loaded(spec) or spec in self._scheduler.waiting

    def is_loaded(self, spec: BackendSpec) -> bool:
        """Returns whether it has a backend, in any state but asleep."""
        return spec in self.residents and self.residents[spec].state is not State.SLEEPING

    def _waits_for_room(self, spec: BackendSpec) -> bool:
        return spec in self._scheduler.waiting and spec not in self.residents

    def is_only_for(self, spec: BackendSpec, key: str) -> bool:
        return self._scheduler.is_only_for(spec, key)

    def needs_of(self, name: str) -> Needs:
        return self._memory.needs[name]

    def fits(self, needs: Needs) -> bool:
        return self._scheduler.fits(needs)

    def is_too_large(self, needs: Needs) -> bool:
        return is_too_large(needs, self._scheduler.capacity)

    def queue_lengths(self) -> dict[str, int]:
        lengths = +self.backlog
        for spec, queue in self._scheduler.waiting.items():
            lengths[spec.name] += len(queue)
        for spec, resident in self._scheduler.residents.items():
            if resident.context is not None and resident.context.waiting:
                lengths[spec.name] += len(resident.context.waiting)
        return lengths

    def describe_devices(self) -> list[Device]:
        return self._monitor.describe(list(self.residents.values()))

    def keep_loaded(self, names: Collection[str]) -> None:
        self._memory.keep(names)

    def unload_when_idle(self, spec: BackendSpec) -> None:
        self._scheduler.unload(spec)

    def allow_load(self, spec: BackendSpec) -> None:
        """Ends the back-off after failed loads, as their cause may have been fixed."""
        self._scheduler.restarts.allow_load(spec)

    def forget_failures(self, spec: BackendSpec) -> None:
        self._scheduler.restarts.forget(spec)

    def card_of(self, model: EngineModel) -> ModelCard:
        if (backend := self._last_backend_of(model)) is None:
            return model.card
        card, context = backend.reported_card or model.card, backend.reported_context
        return card if context in (0, card.context) else replace(card, context=context)

    def slots_of(self, model: EngineModel) -> int | None:
        """Returns how many requests it runs at once, as its engine last said, or else as its settings do."""
        reported = (backend := self._last_backend_of(model)) and backend.reported_slots
        return reported or ENGINES[model.backend.engine].slots(model.backend, self._config)

    def _last_backend_of(self, model: EngineModel) -> Backend | None:
        backend = self.last_backend.get(model.name)
        return backend if backend is not None and backend.launch.spec == model.backend else None

    async def next_loaded(self) -> Backend:
        """Gives each backend once, when it becomes ready."""
        return await self._newly_loaded.get()

    async def unload(self, name: str) -> None:
        """Returns once the model's backends are gone. With no name, every model's."""
        await asyncio.gather(*(self._unload(spec) for spec in self._runs if name in ("", spec.name)))

    def restart_when_idle(self, backend: Backend) -> None:
        if self.ready_backend(backend.launch.spec) is backend:
            self._scheduler.unload(backend.launch.spec)

    def report_dead(self, backend: Backend) -> RequestError:
        """Marks a backend that refuses connections as dead. Returns an error that lets the request retry."""
        spec = backend.launch.spec
        if self.ready_backend(spec) is backend:
            self._runs[spec].is_ready = False
            self._scheduler.died(self._scheduler.residents[spec])
        return _just_stopped(spec)

    async def open(self) -> None:
        """Takes a first reading of the devices, and starts the loops that last until `close`."""
        await self._monitor.read()
        self._services.keep_running(self._keep_time)
        self._services.keep_running(self._monitor.keep_reading)

    async def _keep_time(self) -> None:
        """Drives TTLs, back-offs and queue deadlines, as the scheduler has no timers of its own."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._scheduler.tick()
            self._report_backoffs()

    async def close(self) -> None:
        self._closing.set()
        await self._services.close()
        for spec in list(self._scheduler.waiting):
            self._scheduler.retire(spec)
        for run in self._runs.values():
            run.stop.set()
        await self._tasks.join()
        self._monitor.close()
        await asyncio.to_thread(self._sizing.save)

    def new_backend(self, model: EngineModel, resident: Resident[BackendSpec] | None = None) -> Backend:
        """Returns a backend that is not started yet."""
        spec, servers_file = model.backend, self._artifacts.servers_file(model.name)
        last = self._last_backend_of(model)
        launch = Launch(
            spec,
            model.redactor,
            self._config,
            self._launcher,
            servers_file,
            self._devices.visibility,
            self._conversations,
            has_several_owners=last is not None and last.prompt_cache.has_several_owners,
        )
        if resident is not None:
            launch = replace(
                launch,
                devices=resident.devices if self._config.backend.gpus or not resident.devices else None,
                allocations=self._monitor.allocations(resident, list(self._scheduler.residents.values())),
                is_reserved_in_bytes=resident.is_reserved_in_bytes and not resident.spills,
                spills=resident.spills,
                has_gpu=self.has_gpu and bool(resident.devices),
            )
        return ENGINES[spec.engine](launch)

    def show_error(self, model: EngineModel, error: str) -> None:
        if self.models.get(model.name) is model and self.last_error.get(model.name) != error:
            self.last_error[model.name] = error
            log.error("%s", error)
            self._on_change()

    def start(self, resident: Resident[BackendSpec]) -> None:
        spec = resident.model
        model = self.models[spec.name]
        run = self._runs[spec] = BackendRun(self._context, model, resident, self.new_backend(model, resident))
        self.last_backend[spec.name] = run.backend
        self.loads[spec.name] += 1
        self._tasks.spawn(self._supervise(run))
        self._on_change()

    def stop(self, resident: Resident[BackendSpec], *, evicted: bool) -> None:
        if evicted:
            self.evictions[resident.model.name] += 1
        run = self._runs[resident.model]
        run.is_evicted = evicted
        run.stop.set()
        self._on_change()

    def wake(self, resident: Resident[BackendSpec]) -> None:
        self._runs[resident.model].wake.set()
        self._on_change()

    def _backends(self) -> dict[Resident[BackendSpec], Backend]:
        return {self._scheduler.residents[spec]: run.backend for spec, run in self._runs.items()}

    def _report_backoffs(self) -> None:
        specs = self._scheduler.restarts.load_failed_after_eviction(time.monotonic())
        if specs != self.load_failed_after_eviction:
            self.load_failed_after_eviction = specs
            self._on_change()

    def _on_started(self, run: BackendRun) -> None:
        self._newly_loaded.put_nowait(run.backend)
        self._services.spawn(self._restart_if_outdated(run))
        self._services.spawn(self.read_ahead.note_loaded(run.model))

    async def _reload(self, spec: BackendSpec, run: BackendRun) -> None:
        """Replaces a backend that has to end, unless another model has claimed its room by then."""
        await run.gone.wait()
        if spec.name in self._memory.needs and self._scheduler.fits(self._memory.needs[spec.name]):
            with suppress(RequestError):  # a failed load is logged
                await self.load(spec)

    async def _restart_if_outdated(self, run: BackendRun) -> None:
        resident = run.resident
        confinements = [process.confinement for process in run.backend.processes]
        await race(self._launcher.monitor.until_outdated(confinements), run.gone.wait())
        run.is_outdated = True
        if not (run.gone.is_set() or resident.is_departing):
            log.info("%s %s", resident.model.name, RESTART_REASON)
            was_loaded = self.is_loaded(resident.model)
            self._scheduler.unload(resident.model)
            if was_loaded:
                await self._reload(resident.model, run)

    async def _unload(self, spec: BackendSpec) -> None:
        if run := self._runs.get(spec):
            self._scheduler.unload(spec)
            if not await wait_for_event(run.gone, self._config.limits.queue_timeout):
                raise DeadlineExceeded(f"{spec.name} is still serving; it will unload when its requests end")

    async def _supervise(self, run: BackendRun) -> None:
        model, resident, load_error = run.model, run.resident, None
        try:
            await run.serve()
            if run.needs_replacing:
                self._services.spawn(self._reload(model.backend, run))
            if (current := self.models.get(model.name)) and current.backend == model.backend:
                await run.save_conversations()
        except RequestError as error:
            message = model.redactor.text(f"{model.name}: {error}")
            load_error = type(error)(message, phase=Phase.LOADING, blame=Blame.MODEL)
            self.last_error[model.name] = str(load_error)
            log.error("%s", load_error)
        except Exception:
            message = f"{model.name} could not start; the node's log has the cause"
            load_error = BackendFailed(message, phase=Phase.LOADING, blame=Blame.MODEL)
            raise
        finally:
            if run.is_hung and not run.backend.is_external:
                self.last_error[model.name] = f"{run.backend.program} had stopped answering, and was stopped"
            try:
                resident.has_ended = True
                await run.backend.stop()
                await self._monitor.await_release(resident)
            finally:
                if load_error is not None and self._memory.tries_again(resident, run.backend):
                    load_error = None  # so its waiters stay, and cause the next load
                del self._runs[resident.model]
                self._scheduler.stopped(resident, load_error)
                run.gone.set()
                self._report_backoffs()
                self._on_change()
                log.info("%s is unloaded", model.name)

    async def _stop_a_sleeper(self) -> bool:
        sleepers = [each for each in self.residents.values() if each.state is State.SLEEPING]
        if oldest := min(sleepers, key=lambda each: each.last_used, default=None):
            gone = self._runs[oldest.model].gone
            self._scheduler.unload(oldest.model)
            await gone.wait()
        return oldest is not None


def _just_stopped(spec: BackendSpec) -> StaleModel:
    return StaleModel(f"{spec.name}'s backend has just stopped; send the request again")
