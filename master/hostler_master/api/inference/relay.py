"""The inference routes: finds the model in a request and relays the reply as it comes."""

import re
import time
from codecs import BOM_UTF8

import msgspec

from hostler_common.api_paths import (
    CHAT,
    COMPLETIONS,
    EMBEDDING_PATHS,
    KOBOLD_PATHS,
    KOBOLD_STREAM,
    OLLAMA_PATHS,
)
from hostler_common.apis.ollama import Intent
from hostler_common.errors import BadRequest
from hostler_common.rpc import route_pb2
from hostler_master.accounts.allowances import Admission
from hostler_master.accounts.token_meter import BodyMeter, StreamMeter
from hostler_master.api.inference.loads import send_load
from hostler_master.http.request import NDJSON, SSE, HttpRequest
from hostler_master.master import Master
from hostler_master.routing.dispatch import BACKEND_STATUS
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest

_FORWARDED_HEADERS = (b"accept", b"accept-language", b"user-agent", b"anthropic-version", b"anthropic-beta")
_PROMPT_PREFIX_BYTES = 2048
_PATHS_WITH_USAGE_OPTION = (CHAT, COMPLETIONS)
_ERROR_TYPE = re.compile(rb'"type": ?"([a-z_]{1,64})"')


class _Body(Intent):
    model: str | None = None
    stream: bool | None = None
    # OpenRouter and LiteLLM take further models to try in these.
    models: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    fallbacks: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    stream_options: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Message(msgspec.Struct):
    role: str = ""
    content: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Opening(msgspec.Struct, array_like=True):
    """The first messages of a list. The rest are skipped unbuilt."""

    first: _Message | None = None
    second: _Message | None = None
    third: _Message | None = None


_decode_body = msgspec.json.Decoder(_Body).decode
_decode_options = msgspec.json.Decoder(_StreamOptions | None).decode
_decode_opening = msgspec.json.Decoder(_Opening).decode


def _parse(body: bytes) -> _Body:
    try:
        return _decode_body(body)
    except ValueError as error:
        raise BadRequest(f"the body must be a JSON object that names a model: {error}") from error


def _wants_no_usage(body: _Body) -> bool:
    try:
        options = _decode_options(body.stream_options or b"null")
    except ValueError:
        return False  # the backend will make of them what it would have
    return not (options and options.include_usage)


def conversation_key(body: _Body) -> int | None:
    """The same for every turn of a conversation: its messages up to the user's first."""
    if body.prompt:
        return hash(bytes(memoryview(body.prompt)[:_PROMPT_PREFIX_BYTES]))
    try:
        opening = _decode_opening(body.messages or body.input)
    except ValueError:
        return None
    contents = []
    for message in (opening.first, opening.second, opening.third):
        if message is not None:
            contents.append(bytes(message.content))
            if message.role == "user":
                break
    return hash(tuple(contents))


