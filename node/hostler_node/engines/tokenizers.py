"""Counts tokens with the tokenizer of a running engine."""

from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from hostler_common import exact_json
from hostler_common.apis import koboldai
from hostler_node.engines.endpoint import Endpoint

T = TypeVar("T")

_TOKENIZE = "/tokenize"


class InfillTokens(NamedTuple):
    """The special tokens that stand before each part of a prompt to fill in."""

    prefix: str
    suffix: str
    middle: str


_INFILL_FAMILIES = (
    InfillTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    InfillTokens("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillTokens(*(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end"))),  # DeepSeek
    InfillTokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillTokens("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
)


class _Count(msgspec.Struct):
    count: int


class _InputTokens(msgspec.Struct):
    input_tokens: int


class _Value(msgspec.Struct):
    value: int


class _Prompt(msgspec.Struct):
    prompt: msgspec.Raw


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Tokenizer:
    """Uses `/tokenize` as vLLM and SGLang have it. A count is None if the server cannot give it."""

    def __init__(self, endpoint: Endpoint, model: str, limit: int) -> None:
        """`limit` is for a reply, which lists every token."""
        self._endpoint = endpoint
        self._model = model
        self._limit = limit
        self._infill_families: list[InfillTokens] | None = None

    async def count_chat(self, body: bytes) -> int | None:
        """Counts the prompt that a chat request would give."""
        reply = await self._ask(_TOKENIZE, body, _Count)
        return reply.count if reply else None

    async def count_text(self, text: str) -> int | None:
        request = {"model": self._model, "prompt": text, "add_special_tokens": False}
        return await self.count_chat(msgspec.json.encode(request))

    async def infill_families(self) -> list[InfillTokens] | None:
        """Returns the sets of infill tokens that the model has, or None if the server cannot tell."""
        if self._infill_families is None:
            found = []
            for family in _INFILL_FAMILIES:
                if (count := await self.count_text("".join(family))) is None:
                    return None
                # Any other vocabulary takes each name apart. Some put a token of their own before a text.
                found += [family] if count in (3, 4) else []
            self._infill_families = found
        return self._infill_families

    async def _ask(self, path: str, body: bytes, kind: type[T]) -> T | None:
        status, reply = await self._endpoint.fetch("POST", path, body, self._limit)
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(reply, type=kind) if status == 200 else None
        return None


class LlamaTokenizer(Tokenizer):
    async def count_chat(self, body: bytes) -> int | None:
        """Older builds lack the first route, which alone counts images."""
        if counted := await self._ask("/chat/completions/input_tokens", body, _InputTokens):
            return counted.input_tokens
        rendered = await self._ask("/apply-template", body, _Prompt)
        return await self._count({"content": rendered.prompt, "add_special": True}) if rendered else None

    async def count_text(self, text: str) -> int | None:
        return await self._count({"content": text})

    async def _count(self, request: dict[str, Any]) -> int | None:
        reply = await self._ask(_TOKENIZE, msgspec.json.encode(request), _Tokens)
        return len(reply.tokens) if reply else None


class KoboldTokenizer(Tokenizer):
    async def count_chat(self, body: bytes) -> int | None:
        """Counts the messages and tools as JSON, which takes a few more tokens than a template does."""
        members = exact_json.members(body)
        text = b"".join(members.get(key, b"") for key in ("messages", "tools"))
        return None if b'"image_url"' in text else await self.count_text(text.decode(errors="replace"))

    async def count_text(self, text: str) -> int | None:
        request = msgspec.json.encode({"prompt": text, "special": False})
        reply = await self._ask(koboldai.COUNT_TOKENS.path, request, _Value)
        return reply.value if reply and reply.value > 0 else None
