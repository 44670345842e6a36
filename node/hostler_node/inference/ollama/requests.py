"""Turns a request to Ollama's API into one to OpenAI's, or refuses what the engine cannot honour. No I/O."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from hostler_common.apis import ollama, openai
from hostler_common.apis.base import ApiRoute, RequestFields
from hostler_common.errors import BadRequest, TooLarge
from hostler_node.engines.dialect import ANY_OBJECT, Dialect, schema_format
from hostler_node.inference.chat.request import thinking_switch
from hostler_node.inference.ollama import context
from hostler_node.inference.ollama.messages import (
    Message,
    Tool,
    openai_messages,
    openai_tool,
    text_in,
    with_images,
)
from hostler_node.inference.ollama.options import Options, check_loading_options, sampling_fields
from hostler_node.models.card import ModelCard

T = TypeVar("T")

MAX_COMMAS = 1_000_000  # bounds the values of a body before any is built

_LEVELS = {"low": "low", "medium": "medium", "high": "high", "max": "high"}


class _Generation(msgspec.Struct):
    model: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    keep_alive: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    stream: bool | None = None
    format: str | dict[str, msgspec.Raw] | None = None
    options: Options | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool | None = None
    shift: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    render_only: bool | None = msgspec.field(default=None, name="_debug_render_only")


class _Chat(_Generation):
    messages: list[Message] = []
    tools: list[Tool] | None = None


class _Generate(_Generation):
    prompt: msgspec.Raw = msgspec.Raw()
    system: str | None = None
    images: list[str] | None = None
    context: list[int] | None = None
    raw: bool | None = None
    suffix: str | None = None
    template: str | None = None


class _Embed(msgspec.Struct):
    input: str | list[str] = ""
    truncate: bool | None = None
    dimensions: int | None = None
    options: Options | None = None


class _Embeddings(msgspec.Struct):
    prompt: str = ""
    options: Options | None = None


Fields = dict[str, Any]
_KEYS = {key for kind in (_Chat, _Generate, _Embed) for key in kind.__struct_encode_fields__}


@dataclass
class Translation:
    """The request for the engine, and what its reply must be turned back into."""

    asked_route: ApiRoute
    route: ApiRoute
    body: bytes = field(default=b"", repr=False)  # encoded at once, as it may wait long in a queue
    stream: bool = False
    engine_streams: bool = False
    top_logprobs: int = 0
    history: list[dict[str, Any]] | None = field(default=None, repr=False)  # if the reply has a `context`
    inputs: int = 0
    dimensions: int = 0
    truncates: bool = False
    has_suffix: bool = False
    may_be_cut: bool = True  # It is False if the client counts on more context than the model has.


def read_fields(body: bytes) -> RequestFields:
    """Checks a request's size and keys, and returns the fields that routing reads.

    Raises TooLarge or BadRequest.
    """
    if body.count(b",") > MAX_COMMAS:
        raise TooLarge(f"a request to Ollama's API may have {MAX_COMMAS:,} commas; send it in parts")
    # Ollama reads a key in any letter case. Ignoring `Prompt` would turn a request into a load.
    for key in _decode(body, dict[str, msgspec.Raw]):
        if key not in _KEYS and key.casefold() in _KEYS:
            raise BadRequest(f"write the field {key} in lower case")
    return _decode(body, RequestFields)


def translate(route: ApiRoute, body: bytes, dialect: Dialect, card: ModelCard) -> Translation:
    """Translates one request. Raises BadRequest, naming the field."""
    if route == ollama.EMBED:
        translation, fields = _embed(route, _decode(body, _Embed), dialect)
    elif route == ollama.EMBEDDINGS:
        single = _decode(body, _Embeddings)
        translation, fields = _embed(route, _Embed(single.prompt, options=single.options), dialect)
    else:
        translation, fields = _generation(route, body, dialect, card)
    translation.body = msgspec.json.encode(fields)
    return translation


def _generation(
    route: ApiRoute, body: bytes, dialect: Dialect, card: ModelCard
) -> tuple[Translation, Fields]:
    asked = _decode(body, _Chat) if route == ollama.CHAT else _decode(body, _Generate)
    translation, fields = _chat(route, asked, card) if isinstance(asked, _Chat) else _generate(route, asked)
    _check(asked, dialect, card)
    translation.stream = asked.stream is not False
    translation.may_be_cut = not (asked.options and (asked.options.num_ctx or 0) > card.context)
    # Engines parse tool calls better from a whole reply, which is worth more than its times.
    is_timed = dialect.is_timed_by_streaming and "tools" not in fields
    fields["stream"] = translation.engine_streams = translation.stream or is_timed
    fields |= sampling_fields(asked.options or Options(), dialect.sampling, card)
    fields |= _format_fields(asked, dialect, is_raw=translation.route == openai.COMPLETIONS)
    if translation.route == openai.CHAT:
        fields |= _thinking_fields(asked, card)
    if asked.logprobs:
        translation.top_logprobs = asked.top_logprobs or 0
        fields |= {"logprobs": True, "top_logprobs": asked.top_logprobs or 1}  # llama-server gives none for 0
    if dialect.takes_own_fields:
        for key, value in _decode(body, dict[str, msgspec.Raw]).items():
            if key not in asked.__struct_encode_fields__ and fields.get(key) is None:
                fields[key] = value
    return translation, fields


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise BadRequest(f"the request does not fit Ollama's API: {str(error)[-300:]}") from None


def _chat(route: ApiRoute, asked: _Chat, card: ModelCard) -> tuple[Translation, Fields]:
    fields: Fields = {"messages": openai_messages(asked.messages)}
    if asked.tools:
        if card.takes_tools is False:
            raise BadRequest("this model does not support tools, as its chat template has no place for them")
        fields["tools"] = list(map(openai_tool, asked.tools))
    return Translation(route, openai.CHAT), fields


def _generate(route: ApiRoute, asked: _Generate) -> tuple[Translation, Fields]:
    if asked.template:
        raise BadRequest("template is not supported, as engines do not read Go's; send a raw prompt")
    prompt = text_in(asked.prompt, "prompt")
    if asked.raw or asked.suffix:
        # Editors send a system prompt with a suffix too, and Ollama's templates leave it out.
        for name in ("context", "images", "logprobs", *(["system"] if asked.raw else [])):
            if getattr(asked, name):
                mode = "raw mode" if asked.raw else "suffix"
                raise BadRequest(f"{mode} does not support {name}; leave one of the two out")
        # Left out, OpenAI's limit for a completion is 16 tokens.
        fields = {"prompt": prompt, "max_tokens": None} | ({"suffix": asked.suffix} if asked.suffix else {})
        return Translation(route, openai.COMPLETIONS, has_suffix=bool(asked.suffix)), fields
    earlier = context.unpack(asked.context or [])
    if asked.system:  # many templates take only one, at the start
        rest = [message for message in earlier if message["role"] != "system"]
        earlier = [{"role": "system", "content": asked.system}, *rest]
    messages = [*earlier, {"role": "user", "content": with_images(prompt, asked.images)}]
    history = [*earlier, {"role": "user", "content": prompt}]
    return Translation(route, openai.CHAT, history=context.bounded(history)), {"messages": messages}


def _embed(route: ApiRoute, asked: _Embed, dialect: Dialect) -> tuple[Translation, Fields]:
    check_loading_options(asked.options or Options())
    inputs = [asked.input] if isinstance(asked.input, str) else asked.input
    dimensions, truncates = max(asked.dimensions or 0, 0), asked.truncate is not False
    translation = Translation(
        route, openai.EMBEDDINGS, inputs=len(inputs), dimensions=dimensions, truncates=truncates
    )
    return translation, {"input": inputs, **dialect.truncation.get(truncates, {})}


def _check(asked: _Generation, dialect: Dialect, card: ModelCard) -> None:
    check_loading_options(asked.options or Options())
    if asked.think and card.thinks is False:
        raise BadRequest("this model does not support thinking; leave think out")
    if asked.render_only:
        raise BadRequest("_debug_render_only is not supported; leave it out")
    for name in ("truncate", "shift") if dialect.cuts_prompts else ():
        if getattr(asked, name) is False:
            raise BadRequest(f"{name} cannot be false, as this model's engine always cuts what is too long")


def _format_fields(asked: _Generation, dialect: Dialect, *, is_raw: bool) -> Fields:
    if asked.format in (None, ""):
        return {}
    if isinstance(asked.format, str) and asked.format != "json":
        raise BadRequest('format must be "json", or a JSON Schema as an object')
    if is_raw and dialect.raw_format is None:
        raise BadRequest("this model's engine does not support format with raw; leave one of the two out")
    schema = asked.format if asked.format and isinstance(asked.format, dict) else ANY_OBJECT
    if is_raw and dialect.raw_format == "json_schema":
        return {"json_schema": schema}
    return {"response_format": dialect.json_mode if schema is ANY_OBJECT else schema_format(schema)}


def _thinking_fields(asked: _Generation, card: ModelCard) -> Fields:
    if asked.think is None or card.thinks is False:
        return {}
    # Older engines pass a level only to the template.
    switch = thinking_switch(bool(asked.think))
    level = {"reasoning_effort": _LEVELS[asked.think]} if isinstance(asked.think, str) else {}
    return {"chat_template_kwargs": {**switch, **level}, **level}
