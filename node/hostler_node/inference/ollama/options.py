"""Turns Ollama's `options` into an engine's sampling fields. No I/O."""

from collections.abc import Mapping
from typing import Any

import msgspec

from hostler_common.errors import BadRequest
from hostler_node.models.card import ModelCard

# Ollama's defaults. Some clients send every option, and one that is left as it was asks for nothing.
_SAMPLING_DEFAULTS = {"num_keep": 4, "typical_p": 1, "repeat_last_n": 64, "frequency_penalty": 0}
_LOADING_DEFAULTS = {"num_batch": 512, "num_gpu": -1, "main_gpu": 0, "num_thread": 0, "use_mmap": True}
# Ollama takes a zero for these, and engines refuse one. It means the likeliest token alone, and no penalty.
_IN_PLACE_OF_ZERO = {"top_p": 1e-6, "repeat_penalty": 1}
_WHOLE_NUMBERS = ("num_predict", "num_keep", "seed", "top_k", "repeat_last_n")


class Options(msgspec.Struct):
    """The options that Ollama reads. It ignores any other, and takes a fraction for a whole number."""

    num_predict: float | None = None
    num_keep: float | None = None
    seed: int | float | None = None
    temperature: float | None = None
    top_k: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_last_n: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: list[str] | None = None
    num_ctx: float | None = None
    num_batch: float | None = None
    num_gpu: float | None = None
    main_gpu: float | None = None
    num_thread: float | None = None
    use_mmap: bool | None = None


def sampling_fields(options: Options, names: Mapping[str, str], card: ModelCard) -> dict[str, Any]:
    """`names` is the engine's. Raises BadRequest."""
    for name, default in _SAMPLING_DEFAULTS.items():
        if name not in names and getattr(options, name) not in (None, default):
            raise BadRequest(f"options.{name} is not supported by this model's engine; leave it out")
    given = {name: getattr(options, name) for name in names if getattr(options, name) not in (None, [])}
    given |= {name: int(given[name]) for name in _WHOLE_NUMBERS if name in given}
    if given.get("num_predict", 1) <= 0:  # no limit
        del given["num_predict"]
    if given.get("seed", 0) < 0:  # any seed
        del given["seed"]
    if given.get("repeat_last_n", 0) < 0 and card.context:  # the whole context, which not all engines know
        given["repeat_last_n"] = card.context
    given |= {name: same for name, same in _IN_PLACE_OF_ZERO.items() if given.get(name) == 0}
    return {names[name]: value for name, value in given.items()}


def check_loading_options(options: Options) -> None:
    """Refuses options for which Ollama would reload the model, as a shared model follows its file."""
    for name, default in _LOADING_DEFAULTS.items():
        if getattr(options, name) not in (None, default):
            raise BadRequest(f"options.{name} cannot change how a shared model is loaded; leave it out")
