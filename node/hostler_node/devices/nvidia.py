"""NVIDIA's GPUs, through the driver's management library. It blocks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import pynvml

from hostler_node.devices.host_memory import read_ram
from hostler_node.devices.reading import NOT_FOUND, Reading
from hostler_node.devices.visibility import CUDA

_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


class Nvidia:
    variables: Sequence[str] = (CUDA,)
    seconds = 1.0

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError:  # there is no driver
            count = 0
        self.uuids = [_uuid(index) for index in range(count)]

    def cards(self) -> list[str]:
        return [str(index) for index in range(len(self.uuids))]

    def read(self, cards: Sequence[str], pids: Collection[int]) -> list[Reading]:
        return [self._read(card, pids) for card in cards]

    def _read(self, card: str, pids: Collection[int]) -> Reading:
        try:
            if not card.isdecimal():  # a MIG slice
                return _reading(pynvml.nvmlDeviceGetHandleByUUID(card), pids)
            if int(card) >= len(self.uuids):
                return NOT_FOUND
            return _reading(pynvml.nvmlDeviceGetHandleByIndex(int(card)), pids)
        except pynvml.NVMLError as error:
            return Reading(error=f"the driver cannot reach it ({error})")


def _uuid(index: int) -> str:
    try:
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError:
        return ""


def _reading(handle: Any, pids: Collection[int]) -> Reading:
    failures = {}

    def ask(query: Callable[[Any], Any]) -> Any:
        try:
            return query(handle)
        except pynvml.NVMLError as error:
            if error.value in _GONE:
                raise
            failures[query] = error.value
        except pynvml.NVMLLibraryMismatchError:  # the driver is too old for this query
            failures[query] = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        return None

    rates = ask(pynvml.nvmlDeviceGetUtilizationRates)
    processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or []
    reading = Reading(
        name=ask(pynvml.nvmlDeviceGetName) or "NVIDIA GPU",
        utilization=rates.gpu if rates else None,
        by_process={each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory},
    )
    if memory := ask(pynvml.nvmlDeviceGetMemoryInfo):
        return replace(reading, total=memory.total, used=memory.total - memory.free)
    if failures[pynvml.nvmlDeviceGetMemoryInfo] == pynvml.NVML_ERROR_NOT_SUPPORTED:
        shared = read_ram(pids)  # it has no memory of its own, as in a DGX Spark
        return replace(reading, total=shared.total, used=shared.used, is_unified=True)
    return reading
