"""Shows a backend only its own GPUs, and renumbers its settings to match. No I/O."""

import re
from collections.abc import Sequence
from typing import Any

from hostler_node.models.kcpps import EngineSettings


def device_environment(devices: Sequence[int]) -> dict[str, str]:
    # ROCR_VISIBLE_DEVICES stays as it is: HIP would apply both filters, one after the other.
    listed = ",".join(map(str, devices))
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order of nvidia-smi
        "CUDA_VISIBLE_DEVICES": listed,
        "HIP_VISIBLE_DEVICES": listed,
        "GGML_VK_VISIBLE_DEVICES": listed,
    }


def renumbered(settings: EngineSettings, count: int) -> dict[str, Any]:
    """The settings to change for a backend that sees `count` devices, numbered from 0."""
    if count == 0:
        return {"usecpu": True, "gpulayers": 0, "usecuda": None, "usevulkan": None, "device": ""}
    changes: dict[str, Any] = {}
    if settings.usecuda is not None:
        words = [word for word in settings.usecuda if not str(word).isdecimal() and word != "all"]
        changes["usecuda"] = [*words[:1], "0", *words[1:]] if count == 1 else words
    if settings.usevulkan is not None:
        changes["usevulkan"] = list(range(count))
    if settings.maingpu >= count:
        changes["maingpu"] = 0
    if settings.tensor_split and len(settings.tensor_split) != count:
        used = [part for part in settings.tensor_split if part]
        changes["tensor_split"] = used if len(used) == count > 1 else None
    if family := re.match(r"([A-Za-z]+)\d", settings.device):
        changes["device"] = ",".join(f"{family[1]}{index}" for index in range(count))
    return changes
