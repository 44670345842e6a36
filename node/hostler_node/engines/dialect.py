"""How an engine's OpenAI routes spell what the translated APIs can ask for."""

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
CONTINUE_FINAL_MESSAGE = {"continue_final_message": True, "add_generation_prompt": False}


def schema_format(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@dataclass(frozen=True)
class Dialect:
    sampling: Mapping[str, str]
    # The field that constrains a completion. A chat's is always `response_format`.
    raw_format: Literal["json_schema", "response_format"] | None = None
    # The `response_format` for any object.
    json_mode: Mapping[str, Any] = field(default_factory=lambda: {"type": "json_object"})
    cuts_prompts: bool = False  # It cuts a prompt that is too long, where the others refuse it.
    cuts_for_reply: bool = False  # It also cuts one to keep all of `max_tokens` free.
    # It reports no times, so only a stream shows when the prompt was read.
    is_timed_by_streaming: bool = False
    takes_own_fields: bool = False  # in an Ollama request, beside Ollama's
    # The fields of an embedding request, by Ollama's `truncate`.
    truncation: Mapping[bool, Mapping[str, Any]] = field(default_factory=dict)
    takes_dimensions: bool = False  # It may shorten embeddings itself, and never refuses to.
    takes_suffix: bool = False  # It is trusted to honour a completion's `suffix`, or to refuse it.
    # The values of `tool_choice` that it obeys: all, all but a tool's name, or none.
    tool_choice: Literal["all", "unnamed", "none"] = "all"
    # The fields that make it go on from a last message that is the assistant's. With None, it cannot.
    prefill: Mapping[str, Any] | None = None
    thinking_key: str = "reasoning_content"  # It has the thinking of an earlier message.
    thinking_budget_key: str = ""
    # It does not say which stop sequence it has met, but has its counts in every event. So we look for them.
    leaves_stops_to_us: bool = False


# These two are also met behind `command` and `external`.
LLAMA_SERVER = Dialect(
    LLAMA_SAMPLING,
    raw_format="json_schema",
    json_mode={"type": "json_object", "schema": ANY_OBJECT},  # or older builds allow any value
    tool_choice="unnamed",
    prefill={},
    thinking_budget_key="thinking_budget_tokens",
    leaves_stops_to_us=True,
)
OLLAMA = Dialect(
    LLAMA_SAMPLING,
    cuts_prompts=True,
    takes_suffix=True,
    tool_choice="none",
    prefill={},
    thinking_key="reasoning",
)
