"""How an engine's OpenAI routes spell what Ollama's API can ask for. Each engine's file has its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# By Ollama's name for the option. Every engine that we know has these.
COMMON_SAMPLING = {
    "num_predict": "max_tokens",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty")},
}
LLAMA_SAMPLING = {
    **COMMON_SAMPLING,
    **{name: name for name in ("frequency_penalty", "repeat_penalty", "repeat_last_n", "typical_p")},
    "num_keep": "n_keep",
}
ANY_OBJECT = {"type": "object"}


def schema_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@dataclass(frozen=True)
class Dialect:
    sampling: Mapping[str, str]
    # The field that constrains a completion. A chat's is always `response_format`.
    raw_format: Literal["json_schema", "response_format"] | None = None
    # The `response_format` for any object.
    json_mode: Mapping[str, Any] = field(default_factory=lambda: {"type": "json_object"})
    cuts_prompts: bool = False  # that are too long, where the others refuse them
    # It reports no times, so only a stream shows when the prompt was read.
    is_timed_by_streaming: bool = False
    takes_own_fields: bool = False  # in an Ollama request, beside Ollama's
    # The fields of an embedding request, by Ollama's `truncate`.
    truncation: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)
