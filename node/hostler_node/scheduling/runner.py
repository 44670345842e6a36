"""Carries out the scheduler's decisions: owns each backend from launch until its processes are gone."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hostler_common.config import Config
from hostler_common.errors import (
    BackendFailed,
    BackendUnreachable,
    ConfigError,
    DeadlineExceeded,
    Refusal,
    StaleModel,
)
from hostler_common.route_pb2 import Trailer
from hostler_common.tasks import Tasks, Wakeup, race, wait_for_event
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.base import Backend, Launch
from hostler_node.engines.by_name import ENGINES
from hostler_node.models.model import EngineSpec, Model
from hostler_node.scheduling.residents import Needs, Resident, State
from hostler_node.scheduling.scheduler import Scheduler, Ticket
from hostler_node.system.processes import Launcher

log = logging.getLogger("hostler.node")

TICK_SECONDS = 0.2


def needs_of(model: Model) -> Needs:
    return Needs(model.name, model.engine.settings.router_gpus, model.policy.ttl, model.policy.pinned)


@dataclass
class _Run:
    backend: Backend
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Hold:
    """Keeps one backend loaded until it is released. Use it in a `with` block."""

    def __init__(
        self, scheduler: Scheduler[EngineSpec], ticket: Ticket[EngineSpec], backend: Backend
    ) -> None:
        self._scheduler = scheduler
        self._ticket = ticket
        self.backend = backend

    def __enter__(self) -> Backend:
        return self.backend

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._scheduler.finish(self._ticket)

    def share(self) -> "Hold":
        """A second hold on the same backend, for work that may outlive the request."""
        return Hold(self._scheduler, self._scheduler.share_hold(self._ticket), self.backend)


class Runner:
    """Owns every backend on the node. The relay and the tool hosts reach one only through a Hold.

    Backends are known by their EngineSpec, so one outlives any edit that leaves that the same.
    """

    def __init__(
        self, config: Config, launcher: Launcher, artifacts: Artifacts, on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._artifacts = artifacts
        self._on_change = on_change
        self._tasks = Tasks()
        self._models: dict[str, Model] = {}
        self._runs: dict[EngineSpec, _Run] = {}
        self._newly_loaded: asyncio.Queue[Backend] = asyncio.Queue()
        self.scheduler: Scheduler[EngineSpec] = Scheduler(
            config.backend.gpus or [0], config.limits, self, time.monotonic
        )
        # By model name, so that they outlast both a run and an edit.
        self.last_backend: dict[str, Backend] = {}
        self.last_error: dict[str, str] = {}
        self.loads: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()

    def follow(self, models: Mapping[str, Model]) -> None:
        """Takes the node's models after a change, and retires the backends that no longer match."""
        # The old revisions stay until the end, as each of these steps may start a backend for one.
        for name, old in self._models.items():
            new = models.get(name)
            if new is None or (new is not old and new.engine != old.engine):
                self.scheduler.retire(old.engine)
                self.last_error.pop(name, None)
            elif new.policy != old.policy:
                self.scheduler.change_policy(new.engine, needs_of(new))
        self._models = dict(models)

    async def hold(self, spec: EngineSpec, trailer: Trailer, size: int = 0) -> Hold:
        """Waits until the backend is loaded. The wait goes in `trailer`, however it ends."""
        model = self._models.get(spec.name)
        if model is None or (model.engine is not spec and model.engine != spec):
            raise StaleModel(f"{spec.name} has just changed on its node; send the request again")
        answered = Wakeup()
        ticket = Ticket(spec, needs_of(model), size, on_answer=answered.fire)
        self.scheduler.request(ticket)
        try:
            if ticket.resident is None and ticket.error is None:
                await answered.wait()
                queued, loading = ticket.waits(time.monotonic())
                trailer.queue_seconds += queued
                trailer.load_seconds += loading
            if ticket.error is not None:
                raise ticket.error
            if (run := self._runs.get(spec)) is None:
                raise BackendUnreachable(f"{spec.name}'s backend stopped as soon as it was ready")
        except BaseException:
            self.scheduler.finish(ticket)
            raise
        return Hold(self.scheduler, ticket, run.backend)

    def ready_backend(self, spec: EngineSpec) -> Backend | None:
        resident = self.scheduler.residents.get(spec)
        return self._runs[spec].backend if resident and resident.state is State.READY else None

    async def next_loaded(self) -> Backend:
        """Gives each backend once, when it becomes ready."""
        return await self._newly_loaded.get()

    async def unload(self, name: str) -> None:
        """Returns once the model's backends are gone. With no name, every model's."""
        await asyncio.gather(*(self._unload(spec) for spec in self._runs if name in ("", spec.name)))

    def restart_when_idle(self, backend: Backend) -> None:
        if self.ready_backend(backend.launch.spec) is backend:
            self.scheduler.unload(backend.launch.spec)

    def report_dead(self, backend: Backend) -> None:
        """For a backend that refuses connections, whether or not its exit has been seen yet."""
        if self.ready_backend(backend.launch.spec) is backend:
            self.scheduler.died(self.scheduler.residents[backend.launch.spec])

    async def keep_time(self) -> None:
        """Drives TTLs, back-offs and queue deadlines, as the scheduler has no timers of its own."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.scheduler.tick()

    async def close(self) -> None:
        for spec in list(self.scheduler.waiting):
            self.scheduler.retire(spec)
        for run in self._runs.values():
            run.stop.set()
        await self._tasks.join()

    def start(self, resident: Resident[EngineSpec]) -> None:
        spec = resident.model
        model = self._models[spec.name]
        devices = resident.devices if self._config.backend.gpus or not resident.devices else None
        servers_file = self._artifacts.servers_file(spec.name)
        launch = Launch(spec, model.redactor, self._config, self._launcher, servers_file, devices)
        run = self._runs[spec] = _Run(ENGINES[spec.kind](launch))
        self.last_backend[spec.name] = run.backend
        self.loads[spec.name] += 1
        self._tasks.spawn(self._supervise(model, resident, run))
        self._on_change()

    def stop(self, resident: Resident[EngineSpec], *, evicted: bool) -> None:
        if evicted:
            self.evictions[resident.model.name] += 1
        self._runs[resident.model].stop.set()
        self._on_change()

    async def _unload(self, spec: EngineSpec) -> None:
        if run := self._runs.get(spec):
            self.scheduler.unload(spec)
            if not await wait_for_event(run.gone, self._config.limits.queue_timeout):
                raise DeadlineExceeded(f"{spec.name} is still serving; it will unload when its requests end")

    async def _supervise(self, model: Model, resident: Resident[EngineSpec], run: _Run) -> None:
        load_error = None
        try:
            await race(self._serve(model, resident, run.backend), run.stop.wait())
        except Refusal as error:
            load_error = type(error)(model.redactor.text(f"{model.name}: {error}"))
            self.last_error[model.name] = str(load_error)
            log.error("%s", load_error)
        except Exception:
            load_error = BackendFailed(f"{model.name} could not start; the node's log has the cause")
            raise
        finally:
            try:
                await run.backend.stop()
            finally:
                del self._runs[resident.model]
                self.scheduler.stopped(resident, load_error)
                run.gone.set()
                self._on_change()
                log.info("%s is unloaded", model.name)

    async def _serve(self, model: Model, resident: Resident[EngineSpec], backend: Backend) -> None:
        seconds = self._config.limits.load_timeout
        log.info("loading %s", model.name)
        try:
            async with asyncio.timeout(seconds):
                if model.tools.enabled:
                    await asyncio.to_thread(self._artifacts.write, model)
                await backend.start()
        except TimeoutError:
            raise DeadlineExceeded(f"not ready within limits.load_timeout ({seconds:g} s)") from None
        except (ConfigError, OSError) as error:
            raise BackendFailed(f"could not start: {error}") from error
        log.info("%s is ready after %.1f s", model.name, time.monotonic() - resident.since)
        self.last_error.pop(model.name, None)
        self.scheduler.loaded(resident)
        self._newly_loaded.put_nowait(backend)
        self._on_change()
        self.last_error[model.name] = await backend.wait()
        log.error("%s: %s", model.name, self.last_error[model.name])
        self.scheduler.died(resident)
