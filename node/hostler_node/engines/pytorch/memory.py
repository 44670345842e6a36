"""Works out the KV cache that one request needs on vLLM or SGLang, from a Transformers config. No I/O.

The state of recurrent layers is left out. For one request it is some tens of megabytes.
"""

from collections.abc import Mapping
from typing import Any

from hostler_common.spec.gguf import MAX_LAYERS

BATCH_TOKENS = 8192  # A sliding layer keeps these beside its window while a prompt is read.

FULL, SLIDING, RECURRENT = "full", "sliding", "recurrent"
_RECURRENT_WORDS = ("linear", "mamba", "conv", "recurrent", "mlp", "moe")
_ALL_SLIDE = ("mistral", "mixtral", "phi3", "starcoder2")
# Where the config lists no layers, one in so many sees the whole context. Transformers has these in code.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4, "llama4_text": 4}


def number(config: Mapping[str, Any], key: str) -> int:
    value = config.get(key)
    return value if isinstance(value, int) and 0 < value < 2**31 else 0


def cache_bytes(config: Mapping[str, Any], context: int, bytes_per_value: int) -> int:
    window = number(config, "sliding_window") or number(config, "attention_chunk_size") or context
    tokens = {FULL: context, SLIDING: min(window + BATCH_TOKENS, context), RECURRENT: 0}
    listed = config.get("per_layer_config")  # Its keys are layers' numbers, which may begin with a zero.
    own = {
        str(layer).lstrip("0") or "0": changes
        for layer, changes in (listed.items() if isinstance(listed, dict) else ())
        if isinstance(changes, dict)
    }
    return bytes_per_value * sum(
        tokens[kind] * _values_per_token({**config, **own.get(str(layer), {})}, kind)
        for layer, kind in enumerate(_layers(config))
    )


def is_whole_on_each_gpu(config: Mapping[str, Any]) -> bool:
    """Returns whether tensor parallelism copies the cache, as it has no heads to divide."""
    return bool(number(config, "kv_lora_rank")) or number(config, "num_key_value_heads") == 1


def _values_per_token(config: Mapping[str, Any], kind: str) -> int:
    if rank := number(config, "kv_lora_rank"):  # MLA keeps one compressed vector, and a key for its position.
        return rank + number(config, "qk_rope_head_dim")
    heads = number(config, "num_attention_heads")
    kv_heads = 1 if config.get("multi_query") is True else number(config, "num_key_value_heads") or heads
    key = number(config, "head_dim") or number(config, "hidden_size") // max(heads, 1)
    if kind == FULL:  # Gemma 4 gives these layers another shape.
        key = number(config, "global_head_dim") or key
        kv_heads = number(config, "num_global_key_value_heads") or kv_heads
    return kv_heads * (key + (number(config, "v_head_dim") or key))


def _layers(config: Mapping[str, Any]) -> list[str]:
    """Returns the kind of each layer that does not use an earlier one's cache."""
    listed = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(listed, list):
        kinds = [_kind(str(name)) for name in listed[:MAX_LAYERS]]
    elif isinstance(pattern := config.get("hybrid_override_pattern"), str):  # Nemotron-H's
        kinds = [FULL if letter == "*" else RECURRENT for letter in pattern[:MAX_LAYERS]]
    elif isinstance(slides := config.get("hybrid_layer_pattern"), list):  # MiMo's
        kinds = [SLIDING if each else FULL for each in slides[:MAX_LAYERS]]
    else:
        count = min(number(config, "num_hidden_layers"), MAX_LAYERS)
        kinds = [_unlisted_kind(config, layer) for layer in range(count)]
    return kinds[: len(kinds) - number(config, "num_kv_shared_layers")]


def _kind(name: str) -> str:
    if "sliding" in name or "chunked" in name:
        return SLIDING
    return RECURRENT if any(word in name for word in _RECURRENT_WORDS) else FULL


def _unlisted_kind(config: Mapping[str, Any], layer: int) -> str:
    linear = config.get("linear_attn_config")
    if isinstance(linear, dict) and isinstance(full := linear.get("full_attn_layers"), list):
        return FULL if layer + 1 in full else RECURRENT  # Kimi counts from 1.
    if isinstance(full := config.get("full_attn_idxs") or config.get("attn_layer_indices"), list):
        return FULL if layer in full else RECURRENT
    if period := number(config, "attn_layer_period"):
        return FULL if layer % period == number(config, "attn_layer_offset") else RECURRENT
    if interval := number(config, "full_attention_interval"):
        return RECURRENT if (layer + 1) % interval else FULL
    if every := number(config, "sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(
        str(config.get("model_type"))
    ):
        return SLIDING if (layer + 1) % every else FULL
    # Any other config may have a window that only some layers use, or none.
    return SLIDING if config.get("model_type") in _ALL_SLIDE else FULL
