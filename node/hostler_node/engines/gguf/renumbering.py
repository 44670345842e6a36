"""Rewrites a model's device numbers for a backend that sees only its own GPUs, from 0. No I/O."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hostler_common.spec.model_spec import EngineSpec
from hostler_node.engines.gguf.options import GgufOptions

_DEVICE = re.compile(r"\b(CUDA|ROCm|Vulkan|SYCL|MUSA|CANN)(\d{1,4})\b")
_TAKES_DEVICES = re.compile(r"-(ot|otd|dev|devd)|--(override-?tensors?|device)(-draft)?")
_CUDA_FLAGS = ("--usecuda", "--usecublas", "--usehipblas")


def renumbered(spec: EngineSpec, devices: Sequence[int]) -> dict[str, Any]:
    """Returns the options to change, and perhaps `args`."""
    options: GgufOptions = spec.options
    count = len(devices)
    if count == 0:
        return {"usecpu": True, "gpulayers": 0, "usecuda": None, "usevulkan": None, "device": ""}
    changes = without_cuda_digit(spec)
    if options.usevulkan is not None:
        changes["usevulkan"] = list(range(count))
    if options.maingpu >= count:
        changes["maingpu"] = 0
    if options.tensor_split and len(options.tensor_split) != count:
        used = [part for part in options.tensor_split if part]
        changes["tensor_split"] = used if len(used) == count > 1 else None
    if family := re.match(r"([A-Za-z]+)\d", options.device):
        changes["device"] = ",".join(f"{family[1]}{index}" for index in range(count))
    arguments = changes.get("args", spec.args)
    places = [place for place in range(len(arguments)) if _holds_devices(arguments, place)]
    named = [options.device, options.overridetensors, *(arguments[place] for place in places)]
    rename = _renamer({int(number) for _, number in _DEVICE.findall(" ".join(named))}, devices)
    if options.overridetensors:
        changes["overridetensors"] = rename(options.overridetensors)
    if places:
        renamed = [rename(word) if place in places else word for place, word in enumerate(arguments)]
        changes["args"] = renamed
    return changes


def cuda_digit(spec: EngineSpec) -> int | None:
    """Returns the GPU that `usecuda` names, in the file or among the arguments."""
    arguments = spec.args
    words = [
        *(arguments[place] for place in _cuda_digit_places(arguments)),
        *map(str, spec.options.usecuda or ()),
    ]
    return next((int(word) for word in words if word.isdecimal()), None)


def without_cuda_digit(spec: EngineSpec) -> dict[str, Any]:
    """Returns changes that drop the GPU from `usecuda`, as KoboldCpp would put it in CUDA_VISIBLE_DEVICES."""
    changes: dict[str, Any] = {}
    if spec.options.usecuda is not None:
        changes["usecuda"] = [
            word for word in spec.options.usecuda if not str(word).isdecimal() and word != "all"
        ]
    if places := _cuda_digit_places(arguments := spec.args):
        changes["args"] = [word for place, word in enumerate(arguments) if place not in places]
    return changes


def _cuda_digit_places(arguments: Sequence[str]) -> list[int]:
    flag, places = "", []
    for place, word in enumerate(arguments):
        flag = word if word.startswith("-") else flag
        if flag in _CUDA_FLAGS and word.isdecimal():
            places.append(place)
    return places


def _holds_devices(arguments: Sequence[str], place: int) -> bool:
    flags = (arguments[place].partition("=")[0], *arguments[max(place - 1, 0) : place])
    return any(map(_TAKES_DEVICES.fullmatch, flags))


def _renamer(named: set[int], devices: Sequence[int]) -> Callable[[str], str]:
    """Returns a function that renumbers devices in a text, in order, unless all of them exist."""
    if all(number < len(devices) for number in named):
        return lambda text: text
    order = list(devices) if named <= set(devices) else sorted(named)
    return lambda text: _DEVICE.sub(
        lambda name: f"{name[1]}{min(order.index(int(name[2])), len(devices) - 1)}", text
    )
