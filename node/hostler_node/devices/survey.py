"""Finds out, once, what kind of devices this node has, and then reads them. It blocks."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from hostler_common.config.settings import Config
from hostler_node.devices.amd import Amd
from hostler_node.devices.host_memory import HostMemory
from hostler_node.devices.listed import DeviceLister, Listed
from hostler_node.devices.nvidia import Nvidia
from hostler_node.devices.reading import Reading, Sensor, pooled
from hostler_node.devices.visibility import Visibility
from hostler_node.system.processes import output_of


@dataclass
class Devices:
    """The node's devices, by index in `backend.gpus`. Without that list, all count as the device 0."""

    config: Config
    visibility: Visibility
    sensor: Sensor | None = None  # None where nothing can be measured

    @property
    def indexes(self) -> list[int]:
        return self.config.backend.gpus or [0]

    @property
    def are_gpus(self) -> bool:
        """Whether they are known to be."""
        return self.sensor is not None and not self.is_ram

    @property
    def is_ram(self) -> bool:
        return isinstance(self.sensor, HostMemory)

    @property
    def visible_cards(self) -> list[str]:
        if self.sensor is None:
            return []
        inherited = None if isinstance(self.sensor, Listed) else self.visibility.inherited_cards()
        cards = self.sensor.cards()
        return cards if inherited is None or not cards else inherited

    def stated_total(self, index: int) -> int | None:
        sizes = self.config.backend.gpu_memory
        return sizes[self.indexes.index(index) if len(sizes) > 1 else 0] if sizes else None

    def capacity(self, readings: Mapping[int, Reading], others: Mapping[int, int]) -> dict[int, int | None]:
        """Returns the bytes that others have left of each working device, or None where that is unknown."""
        totals = {
            index: self.stated_total(index) or each.total
            for index, each in readings.items()
            if not each.error
        }
        return {index: max(total - others[index], 0) if total else None for index, total in totals.items()}

    def read(self, pids: Collection[int] = ()) -> dict[int, Reading]:
        sensor, visibility = self.sensor, self.visibility
        if not self.config.backend.gpus:
            return {0: pooled(sensor.read(self.visible_cards, pids)) if sensor else Reading()}
        inside = [gpu for gpu in self.indexes if visibility.position(gpu) is not None]
        # An empty set may only be meant to hide one vendor's cards, beside others that we cannot measure.
        is_void = sensor is None and visibility.inherited_cards() == []
        outside = Reading(error=f"it is outside the node's {visibility.limited_by}; correct backend.gpus")
        readings = {gpu: Reading() if is_void or gpu in inside else outside for gpu in self.indexes}
        if sensor is not None:
            name_of = visibility.position if isinstance(sensor, Listed) else visibility.card
            readings |= zip(inside, sensor.read([str(name_of(gpu)) for gpu in inside], pids), strict=True)
        return readings


def unmeasured(config: Config) -> Devices:
    return Devices(config, Visibility(config.backend.gpus, os.environ))


def survey(config: Config, lister: DeviceLister | None) -> Devices:
    gpus, nvidia = config.backend.gpus, Nvidia()

    def list_devices(changes: Mapping[str, str]) -> str:
        order = {} if "CUDA_DEVICE_ORDER" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return output_of(lister.command, config, order | dict(changes)) if lister else ""

    listed = Listed(list_devices, lister.program if lister else "")
    # An integrated Radeon beside another vendor's cards must not be taken for them.
    may_be_amd = not listed.readings or any(map(_is_amd, listed.readings))
    sensors: list[Sensor] = [nvidia, *([Amd()] if may_be_amd else []), listed]
    found = [
        Devices(config, Visibility(gpus, os.environ, each.variables, nvidia.uuids), each) for each in sensors
    ]
    if found := [devices for devices in found if devices.visible_cards]:
        # On a host with two vendors' cards, only the listing has them all.
        devices = next((each for each in found if len(each.visible_cards) >= len(gpus)), found[0])
        if listed.family == "Vulkan" and gpus:
            devices.visibility.vulkan_indexes = _vulkan_indexes(devices, listed)
        return devices
    # RAM says nothing of GPUs that the config lists or sizes, and that we cannot see.
    is_cpu_only = not gpus and not config.backend.gpu_memory
    return replace(unmeasured(config), sensor=HostMemory() if is_cpu_only else None)


def _is_amd(reading: Reading) -> bool:
    return re.search(r"AMD|Radeon|Instinct", reading.name) is not None


def _vulkan_indexes(devices: Devices, listed: Listed) -> dict[int, int]:
    """Maps GPUs to Vulkan's indexes. Vulkan tells only names, so cards of one name are matched in order."""
    sensor = devices.sensor or listed
    if isinstance(sensor, Amd):  # whose files seldom have a name
        order = sensor.in_pci_order()
        names = [reading.name for reading in listed.readings if _is_amd(reading)]
    else:
        order = sensor.cards()
        readings = listed.readings if sensor is listed else sensor.read(order, ())
        names = [reading.name for reading in readings]
    raw = {key: index for index, key in enumerate(_numbered(listed.raw_vulkan_names()))}
    by_card = {card: raw[key] for card, key in zip(order, _numbered(names), strict=False) if key in raw}
    cards = {gpu: devices.visibility.card(gpu) for gpu in devices.indexes}
    return {gpu: by_card[card] for gpu, card in cards.items() if card in by_card}


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append((name, seen[name]))
        seen[name] += 1
    return numbered
