"""Reads what a folder of safetensors says of its model. It blocks."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostler_common.apis.base import Task
from hostler_common.spec.flags import Flags

MAX_CONFIG_BYTES = 16 * 1024 * 1024

Config = dict[str, Any]

_TEXT_PARTS = ("text_config", "llm_config", "language_config")  # of a model that takes images too
# GPT-2's names, and those in Mistral's `params.json`.
_OTHER_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_layers": "num_hidden_layers",
    "num_layers": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_embd": "hidden_size",
    "dim": "hidden_size",
    "n_positions": "max_position_embeddings",
}
# Transformers leaves out of `text_config` what equals its class's default.
_DEFAULTS: dict[str, Config] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
    },
    "llama": {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096},
}
_GENERATES = re.compile(r".*(ForCausalLM|ForConditionalGeneration|ChatModel|LMHeadModel)")
_EMBEDS = re.compile(
    r".*(Bert|Roberta|MPNet|Embedding|Gte\w*|New|Qwen\d|Mistral|Llama|Gemma\w*)Model|.*ForMaskedLM"
)


def read_config(weights: str) -> Config:
    """Returns the text model's config, or an empty one if the folder has none that can be read."""
    document = _json(weights, "config.json") or _json(weights, "params.json")
    if not isinstance(document, dict):
        return {}
    inner: Config = next((document[key] for key in _TEXT_PARTS if isinstance(document.get(key), dict)), {})
    merged = document | inner | {key: document[key] for key in document.keys() & {"architectures"}}
    renamed = {_OTHER_NAMES[key]: value for key, value in merged.items() if key in _OTHER_NAMES}
    return _DEFAULTS.get(str(merged.get("model_type")), {}) | renamed | merged


def tasks_of(weights: str, config: Config, flags: Flags) -> dict[Task, bool]:
    """Returns what the model serves, by the rules that vLLM picks its runner with."""
    listed = config.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    runner = flags.value("--runner")
    convert = flags.value("--convert") or flags.value("--task")  # The second is its older name.
    if runner == "generate":
        return {Task.COMPLETION: True, Task.EMBEDDING: False}
    if convert in ("classify", "score") or "ForSequenceClassification" in architecture + flags.value(
        "--hf-overrides"
    ):
        return {Task.COMPLETION: False, Task.RERANK: True}
    is_told = runner == "pooling" or convert.startswith("embed") or flags.has("--is-embedding")
    if is_told or _has_pooling_module(weights) or _EMBEDS.fullmatch(architecture):
        return {Task.COMPLETION: False, Task.EMBEDDING: True, Task.RERANK: True}
    return {Task.COMPLETION: True} | ({Task.EMBEDDING: False} if _GENERATES.fullmatch(architecture) else {})


def _has_pooling_module(weights: str) -> bool:
    """Sentence Transformers lists one in `modules.json`, also for weights that were trained to chat."""
    modules = _json(weights, "modules.json")
    return isinstance(modules, list) and any(
        isinstance(module, dict) and str(module.get("type")).endswith(".Pooling") for module in modules
    )


def _json(weights: str, name: str) -> Any:
    file = Path(weights, name)
    with suppress(OSError, ValueError, RecursionError):
        if file.is_absolute() and file.is_file() and file.stat().st_size <= MAX_CONFIG_BYTES:
            return json.loads(file.read_bytes())
    return None
