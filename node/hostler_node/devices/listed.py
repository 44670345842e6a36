"""The GPUs of any vendor, as `llama-server --list-devices` prints them. It blocks."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from hostler_common.sizes import MB
from hostler_node.devices.reading import Reading
from hostler_node.devices.visibility import AMD_VARIABLES, CUDA, ONEAPI, VULKAN

MAX_VULKAN_DEVICES = 32

_LINE = re.compile(r"^\s*([A-Za-z]+?)\d*: (.*) \((\d+) MiB, (\d+) MiB free\)\s*$", re.MULTILINE)
_VARIABLES = {"CUDA": (CUDA,), "ROCm": AMD_VARIABLES, "Vulkan": (VULKAN,), "SYCL": (ONEAPI,)}

Lister = Callable[[Mapping[str, str]], str]  # gives the output, with these variables changed


class DeviceLister(NamedTuple):
    program: str
    command: Sequence[str]


class Listed:
    """A listing has only the devices that the node inherited, so a card here is a position among those."""

    seconds = 60.0  # each reading starts a process, and with it the GPU's driver

    def __init__(self, lister: Lister, program: str) -> None:
        self._program = program
        self._lister = lister
        devices = _parse(lister({}))
        # A build with two backends lists each card twice.
        self.family = devices[0].family if devices else ""
        self.variables: Sequence[str] = _VARIABLES.get(self.family, ())
        self.readings = [device.reading for device in devices if device.family == self.family]

    def cards(self) -> list[str]:
        return [str(index) for index in range(len(self.readings))]

    def read(self, cards: Sequence[str], pids: Collection[int]) -> list[Reading]:
        now = [device.reading for device in _parse(self._lister({})) if device.family == self.family]
        if len(now) == len(self.readings):  # or else the positions would mean other cards
            self.readings = now
        missing = Reading(error=f"{self._program} lists only {len(self.readings)} GPUs; correct backend.gpus")
        return [self.readings[int(card)] if int(card) < len(self.readings) else missing for card in cards]

    def raw_vulkan_names(self) -> list[str]:
        """Lists Vulkan's devices as its variable indexes them, with software devices and duplicates."""
        names: list[str] = []
        while len(names) < MAX_VULKAN_DEVICES:
            found = [
                each for each in _parse(self._lister({VULKAN: str(len(names))})) if each.family == "Vulkan"
            ]
            if not found:
                break
            names.append(found[0].reading.name)
        return names


class _Device(NamedTuple):
    family: str
    reading: Reading


def _parse(output: str) -> list[_Device]:
    return [
        _Device(family, Reading(name, int(total) * MB, max(int(total) - int(free), 0) * MB))
        for family, name, total, free in _LINE.findall(output)
        if int(total) and family not in ("CPU", "BLAS", "RPC")
    ]
