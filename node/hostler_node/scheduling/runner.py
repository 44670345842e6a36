"""Carries out the scheduler's decisions: owns each backend from launch until its processes are gone."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from hostler_common.config import Config
from hostler_common.errors import BackendFailed, BackendUnreachable, ConfigError, DeadlineExceeded, Refusal
from hostler_common.tasks import Tasks, Wakeup, race, wait_for_event
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.base import Backend, Launch
from hostler_node.engines.kobold import KoboldCpp
from hostler_node.engines.llama import LlamaServer
from hostler_node.models.model import KOBOLD, LLAMA, Model
from hostler_node.scheduling.residents import Needs, Resident, State
from hostler_node.scheduling.scheduler import Scheduler, Ticket
from hostler_node.system.processes import Launcher

log = logging.getLogger("hostler.node")

BACKENDS: dict[str, type[Backend]] = {KOBOLD: KoboldCpp, LLAMA: LlamaServer}


def needs_of(model: Model) -> Needs:
    settings = model.settings
    return Needs(model.name, settings.router_gpus, settings.router_ttl, settings.router_pinned)


@dataclass
class _Run:
    backend: Backend
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Hold:
    """Entering waits until the model is loaded, and pins it there until the block ends."""

    def __init__(self, runner: "Runner", ticket: Ticket[Model]) -> None:
        self._runner = runner
        self._ticket = ticket

    async def __aenter__(self) -> Backend:
        ticket, answered = self._ticket, Wakeup()
        ticket.on_answer = answered.fire
        self._runner.scheduler.request(ticket)
        try:
            if ticket.resident is None and ticket.error is None:
                await answered.wait()
            if ticket.error is not None:
                raise ticket.error
            run = self._runner.runs.get(ticket.model)
            if run is None:
                raise BackendUnreachable(f"{ticket.model.name}'s backend stopped as soon as it was ready")
        except BaseException:
            self.release()
            raise
        return run.backend

    async def __aexit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._runner.scheduler.finish(self._ticket)

    def share(self) -> "Hold":
        return Hold(self._runner, self._runner.scheduler.share_hold(self._ticket))


class Runner:
    def __init__(
        self, config: Config, launcher: Launcher, artifacts: Artifacts, on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._artifacts = artifacts
        self._on_change = on_change
        self._tasks = Tasks()
        self.on_loaded: Callable[[Model, Backend], None] = lambda model, backend: None
        self.scheduler: Scheduler[Model] = Scheduler(
            config.backend.gpus or [0], config.limits, self, time.monotonic
        )
        self.runs: dict[Model, _Run] = {}
        # By model name, so that they outlast both a run and an edit.
        self.last_backend: dict[str, Backend] = {}
        self.last_error: dict[str, str] = {}
        self.loads: Counter[str] = Counter()
        self.evictions: Counter[str] = Counter()

    def hold(self, model: Model, size: int = 0) -> Hold:
        return Hold(self, Ticket(model, needs_of(model), size))

    def ready_backend(self, model: Model) -> Backend | None:
        resident = self.scheduler.residents.get(model)
        return self.runs[model].backend if resident and resident.state is State.READY else None

    async def unload(self, model: Model) -> None:
        if run := self.runs.get(model):
            self.scheduler.unload(model)
            if not await wait_for_event(run.gone, self._config.limits.queue_timeout):
                raise DeadlineExceeded(f"{model.name} is still serving; it will unload when its requests end")

    def report_dead(self, model: Model, backend: Backend) -> None:
        """For a backend that refuses connections, whether or not its exit has been seen yet."""
        if self.ready_backend(model) is backend:
            self.scheduler.died(self.scheduler.residents[model])

    async def close(self) -> None:
        for model in list(self.scheduler.waiting):
            self.scheduler.retire(model)
        for run in self.runs.values():
            run.stop.set()
        await self._tasks.join()

    def start(self, resident: Resident[Model]) -> None:
        model = resident.model
        is_placed = bool(self._config.backend.gpus) or not resident.devices
        servers_file = self._artifacts.servers_file(model.name)
        launch = Launch(
            model, self._config, self._launcher, servers_file, resident.devices if is_placed else None
        )
        run = self.runs[model] = _Run(BACKENDS[model.backend](launch))
        self.last_backend[model.name] = run.backend
        self.loads[model.name] += 1
        self._tasks.spawn(self._supervise(resident, run))
        self._on_change()

    def stop(self, resident: Resident[Model], *, evicted: bool) -> None:
        self.evictions[resident.model.name] += evicted
        self.runs[resident.model].stop.set()
        self._on_change()

    async def _supervise(self, resident: Resident[Model], run: _Run) -> None:
        model = resident.model
        load_error = None
        try:
            await race(self._serve(resident, run.backend), run.stop.wait())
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
                del self.runs[model]
                self.scheduler.stopped(resident, load_error)
                run.gone.set()
                self._on_change()
                log.info("%s is unloaded", model.name)

    async def _serve(self, resident: Resident[Model], backend: Backend) -> None:
        model, seconds = resident.model, self._config.limits.load_timeout
        log.info("loading %s", model.name)
        try:
            async with asyncio.timeout(seconds):
                if model.mcp:
                    await asyncio.to_thread(self._artifacts.write, model)
                await backend.start()
        except TimeoutError:
            raise DeadlineExceeded(f"not ready within limits.load_timeout ({seconds:g} s)") from None
        except (ConfigError, OSError) as error:
            raise BackendFailed(f"could not start: {error}") from error
        log.info("%s is ready after %.1f s", model.name, time.monotonic() - resident.since)
        self.last_error.pop(model.name, None)
        self.scheduler.loaded(resident)
        self.on_loaded(model, backend)
        self._on_change()
        self.last_error[model.name] = await backend.wait()
        log.error("%s: %s", model.name, self.last_error[model.name])
        self.scheduler.died(resident)
