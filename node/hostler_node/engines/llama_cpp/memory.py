"""Estimates what llama.cpp allocates for one GGUF, from its header and the server's flags. No I/O."""

import re
from contextlib import suppress
from dataclasses import dataclass

from hostler_common.spec.engine_flags import draft_type
from hostler_common.spec.flags import Flags
from hostler_common.spec.gguf import BLOCK_NAME, Header

CELL_PADDING = 256
AUTO_SLOTS = 4
LLAMA4_CHUNK = 8192  # Its header has no window, as llama.cpp has this in code.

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
    **dict.fromkeys(("cohere2", "cohere2moe", "olmo2", "exaone4", "exaone-moe", "afmoe", "smallthinker"), 4),
    **dict.fromkeys(("llama4", "laguna", "mellum", "muse-glimmer"), 4),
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


def buffers(header: Header, flags: Flags, *, on_gpu: bool, has_all_logits: bool) -> Buffers:
    """Returns what llama.cpp allocates.

    Older builds have `has_all_logits`: they make room for the logits of every token in a batch.
    """
    context = flags.number("--ctx-size") or header.number("context_length")
    batch = flags.number("--batch-size") or 2048
    ubatch = max(min(flags.number("--ubatch-size") or 512, batch, context or batch), 0)
    cells = _padded(max(context, 0))
    layers = flags.number("--n-gpu-layers") if on_gpu else None
    # The output counts as one more layer, and the last layers are the first to be offloaded.
    first = 0 if layers is None or layers < 0 else max(header.layers + 1 - layers, 0)
    has_cache = not header.is_encoder and not (on_gpu and flags.has("--no-kv-offload"))
    return Buffers(
        _offloaded_weights(header, flags, first) if on_gpu else header.tensor_bytes.total(),
        _cache(header, flags, cells, ubatch, first) if has_cache else 0,
        _compute(header, flags, cells, ubatch, has_all_logits=has_all_logits),
    )


def _padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING


def _offloaded_weights(header: Header, flags: Flags, first_layer: int) -> int:
    cpu_experts = header.layers if flags.has("--cpu-moe") else 0
    cpu_experts = flags.number("--n-cpu-moe") or cpu_experts
    kept_off = [re.compile("per_layer_token_embd")]
    if "output.weight" in header.tensor_bytes:  # or else the output layer is a copy of this one
        kept_off.append(re.compile(r"^token_embd\."))
    for override in ",".join(flags.values("--override-tensor")).split(","):
        if override.upper().endswith("=CPU"):
            with suppress(re.error, OverflowError, RecursionError):
                kept_off.append(re.compile(override[:-4]))
    total = 0
    for name, size in header.tensor_bytes.items():
        block = BLOCK_NAME.match(name)
        layer = int(block[1]) if block else header.layers
        is_on_cpu = layer < first_layer or ("_exps" in name and layer < cpu_experts)
        if not is_on_cpu and not any(pattern.search(name) for pattern in kept_off):
            total += size
    return total


def _cache(header: Header, flags: Flags, cells: int, ubatch: int, first_layer: int) -> int:
    layers, heads = header.layers, header.number("attention.head_count")
    key_bytes = _BYTES_PER_VALUE.get(flags.value("--cache-type-k"), 2)
    value_bytes = _BYTES_PER_VALUE.get(flags.value("--cache-type-v"), 2)
    slots = max(flags.number("--parallel") or 0, 0) or AUTO_SLOTS
    window_cells = min(_padded(_window(header) * slots + ubatch), cells)
    is_grouped = header.get("attention.head_count_kv") is not None
    kv_heads = header.by_layer("attention.head_count_kv" if is_grouped else "attention.head_count", layers)
    total = 0.0
    for layer in _cached_layers(header, flags):
        if layer < first_layer:
            continue
        count = kv_heads[layer] if layer < len(kv_heads) else 0
        if _is_recurrent(header, layer, count):
            total += slots * _state_bytes(header)
        elif rank := header.number("attention.kv_lora_rank"):  # MLA keeps one compressed key, and no value
            total += cells * (rank + header.number("rope.dimension_count")) * key_bytes
        else:
            slides = _slides(header, layer)
            key, value = (
                (slides and header.number(f"attention.{part}_length_swa"))
                or header.number(f"attention.{part}_length")
                or header.number("embedding_length") // max(heads, 1)
                for part in ("key", "value")
            )
            its_cells = window_cells if slides and not flags.has("--swa-full") else cells
            total += its_cells * count * (key * key_bytes + value * value_bytes)
    return int(total)


def _cached_layers(header: Header, flags: Flags) -> range:
    """Leaves out the layers that use an earlier one's cache, and those for MTP unless they draft."""
    trunk = header.layers - header.mtp_layers
    if header.draft_type == "mtp":
        return range(trunk, header.layers)
    shared = header.number("attention.shared_kv_layers")
    return range((header.layers if draft_type(flags) == "mtp" and header.has_mtp_tensors else trunk) - shared)


def _is_recurrent(header: Header, layer: int, kv_heads: int) -> bool:
    if layer >= header.layers - header.mtp_layers:
        return False
    if isinstance(listed := header.get("attention.recurrent_layers"), list):
        return any(listed[layer : layer + 1])
    if interval := header.number("full_attention_interval"):
        return (layer + 1) % interval != 0
    return kv_heads == 0 and bool(_state_bytes(header))


def _state_bytes(header: Header) -> int:
    """Returns one slot's state in one recurrent layer, which is in f32 and does not grow with the context."""
    columns = max(header.number("ssm.conv_kernel") - 1, 0)
    if width := header.number("kda.head_dim"):
        inner = header.number("attention.head_count") * width
        return 4 * inner * (width + 3 * columns)
    inner, state = header.number("ssm.inner_size"), header.number("ssm.state_size")
    return 4 * (inner * state + columns * (inner + 2 * header.number("ssm.group_count") * state))


def _window(header: Header) -> int:
    is_chunked = header.architecture == "llama4" and header.get("attention.sliding_window") != 0
    return LLAMA4_CHUNK if is_chunked else header.number("attention.sliding_window")


def _slides(header: Header, layer: int) -> bool:
    pattern = header.get("attention.sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(header.architecture)
    if not _window(header) or not isinstance(pattern, list | int):
        return False
    return any(pattern[layer : layer + 1]) if isinstance(pattern, list) else (layer + 1) % pattern != 0


def _compute(header: Header, flags: Flags, cells: int, ubatch: int, *, has_all_logits: bool) -> int:
    """Returns the size of the compute buffer. A graph's steps reuse one, so it is the widest step."""
    experts = header.number("expert_feed_forward_length") * header.number("expert_used_count")
    widest = max(header.number("feed_forward_length"), experts)
    feed_forward = 3 * widest + 5 * header.number("embedding_length")
    mask = cells * 3 // 2 if has_all_logits else cells // 2
    steps = [feed_forward + mask]
    if flags.value("--flash-attn") in ("off", "0", "false"):
        steps.append(cells * (header.number("attention.head_count") + 1))
    if has_all_logits and not header.is_encoder:
        steps.append(header.vocabulary + header.number("embedding_length"))
    return 4 * ubatch * max(steps)
