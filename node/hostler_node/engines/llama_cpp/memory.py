"""Estimates what llama.cpp allocates for one GGUF, from its header and the server's flags. No I/O."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from hostler_node.models.arguments import flag_number, flag_value, flag_values
from hostler_node.models.gguf import Header

CELL_PADDING = 256
AUTO_SLOTS = 4

_BYTES_PER_VALUE = {
    "f32": 4,
    "f16": 2,
    "bf16": 2,
    "q8_0": 34 / 32,
    "q5_1": 24 / 32,
    "q5_0": 22 / 32,
    "q4_1": 20 / 32,
    "q4_0": 18 / 32,
    "iq4_nl": 18 / 32,
}
# Where the header gives no pattern, one layer in so many sees the whole context. llama.cpp has these in code.
_FULL_ATTENTION_EVERY = {
    "gemma2": 2,
    "gpt-oss": 2,
    "gemma3n": 5,
    "gemma3": 6,
    "plamo3": 8,
    **dict.fromkeys(("cohere2", "olmo2", "exaone4", "exaone-moe", "afmoe", "smallthinker"), 4),
}


@dataclass(frozen=True)
class Buffers:
    """The bytes that llama.cpp allocates for one model."""

    weights: int
    cache: int
    compute: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


def buffers(header: Header, flags: Sequence[str], *, on_gpu: bool, has_all_logits: bool) -> Buffers:
    """Returns what llama.cpp allocates.

    Older builds have `has_all_logits`: they make room for the logits of every token in a batch.
    """
    context = flag_number(flags, "--ctx-size", "-c") or header.number("context_length")
    batch = flag_number(flags, "--batch-size", "-b") or 2048
    ubatch = max(min(flag_number(flags, "--ubatch-size", "-ub") or 512, batch, context or batch), 0)
    cells = _padded(max(context, 0))
    layers = flag_number(flags, "--n-gpu-layers", "--gpu-layers", "-ngl") if on_gpu else None
    # The output counts as one more layer, and the last layers are the first to be offloaded.
    first = 0 if layers is None or layers < 0 else max(header.layers + 1 - layers, 0)
    has_cache = not header.is_encoder and not (on_gpu and {"--no-kv-offload", "-nkvo"} & set(flags))
    return Buffers(
        _offloaded_weights(header, flags, first) if on_gpu else header.tensor_bytes.total(),
        _cache(header, flags, cells, ubatch, first) if has_cache else 0,
        _compute(header, flags, cells, ubatch, has_all_logits=has_all_logits),
    )


def _padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING


def _offloaded_weights(header: Header, flags: Sequence[str], first_layer: int) -> int:
    cpu_experts = header.layers if {"--cpu-moe", "-cmoe"} & set(flags) else 0
    cpu_experts = flag_number(flags, "--n-cpu-moe", "-ncmoe") or cpu_experts
    kept_off = [re.compile("per_layer_token_embd")]
    if "output.weight" in header.tensor_bytes:  # or else the output layer is a copy of this one
        kept_off.append(re.compile(r"^token_embd\."))
    for override in ",".join(flag_values(flags, "--override-tensor", "-ot")).split(","):
        if override.upper().endswith("=CPU"):
            with suppress(re.error, OverflowError, RecursionError):
                kept_off.append(re.compile(override[:-4]))
    total = 0
    for name, size in header.tensor_bytes.items():
        block = re.match(r"blk\.(\d{1,9})\.", name)
        layer = int(block[1]) if block else header.layers
        is_on_cpu = layer < first_layer or ("_exps" in name and layer < cpu_experts)
        if not is_on_cpu and not any(pattern.search(name) for pattern in kept_off):
            total += size
    return total


def _cache(header: Header, flags: Sequence[str], cells: int, ubatch: int, first_layer: int) -> int:
    layers, heads = header.layers, header.number("attention.head_count")
    key_bytes = _BYTES_PER_VALUE.get(flag_value(flags, "--cache-type-k", "-ctk"), 2)
    value_bytes = _BYTES_PER_VALUE.get(flag_value(flags, "--cache-type-v", "-ctv"), 2)
    if rank := header.number("attention.kv_lora_rank"):  # MLA keeps one compressed key, and no value
        width = rank + header.number("rope.dimension_count")
        return int(cells * max(layers - first_layer, 0) * width * key_bytes)
    slots = max(flag_number(flags, "--parallel", "-np") or 0, 0) or AUTO_SLOTS
    window_cells = min(_padded(header.number("attention.sliding_window") * slots + ubatch), cells)
    is_grouped = header.get("attention.head_count_kv") is not None
    kv_heads = header.by_layer("attention.head_count_kv" if is_grouped else "attention.head_count", layers)
    attends_every = header.number("full_attention_interval") or 1  # the other layers are recurrent
    total = 0.0
    for layer, count in enumerate(kv_heads):
        if layer >= first_layer and (layer + 1) % attends_every == 0:
            slides = _slides(header, layer)
            key, value = (
                (slides and header.number(f"attention.{part}_length_swa"))
                or header.number(f"attention.{part}_length")
                or header.number("embedding_length") // max(heads, 1)
                for part in ("key", "value")
            )
            its_cells = window_cells if slides and "--swa-full" not in flags else cells
            total += its_cells * count * (key * key_bytes + value * value_bytes)
    return int(total)


def _slides(header: Header, layer: int) -> bool:
    pattern = header.get("attention.sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(header.architecture)
    if not header.number("attention.sliding_window") or not isinstance(pattern, list | int):
        return False
    return any(pattern[layer : layer + 1]) if isinstance(pattern, list) else (layer + 1) % pattern != 0


def _compute(header: Header, flags: Sequence[str], cells: int, ubatch: int, *, has_all_logits: bool) -> int:
    """Returns the size of the compute buffer. A graph's steps reuse one, so it is the widest step."""
    experts = header.number("expert_feed_forward_length") * header.number("expert_used_count")
    widest = max(header.number("feed_forward_length"), experts)
    feed_forward = 3 * widest + 5 * header.number("embedding_length")
    mask = cells * 3 // 2 if has_all_logits else cells // 2
    steps = [feed_forward + mask]
    if flag_value(flags, "--flash-attn", "-fa") in ("off", "0", "false"):
        steps.append(cells * (header.number("attention.head_count") + 1))
    if has_all_logits and not header.is_encoder:
        steps.append(header.vocabulary + header.number("embedding_length"))
    return 4 * ubatch * max(steps)
