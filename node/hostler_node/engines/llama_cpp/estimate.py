"""Estimates the memory of a model that runs on llama.cpp, from its files and its flags. It blocks."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hostler_common.sizes import MB
from hostler_common.spec.flags import Flag, Flags
from hostler_common.spec.gguf import header_of
from hostler_common.spec.shards import shards
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.llama_cpp.memory import buffers

GPU_RUNTIME_BYTES = 300 * MB  # a process's context on one GPU, which no engine logs

# A draft model shares the context and the batch, and has these of its own.
_DRAFTS_OWN = {
    "--n-gpu-layers": "--n-gpu-layers-draft",
    "--cache-type-k": "--cache-type-k-draft",
    "--cache-type-v": "--cache-type-v-draft",
    "--override-tensor": "--override-tensor-draft",
    "--n-cpu-moe": "--n-cpu-moe-draft",
    "--cpu-moe": "--cpu-moe-draft",
}


def estimate_ggufs(
    commands: Sequence[Flags], folder: Path, *, on_gpu: bool, has_all_logits: bool
) -> Estimate:
    """`commands` has llama-server's flags for each of a model's processes, which start in `folder`."""
    size = per_device = 0
    for flags in commands:
        if on_gpu and flags.value("--device") == "none":
            continue
        if not (weights := flags.value("--model")):
            return Estimate()  # it has yet to be downloaded
        draft = "" if on_gpu and flags.value("--device-draft") == "none" else flags.value("--model-draft")
        for location, its_flags in ((weights, flags), (draft, _draft_flags(flags))):
            if location and (header := header_of(str(folder / location))):
                found = buffers(header, its_flags, on_gpu=on_gpu, has_all_logits=has_all_logits)
                size, per_device = size + found.total, per_device + found.compute
            else:
                size += int(_file_size(folder, location) * UNREAD_WEIGHTS_FACTOR)
        if not (on_gpu and flags.has("--no-mmproj-offload")):
            size += int(_file_size(folder, flags.value("--mmproj")) * UNREAD_WEIGHTS_FACTOR)
        adapters = ",".join([*flags.values("--lora"), *flags.values("--lora-scaled")]).split(",")
        size += sum(
            _file_size(folder, each) or _file_size(folder, each.rpartition(":")[0]) for each in adapters
        )
        runtime = GPU_RUNTIME_BYTES if on_gpu else 0
        size, per_device = size + runtime, per_device + runtime
    return Estimate(max(size, MB), per_device)


def _draft_flags(flags: Flags) -> Flags:
    own = (
        Flag(name, flag.values)
        for name, of_draft in _DRAFTS_OWN.items()
        for flag in flags
        if flag.name == of_draft
    )
    return Flags([*(flag for flag in flags if flag.name not in _DRAFTS_OWN), *own])


def _file_size(folder: Path, location: str) -> int:
    with suppress(OSError):
        return sum(shard.stat().st_size for shard in shards(folder / location)) if location else 0
    return 0
