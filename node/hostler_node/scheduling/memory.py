"""Keeps the scheduler's picture of memory true: what the devices have, and what each model needs."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from hostler_common.sizes import MB, format_size
from hostler_node.devices.survey import Devices
from hostler_node.engines.base import Backend
from hostler_node.models.model import BackendSpec, EngineModel
from hostler_node.scheduling.device_monitor import DeviceMonitor, Run
from hostler_node.scheduling.residents import Needs, State
from hostler_node.scheduling.room import free_bytes, larger_need, padded_peak
from hostler_node.scheduling.scheduler import Scheduler
from hostler_node.scheduling.sizing import Sizing

log = logging.getLogger("hostler.node")

REPORTED_BYTES = 256 * MB  # a smaller change in free memory is not worth a new snapshot


class MemoryTracker:
    """Owns the device monitor and each model's Needs. The runner tells it how each load went."""

    def __init__(
        self,
        devices: Devices,
        sizing: Sizing,
        scheduler: Scheduler[BackendSpec],
        backends: Callable[[], Mapping[Run, Backend]],
        on_change: Callable[[], None],
    ) -> None:
        self._sizing = sizing
        self.monitor = DeviceMonitor(devices, backends, self._follow_reading)
        self.needs: dict[str, Needs] = {}
        self._scheduler = scheduler
        self._on_change = on_change
        self._models: Mapping[str, EngineModel] = {}
        self._announced: dict[int, int] = {}  # the devices' free memory, roughly
        self._second_tries: set[BackendSpec] = set()
        self._kept: set[str] = set()

    def follow(self, models: Mapping[str, EngineModel]) -> None:
        self._models = models
        self.needs = {name: self.needs_of(model) for name, model in models.items()}

    def keep(self, names: Collection[str]) -> None:
        """Pins these models, whatever their own settings say, and unpins those that were kept before."""
        changed, self._kept = self._kept.symmetric_difference(names), set(names)
        for name in changed & self._models.keys():
            self._resize(self._models[name].backend)

    def needs_of(self, model: EngineModel) -> Needs:
        needs = self._sizing.needs_of(model)
        return replace(needs, pinned=True, ttl=None) if model.name in self._kept else needs

    def loaded(self, run: Run) -> None:
        self._second_tries.discard(run.model)
        self._learn_from(run)

    def tries_again(self, run: Run, backend: Backend) -> bool:
        """Returns whether a failed load is retried.

        One that ran out of memory is tried once more, with more room.
        """
        spec, scheduler = run.model, self._scheduler
        if spec in self._second_tries:
            self._second_tries.remove(spec)
            self._sizing.forget_raise(spec)  # it did not help, and would only evict more
        elif run.is_reserved_in_bytes and not run.spills and backend.ran_out_of_memory():
            # An engine that keeps to its reservation has not tried the rest of what was free.
            others = [] if backend.fills_its_reservation else list(scheduler.residents.values())
            size = larger_need(run, scheduler.capacity, others)
            log.warning("%s ran out of memory, and is tried with %s", spec.name, format_size(size))
            self._second_tries.add(spec)
            self._sizing.raise_need(spec, size)
        self._resize(spec)
        return spec in self._second_tries

    def _follow_reading(self) -> None:
        scheduler = self._scheduler
        scheduler.measured(self.monitor.capacity)
        for run in list(scheduler.residents.values()):
            self._learn_from(run)
        free = free_bytes(scheduler.capacity, scheduler.residents.values(), as_measured=True)
        is_by_memory = any(needs.memory for needs in self.needs.values())
        rough = {device: size // REPORTED_BYTES if is_by_memory else 0 for device, size in free.items()}
        if rough != self._announced:
            self._announced = rough
            self._on_change()

    def _learn_from(self, run: Run) -> None:
        """Remembers a run's peak memory, if it has loaded and did not spill to RAM."""
        if run.peak > run.learned_peak and run.state is State.READY and not run.spills:
            run.learned_peak = run.peak
            self._sizing.remember_peak(run.model, padded_peak(run, self._scheduler.capacity))
            self._resize(run.model)

    def _resize(self, spec: BackendSpec) -> None:
        model = self._models.get(spec.name)
        if model and model.backend == spec and (needs := self.needs_of(model)) != self.needs[spec.name]:
            self.needs[spec.name] = needs
            self._scheduler.change_policy(spec, needs)
            self._on_change()