class Inference:
    def __init__(self, master: Master) -> None:
        self._master = master
        self._limits = master.config.limits
        self._accounts = master.accounts
        self._resolver = master.resolver
        self._aliases = master.aliases
        self._dispatcher = master.dispatcher
        self._status = master.status

    async def __call__(self, http: HttpRequest) -> None:
        with self._accounts.admit(http.caller, spends_tokens=True) as admission:
            job, parsed = await self._read_job(http)
            http.watch(self._limits.inference_timeout)
            if http.path in OLLAMA_PATHS and parsed.is_empty(http.path):
                node_request, reply = await send_load(self._master, job, unloads=parsed.unloads(http.path))
            else:
                node_request, reply = await self._dispatcher.send(job)
            with node_request:
                if http.stream_type is not None and reply.status == 200:
                    http.record.first_token_seconds = time.monotonic() - http.record.began
                http.stream_type = None
                # Keepalives may have promised a stream, and the backend have answered with something else.
                is_unpromised = http.status and not reply.content_type.encode().startswith(http.content_type)
                if reply.status >= 400 or is_unpromised:
                    await self._relay_error(http, job, node_request, reply)
                else:
                    await _relay(http, job, node_request, reply, admission)

    async def _read_job(self, http: HttpRequest) -> tuple[Job, _Body]:
        body = await http.read_body(self._limits.inference_bytes, "max_inference_body_mb")
        body = body.removeprefix(BOM_UTF8)
        parsed = await http.parse(body, _parse)
        if http.caller.grant.models and (parsed.models or parsed.fallbacks):
            raise BadRequest(
                "this key is held to some models, so a request names one; remove `models` and `fallbacks`"
            )
        public_id = parsed.model or self._model_elsewhere(http)
        request = route_pb2.Request(
            operation=route_pb2.INFER,
            public_id=public_id,
            path=http.path,
            names_model=bool(parsed.model),
        )
        for header in _FORWARDED_HEADERS:
            if (value := http.headers.get(header)) and value.isascii():
                request.headers[header.decode()] = value.decode()
        if parsed.stream and http.path in _PATHS_WITH_USAGE_OPTION:
            request.may_ask_for_usage = _wants_no_usage(parsed)
        if parsed.keep_alive:
            request.is_from_admin = "admin" in http.caller.rights
        name = self._aliases.untagged(public_id)
        job = Job(http.record, request, body, http.caller, self._aliases.models_of(name, http.caller), name)
        if self._resolver.has_several_replicas(job.model) and http.path not in EMBEDDING_PATHS:
            job.conversation = conversation_key(parsed)
        http.stream_type = _stream_type(http.path, parsed.stream)
        return job, parsed

    async def _relay_error(
        self, http: HttpRequest, job: Job, node_request: NodeRequest, reply: route_pb2.Reply
    ) -> None:
        body = await node_request.read_all(self._limits.inference_bytes)
        if reply.status >= 400:
            http.record.error, http.record.message = BACKEND_STATUS, _backend_error(reply.status, body)
        else:  # such as the one object that answers a slow load, which becomes the stream's only line
            meter = BodyMeter(http.path)
            meter.feed(body, end=True)
            _note_tokens(job, meter)
        if http.status:
            await http.end_with_error(body)
        else:
            await http.respond(reply.status, body, reply.content_type.encode())

    def _model_elsewhere(self, http: HttpRequest) -> str:
        header = http.headers.get(b"x-tensors-model", b"").decode(errors="replace")
        if named := dict(http.query()).get("model") or header:
            return named
        # KoboldAI clients have no field for a model.
        if http.path in KOBOLD_PATHS | EMBEDDING_PATHS:
            capability = "embedding" if http.path in EMBEDDING_PATHS else "completion"
            if only := self._status.default_model(capability, http.caller):
                return only
        raise BadRequest(
            'name a model: "model" in the body, ?model= or X-Tensors-Model; GET /v1/models lists them'
        )


async def _relay(
    http: HttpRequest, job: Job, node_request: NodeRequest, reply: route_pb2.Reply, admission: Admission
) -> None:
    """Only the reply that the client gets is metered, however it ends, so a retry never counts twice."""
    content_type = reply.content_type.encode()
    is_stream = content_type.startswith((SSE, NDJSON))
    meter = (
        StreamMeter(http.path, hides_usage=job.request.may_ask_for_usage)
        if is_stream
        else BodyMeter(http.path)
    )
    try:
        while True:
            data = await node_request.read()
            is_last = node_request.is_complete
            data = meter.feed(data, end=is_last)
            if data.endswith(b"[DONE]\n\n"):
                http.has_sent_last_event = True
            if is_last or http.has_sent_last_event:
                admission.release()  # a client that has read this may send its next request at once
            if not http.status:
                if is_last and not is_stream:
                    await http.respond(reply.status, data, content_type)
                    return
                await http.start(reply.status, content_type)
            await http.write(data, end=is_last)
            if is_last:
                return
    finally:
        _note_tokens(job, meter)


def _note_tokens(job: Job, meter: BodyMeter | StreamMeter) -> None:
    record = job.record
    record.prompt_tokens, record.completion_tokens, record.tokens_are_estimated = meter.tokens(
        bytes(job.body)
    )


def _backend_error(status: int, body: bytes) -> str:
    """Only the error's type, as a backend's message may quote the prompt."""
    kind = _ERROR_TYPE.search(body, max(len(body) - 4096, 0))
    return f"the backend answered {status}" + (f" ({kind[1].decode()})" if kind else "")


def _stream_type(path: str, asked: bool | None) -> bytes | None:
    if path in OLLAMA_PATHS:
        return NDJSON if asked is not False and path not in EMBEDDING_PATHS else None
    return SSE if asked or path == KOBOLD_STREAM else None
