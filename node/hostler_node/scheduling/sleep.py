"""Puts an evicted backend to sleep if the host has the RAM for its weights, and wakes it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from hostler_common.errors import RequestError
from hostler_common.sizes import format_size
from hostler_node.devices.host_memory import spare_ram
from hostler_node.engines.base import Backend
from hostler_node.models.model import BackendSpec
from hostler_node.scheduling.device_monitor import DeviceMonitor
from hostler_node.scheduling.residents import Resident

log = logging.getLogger("hostler.node")

SLEEP_SECONDS = 120  # A sleep or a wake may take this long.


class Sleep:
    """Backends fall asleep one at a time, so that each sees the RAM that the last has taken."""

    def __init__(self, monitor: DeviceMonitor, stop_a_sleeper: Callable[[], Awaitable[bool]]) -> None:
        """`stop_a_sleeper` returns False if there is none."""
        self._monitor = monitor
        self._stop_a_sleeper = stop_a_sleeper
        self._turn = asyncio.Lock()

    async def begin(
        self, resident: Resident[BackendSpec], backend: Backend, size: int
    ) -> dict[int, int] | None:
        """Returns what it still holds on its devices, or None if it must stop. It takes `size` more RAM."""
        name = resident.model.name
        if reason := self._monitor.reason_not_to_sleep(resident):
            log.warning("%s stops and does not sleep, as %s", name, reason)
            return None
        async with self._turn:
            while size and size > await asyncio.to_thread(spare_ram):
                if not await self._stop_a_sleeper():
                    log.warning(
                        "%s stops, as the host lacks %s of RAM for it to sleep", name, format_size(size)
                    )
                    return None
            resident.measured_awake = dict(resident.measured)
            if not await _succeeds(backend.sleep, f"{name} could not sleep, and stops"):
                return None
        return await self._monitor.held_asleep(resident)

    async def end(self, backend: Backend) -> bool:
        """Returns whether it has woken. One that failed may have leaked memory, and must stop."""
        return await _succeeds(backend.wake, f"{backend.launch.spec.name} could not wake, and starts again")


async def _succeeds(step: Callable[[], Awaitable[None]], failure: str) -> bool:
    try:
        async with asyncio.timeout(SLEEP_SECONDS):
            await step()
    except (RequestError, TimeoutError) as error:
        log.warning("%s: %s", failure, str(error) or f"it took over {SLEEP_SECONDS} s")
        return False
    return True
