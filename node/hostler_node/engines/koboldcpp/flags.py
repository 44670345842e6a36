"""Turns the keys of a `.kcpps` into KoboldCpp's flags and back, as the two have the same names. No I/O."""

import json
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from hostler_common.spec.engine_flags import KOBOLDCPP
from hostler_common.spec.flags import Flag, Flags
from hostler_node.engines.gguf.options import GgufOptions

# The keys that change answers, each with the values that KoboldCpp saves while it is unset.
_ANSWER_KEYS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("overridekv", "gendefaults", "gendefaultsoverwrite", "genlimit", "nobostoken"), ()),
    **dict.fromkeys(("overridenativecontext", "jinja", "jinja_tools", "enableguidance", "websearch"), ()),
    **dict.fromkeys(("moeexperts", "visionmintokens", "visionmaxtokens", "embeddingsmaxctx"), (-1,)),
    **dict.fromkeys(("jinjathink", "reasoningeffort"), ("default",)),
    "quantkv": ("0", "f16"),
    "visionmaxres": (1024,),
    "ropeconfig": ([0, 10000],),
    "chatcompletionsadapter": ("AutoGuess",),
}
_OPTION_NAMES = {"--n-gpu-layers": "gpulayers", "--override-tensor": "overridetensors"}


def answer_keys_as_flags(options: GgufOptions) -> list[Flag]:
    given = {key: options.passthrough.get(key) for key in _ANSWER_KEYS} | {"quantkv": options.quantkv}
    return [
        KOBOLDCPP.named(f"--{key}", *(() if value is True else [_as_word(value)]))
        for key, value in given.items()
        if value and value not in _ANSWER_KEYS[key]
    ]


def with_flags(options: GgufOptions, flags: Flags) -> GgufOptions:
    """Returns the options as KoboldCpp has them once it has read these flags too."""
    for flag in flags:
        key = _OPTION_NAMES.get(flag.name, flag.name.removeprefix("--"))
        with suppress(ValidationError):  # KoboldCpp will say what is wrong with it.
            if key in GgufOptions.model_fields:
                parsed = GgufOptions.model_validate({key: flag.value if flag.values else True})
                options = options.model_copy(update={key: getattr(parsed, key)})
    return options


def _as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
