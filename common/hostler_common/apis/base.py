"""The seam for client APIs: what an API says about its requests, usage and errors. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

import msgspec

from hostler_common.apis.prefixes import Prefixes, read_prefixes
from hostler_common.errors import BadRequest, QuotaSpent, RequestError
from hostler_common.exact_json import first_byte
from hostler_common.json_depth import too_deep

JSON = "application/json"
SSE = "text/event-stream"
NDJSON = "application/x-ndjson"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Task(StrEnum):
    """What a route asks of a model. Listings show these as a model's capabilities."""

    COMPLETION = "completion"
    EMBEDDING = "embedding"
    RERANK = "rerank"


@dataclass(frozen=True, eq=False)
class UsageFormat:
    """The JSON fields in which a route's replies report token counts."""

    prompt: tuple[bytes, ...]  # These add up to the prompt's tokens.
    completion: bytes | None = None  # It is None where nothing is generated.
    token_event: bytes = b""  # It stands once in each streamed event that carries a token.
    per_choice: "UsageFormat | None" = None  # Some engines stream these in place of the totals.
    choice_end: re.Pattern[bytes] | None = None  # It matches the event that has a choice's final counts.
    usage_event: re.Pattern[bytes] | None = None  # It matches an event that has nothing but the totals.
    nothing_ran: re.Pattern[bytes] | None = None  # It matches a reply that has no counts, and used no token.

    @property
    def fields(self) -> tuple[bytes, ...]:
        return (*self.prompt, self.completion) if self.completion else self.prompt


@dataclass(frozen=True, eq=False)
class BatchFormat:
    """How a request holds several pieces of work, which the node gives to the engine in parts."""

    inputs: tuple[str, ...]  # The first of these members that a request has may be a list.
    results: str  # This member of the reply lists what came of each.
    per_part: int = 1
    has_choices: bool = False  # It takes `n`.
    is_ranked: bool = False  # Its results are sorted by their score, and cut at `top_n`.


@dataclass(frozen=True, eq=False)
class ApiRoute:
    """One POST route that is relayed to a model."""

    path: str
    task: Task | None  # It is None for a route that only counts tokens, which any model can do.
    usage: UsageFormat | None
    is_json: bool = True  # Any other body is relayed untouched, with the client's own Content-Type.
    always_streams: bool = False
    model_is_optional: bool = False  # Without one, a request gets the only model that fits.
    takes_prompt: bool = False  # It has a bare `prompt`, and no messages.
    takes_template_kwargs: bool = False
    max_tokens_is_a_cap: bool = False  # One that is longer than the context is no error.
    takes_history: bool = False  # A request may go on from a stored reply.
    is_stored: bool = False  # Its replies are stored, unless the request says otherwise.
    has_usage_option: bool = False  # A stream reports usage only if `stream_options` asks for it.
    batch: BatchFormat | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_decode_options = msgspec.json.Decoder(_StreamOptions | None).decode


class RequestFields(msgspec.Struct):
    """The fields that routing needs. The rest of a body is never decoded."""

    model: str | None = None
    stream: bool | None = None
    stream_options: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()
    keep_alive: msgspec.Raw = msgspec.Raw()
    timings_per_token: msgspec.Raw = msgspec.Raw()
    n: msgspec.Raw = msgspec.Raw()
    documents: msgspec.Raw = msgspec.Raw()
    # llama-server also takes these, for `n`, `documents` and `input`.
    n_cmpl: msgspec.Raw = msgspec.Raw()
    texts: msgspec.Raw = msgspec.Raw()
    content: msgspec.Raw = msgspec.Raw()
    # OpenRouter and LiteLLM take further models to try in these.
    models: msgspec.Raw = msgspec.Raw()
    fallbacks: msgspec.Raw = msgspec.Raw()
    store: msgspec.Raw = msgspec.Raw()
    previous_response_id: msgspec.Raw = msgspec.Raw()
    # These come before the messages in a prompt.
    tools: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    input_extra: msgspec.Raw = msgspec.Raw()
    input_prefix: msgspec.Raw = msgspec.Raw()
    # Requests that differ in these cannot use one another's cache.
    cache_salt: msgspec.Raw = msgspec.Raw()
    lora: msgspec.Raw = msgspec.Raw()

    def asks_for_usage(self) -> tuple[bool, bool]:
        """Returns whether the client wants usage at the end of its stream, and whether in each event.

        Malformed options count as asking, so that they reach the engine as they were sent.
        """
        try:
            options = _decode_options(self.stream_options or b"null")
        except ValueError:
            return True, True
        has_timings = first_byte(self.timings_per_token) == b"t"
        in_each_event = bool(options and options.continuous_usage_stats) or has_timings
        return bool(options and options.include_usage), in_each_event

    def may_be_batch(self, batch: BatchFormat) -> bool:
        has_list = any(first_byte(getattr(self, name)) == b"[" for name in batch.inputs)
        return has_list or (batch.has_choices and bool(self.n or self.n_cmpl))


