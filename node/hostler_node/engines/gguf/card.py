"""What a model's header and chat template say of it, for clients that ask before they send. It blocks."""

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hostler_common.spec.flags import Flags, Meaning, parse_count
from hostler_common.spec.gguf import MAX_TEMPLATE_BYTES, TEMPLATE_KEY, Header
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.models.card import ModelCard

MAX_INFO_KEYS = 256

# By `general.file_type`, which is llama.cpp's `llama_ftype`.
_QUANTIZATIONS = dict(
    enumerate(
        "F32 F16 Q4_0 Q4_1 - - - Q8_0 Q5_0 Q5_1 Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K "
        "IQ2_XXS IQ2_XS Q2_K_S IQ3_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ3_M IQ2_S IQ2_M IQ4_XS IQ1_M BF16 - - - "
        "TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0".replace("-", "unknown").split()
    )
)
_USES_TOOLS = re.compile(r"\{[{%][^{}]{0,300}?(\b|_)tools\b")  # in Jinja, and not in the prompt's own words
_THINKS = re.compile(r"think|reasoning", re.IGNORECASE)


def read_card(header: Header | None, spec: EngineSpec, flags: Flags, folder: Path) -> ModelCard:
    """`flags` has the node's extra arguments too. The backend starts in `folder`."""
    header = header or Header()
    named = _last_argument(flags, Meaning.CHAT_TEMPLATE) or spec.weights.chat_template
    template_file = folder / named if named else None
    template = _template(header, template_file, flags)
    context = parse_count(_last_argument(flags, Meaning.CONTEXT))
    file_type = header.values.get("general.file_type")
    quantization = _QUANTIZATIONS.get(file_type, "unknown") if isinstance(file_type, int) else "unknown"
    return ModelCard(
        family=header.architecture[:100],
        format="gguf" if header.values else "",
        parameter_size=_rounded(header.parameters) if header.parameters else "",
        quantization=quantization if header.values else "",
        info=_info(header),
        template=template,
        template_file=template_file,
        trained_context=header.number("context_length"),
        context=max(spec.context if context is None else context, 0),
        takes_tools=_USES_TOOLS.search(template) is not None if template else None,
        thinks=_THINKS.search(template) is not None if template else None,
    )


def _last_argument(flags: Flags, meaning: Meaning) -> str:
    """Leaves out variables, which the spec has taken in where they count."""
    return next((flag.value for flag in flags.meaning(meaning) if flag.words), "")


def _template(header: Header, file: Path | None, flags: Flags) -> str:
    if file is not None:
        with suppress(OSError, ValueError):
            if file.is_file() and file.stat().st_size <= MAX_TEMPLATE_BYTES:
                return file.read_text("utf-8", "replace")
        return ""
    if given := flags.value("--chat-template"):
        return given if "{" in given else ""  # or it names one of llama.cpp's own
    if flags.has("--chat-template-file"):  # A command has it in a variable.
        return ""
    template = header.values.get(f"{TEMPLATE_KEY}.tool_use") or header.values.get(TEMPLATE_KEY)
    return template if isinstance(template, str) else ""


def _info(header: Header) -> dict[str, Any]:
    kept = ((key, value) for key, value in header.values.items() if not key.startswith(TEMPLATE_KEY))
    info = {key: _shown(value) for key, value in islice(kept, MAX_INFO_KEYS)}
    return info | {"general.parameter_count": header.parameters} if info else {}


def _shown(value: Any) -> Any:
    """Returns a header's value as Ollama gives it: a long list is null, and a float has 7 digits."""
    if isinstance(value, range):
        return None
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _rounded(count: int) -> str:
    """Formats a count of parameters as Ollama does."""
    for unit, suffix, decimals in ((10**9, "B", 1), (10**6, "M", 2), (10**3, "K", 0)):
        if count >= unit:
            return f"{count / unit:.{decimals if count % unit else 0}f}{suffix}"
    return str(count)
