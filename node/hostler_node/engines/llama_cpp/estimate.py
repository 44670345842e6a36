"""Estimates the memory of a model that runs on llama.cpp, from its files and its flags. It blocks."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hostler_common.sizes import MB
from hostler_common.spec.shards import shards
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.llama_cpp.memory import buffers
from hostler_node.models.arguments import flag_value
from hostler_node.models.gguf import header_of

GPU_RUNTIME_BYTES = 300 * MB  # a process's context on one GPU, which no engine logs


def estimate_ggufs(
    commands: Sequence[Sequence[str]], folder: Path, *, on_gpu: bool, has_all_logits: bool
) -> Estimate:
    """`commands` has llama-server's flags for each of a model's processes, which start in `folder`."""
    size = per_device = 0
    for flags in commands:
        if on_gpu and flag_value(flags, "--device", "-dev") == "none":
            continue
        if not (weights := flag_value(flags, "--model", "-m")):
            return Estimate()  # it has yet to be downloaded
        for location in filter(None, (weights, flag_value(flags, "--model-draft", "-md"))):
            if header := header_of(str(folder / location)):
                found = buffers(header, flags, on_gpu=on_gpu, has_all_logits=has_all_logits)
                size, per_device = size + found.total, per_device + found.compute
            else:
                size += int(_file_size(folder, location) * UNREAD_WEIGHTS_FACTOR)
        if not (on_gpu and "--no-mmproj-offload" in flags):
            size += int(_file_size(folder, flag_value(flags, "--mmproj", "-mm")) * UNREAD_WEIGHTS_FACTOR)
        size += sum(_file_size(folder, adapter) for adapter in flag_value(flags, "--lora").split(","))
        runtime = GPU_RUNTIME_BYTES if on_gpu else 0
        size, per_device = size + runtime, per_device + runtime
    return Estimate(max(size, MB), per_device)


def _file_size(folder: Path, location: str) -> int:
    with suppress(OSError):
        return sum(shard.stat().st_size for shard in shards(folder / location)) if location else 0
    return 0