_decode_fields = msgspec.json.Decoder(RequestFields).decode


class Api:
    """One client API. The defaults follow OpenAI's conventions, which most of the others copy."""

    title: ClassVar[str]  # Messages name it so.
    routes: ClassVar[Sequence[ApiRoute]] = ()
    absent: ClassVar[Mapping[str, str]] = {}  # For each path that its clients expect and we lack, the reason.
    request_headers: ClassVar[Sequence[str]] = ()  # The client's headers of these names reach the engine.
    reply_headers: ClassVar[Sequence[str]] = ()  # The engine's headers of these names reach the client.
    stream_type: ClassVar[str] = SSE
    # Some engines' streams have no framing, so only the last event tells an end from a crash.
    last_event: ClassVar[re.Pattern[bytes]] = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
    # An engine ends a stream that has failed with a line like this, and the status stays 200.
    failure_event: ClassVar[re.Pattern[bytes]] = re.compile(
        rb"(event: ?(error|response\.failed)\b|error:"
        rb'|(data: ?| *)\{ ?"(error": ?(?! |null)|object": ?"error"))'
    )
    model_envelope: ClassVar[str] = ""  # An event's member that has a `model` of its own.
    # The node writes each message anew. It checks depth and media in the few parts that it keeps, which is
    # far quicker than a search of the whole body.
    is_rewritten: ClassVar[bool] = False
    request_id_headers: ClassVar[Sequence[bytes]] = (b"x-request-id",)

    def owns(self, path: str) -> bool:
        """Returns whether errors on this path have its shape, even if the path is no route."""
        return any(path == route.path for route in self.routes)

    def read_request(self, route: ApiRoute, body: bytes, content_type: str) -> RequestFields:
        """Returns the fields of a request that routing needs. Raises BadRequest."""
        try:
            return _decode_fields(body) if route.is_json else RequestFields()
        except RecursionError:
            raise too_deep() from None
        except ValueError as error:
            raise BadRequest(f"the body must be a JSON object that names a model: {error}") from error

    def prefixes(self, fields: RequestFields, scope: str) -> Prefixes:
        """Returns the prefixes of a request's prompt. `scope` tells apart those who may not share a cache."""
        preamble = (fields.tools, self.system_prompt(fields), fields.instructions, fields.input_extra)
        turns = fields.messages or fields.input or fields.input_prefix or fields.prompt
        return read_prefixes(scope, preamble, turns)

    def system_prompt(self, fields: RequestFields) -> msgspec.Raw:
        return fields.system

    def streams(self, route: ApiRoute, fields: RequestFields) -> bool:
        return bool(fields.stream) or route.always_streams

    def only_loads(self, route: ApiRoute, fields: RequestFields) -> bool:
        """Returns whether the request has nothing to answer, and so only loads or unloads its model."""
        return False

    def unloads(self, route: ApiRoute, fields: RequestFields) -> bool:
        return False

    def error(self, error: RequestError, request_id: msgspec.Raw) -> dict[str, Any]:
        """Returns the body for one of our own errors. `request_id` is for an API whose requests have one."""
        kind = _ERROR_TYPES.get(
            error.status, "invalid_request_error" if error.status < 500 else "backend_error"
        )
        kind = error.code if isinstance(error, QuotaSpent) else kind
        return {"error": {"message": error.for_caller, "type": kind, "code": error.code}}

    def has_failure(self, lines: bytes) -> bool:
        return any(map(self.failure_event.match, lines.split(b"\n")))

    def engine_error(self, error: Any, status: int, program: str) -> Any:
        """Returns an engine's decoded error in the shape that this API's clients read."""
        if isinstance(error, dict) and error.get("object") == "error" and "message" in error:  # as SGLang's
            return {"error": {key: value for key, value in error.items() if key != "object"}}
        if not (isinstance(error, dict) and "detail" in error):
            return error
        detail = error["detail"] if isinstance(error["detail"], dict) else {"msg": error["detail"]}
        kind = detail.get("type", "backend_error")
        return {"error": {"message": detail.get("msg"), "type": kind, "code": status}}

    def error_event(self, body: bytes, *, is_sse: bool, sent: bytes = b"") -> bytes:
        """Frames an error body as the end of a stream whose status has already been sent.

        `sent` has the first and the last bytes of the stream so far.
        """
        line = body.replace(b"\n", b"").replace(b"\r", b"")
        return b"data: " + line + b"\n\n" if is_sse else line + b"\n"


def named_event(event: Mapping[str, Any]) -> bytes:
    """Frames an event for a stream in which each has its `type` as its name."""
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), msgspec.json.encode(event))


def message_in(error: Any, status: int, program: str) -> str:
    """Returns the message of an engine's decoded error. Engines nest it in different ways."""
    while isinstance(error, dict):
        error = next((error[key] for key in ("message", "msg", "error", "detail") if error.get(key)), "")
    message = error if isinstance(error, str) else msgspec.json.encode(error).decode()
    return message or f"{program} answered {status}"
