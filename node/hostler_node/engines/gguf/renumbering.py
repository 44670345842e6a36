"""Rewrites a model's device numbers for a backend that sees only its own GPUs, from 0. No I/O."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hostler_common.spec.engine_flags import syntax_of
from hostler_common.spec.flags import Flag, Flags, words_of
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.engines.gguf.options import GgufOptions

_DEVICE = re.compile(r"\b(CUDA|ROCm|Vulkan|SYCL|MUSA|CANN)(\d{1,4})\b")
_NAMES_SOME_DEVICES = ("--override-tensor", "--override-tensor-draft", "--device-draft", "--mmproj-device")
_CHOOSES_DEVICES = ("--device", "--main-gpu", "--tensor-split", "--n-gpu-layers", "--usecuda", "--usevulkan")


def renumbered(spec: EngineSpec, devices: Sequence[int], *, keeps_split: bool = True) -> dict[str, Any]:
    """Returns the options to change, and perhaps `args`. Without `keeps_split`, no argument gives a split."""
    options: GgufOptions = spec.options
    count = len(devices)
    if count == 0:
        on_cpu = (
            flag for flag in _arguments(spec) if flag.name not in (*_CHOOSES_DEVICES, *_NAMES_SOME_DEVICES)
        )
        no_gpu = {"usecpu": True, "gpulayers": 0, "usecuda": None, "usevulkan": None, "device": ""}
        return no_gpu | _changed_args(spec, words_of(on_cpu))
    changes = without_cuda_digit(spec)
    if options.usevulkan is not None:
        changes["usevulkan"] = list(range(count))
    if options.maingpu >= count:
        changes["maingpu"] = 0
    if options.tensor_split and len(options.tensor_split) != count:
        changes["tensor_split"] = _split_over(options.tensor_split, count)
    if options.device:
        changes["device"] = _all_devices(options.device, count)
    flags = _without_cuda_digit(_arguments(spec))
    naming = (flag.value for flag in flags if flag.name in ("--device", *_NAMES_SOME_DEVICES))
    named = _DEVICE.findall(" ".join([options.device, options.overridetensors, *naming]))
    rename = _renamer({int(number) for _, number in named}, devices)
    if options.overridetensors:
        changes["overridetensors"] = rename(options.overridetensors)
    kept = (flag for flag in flags if keeps_split or flag.name != "--tensor-split")
    return changes | _changed_args(spec, [word for flag in kept for word in _words_for(flag, count, rename)])


def cuda_digit(spec: EngineSpec) -> int | None:
    """Returns the GPU that `usecuda` names, in the file or among the arguments."""
    given = (value for flag in _arguments(spec) if flag.name == "--usecuda" for value in flag.values)
    return next(
        (int(word) for word in (*given, *map(str, spec.options.usecuda or ())) if word.isdecimal()), None
    )


def without_cuda_digit(spec: EngineSpec) -> dict[str, Any]:
    """Returns changes that drop the GPU from `usecuda`, as KoboldCpp would put it in CUDA_VISIBLE_DEVICES."""
    changes = _changed_args(spec, words_of(_without_cuda_digit(_arguments(spec))))
    if spec.options.usecuda is not None:
        changes["usecuda"] = [
            word for word in spec.options.usecuda if not str(word).isdecimal() and word != "all"
        ]
    return changes


def _arguments(spec: EngineSpec) -> Flags:
    return syntax_of(spec.engine).parse(spec.args)


def _changed_args(spec: EngineSpec, words: Sequence[str]) -> dict[str, Any]:
    return {} if tuple(words) == spec.args else {"args": list(words)}


def _without_cuda_digit(flags: Flags) -> Flags:
    return Flags(
        flag._replace(words=tuple(word for word in flag.words if not word.isdecimal()))
        if flag.name == "--usecuda"
        else flag
        for flag in flags
    )


def _words_for(flag: Flag, count: int, rename: Callable[[str], str]) -> Sequence[str]:
    if flag.name == "--device":
        return flag.with_value(_all_devices(flag.value, count)).words
    if flag.name == "--main-gpu" and flag.value.isdecimal() and int(flag.value) >= count:
        return flag.with_value("0").words
    if flag.name == "--usevulkan":
        return [flag.name, *map(str, range(count))]
    if flag.name == "--tensor-split":
        # llama-server takes one list, and KoboldCpp a word for each device.
        parts = re.findall(r"\d+\.?\d*|\.\d+", " ".join(flag.values))
        if len(parts) != count:
            used = [f"{part:g}" for part in _split_over(list(map(float, parts)), count) or ()]
            return (
                [flag.words[0].partition("=")[0], *(used if flag.values[1:] else [",".join(used)])]
                if used
                else []
            )
    if flag.name.endswith(("-device", "--device-draft")):
        return flag.with_value(",".join(dict.fromkeys(rename(flag.value).split(",")))).words
    return list(map(rename, flag.words)) if flag.name in _NAMES_SOME_DEVICES else flag.words


def _all_devices(named: str, count: int) -> str:
    """Returns a list of all the backend's devices, in place of one such as `CUDA2,CUDA3`."""
    family = re.match(r"([A-Za-z]+)\d", named)
    return ",".join(f"{family[1]}{index}" for index in range(count)) if family else named


def _split_over(parts: Sequence[float], count: int) -> list[float] | None:
    used = [part for part in parts if part]
    return used if len(used) == count > 1 else None


def _renamer(named: set[int], devices: Sequence[int]) -> Callable[[str], str]:
    """Returns a function that renumbers devices in a text, in order, unless all of them exist."""
    if all(number < len(devices) for number in named):
        return lambda text: text
    order = list(devices) if named <= set(devices) else sorted(named)
    return lambda text: _DEVICE.sub(
        lambda name: f"{name[1]}{min(order.index(int(name[2])), len(devices) - 1)}", text
    )
