"""Reads the node's devices again and again, and works out who uses what."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from hostler_common.rpc import route_pb2
from hostler_common.sizes import MB
from hostler_common.tasks import in_daemon_thread
from hostler_node.devices.attribution import Attribution, DeviceUser
from hostler_node.devices.reading import Reading
from hostler_node.devices.survey import Devices
from hostler_node.engines.base import Backend
from hostler_node.engines.launch import Allocation
from hostler_node.models.model import BackendSpec
from hostler_node.scheduling.residents import Resident, State
from hostler_node.scheduling.room import Capacity, beside_sleepers, free_bytes, reserved_on

log = logging.getLogger("hostler.node")

READ_SECONDS = 3  # that anyone waits for a reading; the last one then stands
RELEASE_SECONDS = 10
RELEASE_POLL_SECONDS = 0.1
NOISE_BYTES = 64 * MB  # a desktop's use of a GPU wanders by this much

Run = Resident[BackendSpec]


class DeviceMonitor:
    """Owns the readings, of which one runs at a time. It writes each resident's `measured` and `peak`."""

    def __init__(
        self, devices: Devices, backends: Callable[[], Mapping[Run, Backend]], on_reading: Callable[[], None]
    ) -> None:
        self._devices = devices
        self._backends = backends
        self._on_reading = on_reading
        self._readings = {index: Reading() for index in devices.indexes}
        self._attributions: dict[int, Attribution[Run]] = {index: Attribution() for index in devices.indexes}
        self._turn = asyncio.Lock()
        self._call: asyncio.Future[None] | None = None

    @property
    def capacity(self) -> Capacity:
        others = {index: attribution.others for index, attribution in self._attributions.items()}
        return self._devices.capacity(self._readings, others)

    async def keep_reading(self) -> None:
        while self._devices.sensor is not None:
            await asyncio.sleep(self._devices.sensor.seconds)
            await self.read()

    async def read(self) -> None:
        """Returns after a reading that began no earlier than this call, unless the driver is stuck."""
        with suppress(TimeoutError):
            async with asyncio.timeout(READ_SECONDS), self._turn:
                if self._call is not None:
                    await asyncio.wait([self._call])
                self._call = asyncio.ensure_future(self._read())
                await asyncio.shield(self._call)

    async def await_release(self, run: Run) -> None:
        """Waits for the driver to free a stopped backend's memory, which takes some time after its exit."""
        deadline = time.monotonic() + RELEASE_SECONDS
        settled = max(NOISE_BYTES, sum(run.measured.values()) // 20)
        while self._devices.are_gpus and run.devices:
            await self.read()
            if sum(run.measured.values()) <= settled:
                return
            if time.monotonic() > deadline:
                log.warning("%s's GPU memory has not come back after %d s", run.needs.name, RELEASE_SECONDS)
                return
            await asyncio.sleep(RELEASE_POLL_SECONDS)

    async def held_asleep(self, run: Run) -> dict[int, int]:
        """Measures a backend that has just gone to sleep. Where there is no GPU, a share stands for none."""
        await self.read()
        return dict(run.measured) if self._devices.are_gpus or run.is_reserved_in_bytes else {}

    def reason_not_to_sleep(self, run: Run) -> str:
        readings = [self._readings[index] for index in run.devices] if self._devices.are_gpus else []
        if any(reading.is_unified for reading in readings):
            return "its GPU's memory is the host's RAM"  # A wake there has been seen to hang the host.
        return "its GPU's memory cannot be measured" if any(each.used is None for each in readings) else ""

    def allocations(self, run: Run, residents: list[Run]) -> list[Allocation]:
        capacity, found = self.capacity, []
        unused = free_bytes(capacity, [other for other in residents if other is not run], as_measured=True)
        for index in run.devices:
            reading = self._readings[index]
            if not (total := reading.total or self._devices.stated_total(index)):
                return []
            free = unused[index] if reading.used is None else total - reading.used
            reserved, cards = (
                reserved_on(run, index, beside_sleepers(capacity, residents)[index]),
                reading.cards,
            )
            found += [Allocation(reserved // cards, free // cards, total // cards)] * cards
        return found

    def describe(self, residents: list[Run]) -> list[route_pb2.Device]:
        capacity, described = beside_sleepers(self.capacity, residents), []
        for index, reading in self._readings.items():
            size = capacity.get(index)
            occupants = [
                route_pb2.Occupant(
                    local_id=run.model.name,
                    reserved=reserved_on(run, index, size),
                    used=run.measured.get(index, 0),
                )
                for run in residents
                if index in run.devices and size is not None
            ]
            described.append(
                route_pb2.Device(
                    index=index if self._devices.config.backend.gpus else None,
                    name=reading.name,
                    total=self._devices.stated_total(index) or reading.total,
                    used_by_others=None if reading.used is None else self._attributions[index].others,
                    reserved=sum(occupant.reserved for occupant in occupants),
                    occupants=occupants,
                    utilization=reading.utilization,
                    error=reading.error,
                )
            )
        return described

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()

    async def _read(self) -> None:
        backends = {run: backend for run, backend in self._backends().items() if run.devices}
        # As they were when the reading began: one that became ready meanwhile may still have grown.
        states = {run: run.state for run in backends}

        def look() -> tuple[dict[Run, list[int]], dict[int, Reading]]:
            pids = {run: backend.pids() for run, backend in backends.items()}
            return pids, self._devices.read([pid for family in pids.values() for pid in family])

        try:
            pids, readings = (
                await in_daemon_thread(look) if self._devices.sensor else ({}, self._devices.read())
            )
        except (OSError, RuntimeError) as error:  # The node is short of descriptors, or of threads.
            log.warning("the devices cannot be read, so their last reading stands: %s", error)
            return
        for index, reading in readings.items():
            if reading.error != self._readings[index].error:
                log.warning("GPU %d: %s", index, reading.error or "it can be used again")
            users = {
                run: DeviceUser(
                    pids.get(run, ()),
                    run.reserved[index],
                    is_loading=states.get(run, State.LOADING) is State.LOADING and not run.has_ended,
                    is_stopping=run.has_ended or run.state is State.STOPPING,
                )
                for run in self._backends()
                if index in run.devices
            }
            # RAM is always told by process, so there is nothing to infer.
            self._attributions[index].update(reading, users, infers=self._devices.are_gpus)
        self._readings = readings
        for run in backends:
            attributions = [self._attributions[index] for index in run.devices]
            run.measured = {index: self._attributions[index].held.get(run, 0) for index in run.devices}
            is_sure = not any(run in attribution.guessed for attribution in attributions)
            if is_sure and (size := sum(run.measured.values())) > NOISE_BYTES:
                run.peak = max(run.peak, size)
        self._on_reading()
