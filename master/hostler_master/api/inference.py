"""The inference routes: finds the model in a request and relays the reply as it comes."""

import time
from codecs import BOM_UTF8

import msgspec

from hostler_common import route_pb2
from hostler_common.api_paths import EMBEDDING_PATHS, KOBOLD_PATHS, KOBOLD_STREAM, OLLAMA_PATHS
from hostler_common.errors import BadRequest
from hostler_master.http.request import NDJSON, SSE, HttpRequest
from hostler_master.master import Master
from hostler_master.routing.dispatch import BACKEND_STATUS
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest

_FORWARDED_HEADERS = (b"accept", b"accept-language", b"user-agent", b"anthropic-version", b"anthropic-beta")
_PROMPT_PREFIX_BYTES = 2048


class _Body(msgspec.Struct):
    model: str | None = None
    stream: bool | None = None
    messages: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    input: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    prompt: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Message(msgspec.Struct):
    role: str = ""
    content: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class _Opening(msgspec.Struct, array_like=True):
    """The first messages of a list. The rest are skipped unbuilt."""

    first: _Message | None = None
    second: _Message | None = None
    third: _Message | None = None


_decode_body = msgspec.json.Decoder(_Body).decode
_decode_opening = msgspec.json.Decoder(_Opening).decode


def _parse(body: bytes) -> _Body:
    try:
        return _decode_body(body)
    except ValueError as error:
        raise BadRequest(f"the body must be a JSON object that names a model: {error}") from error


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
        self._limits = master.config.limits
        self._resolver = master.resolver
        self._dispatcher = master.dispatcher
        self._status = master.status

    async def __call__(self, http: HttpRequest) -> None:
        body = await http.read_body(self._limits.inference_bytes, "max_inference_body_mb")
        body = body.removeprefix(BOM_UTF8)
        parsed = await http.parse(body, _parse)
        public_id = parsed.model or self._model_elsewhere(http)
        request = route_pb2.Request(
            operation=route_pb2.INFER,
            public_id=public_id,
            path=http.path,
            names_model=bool(parsed.model),
        )
        for name in _FORWARDED_HEADERS:
            if (value := http.headers.get(name)) and value.isascii():
                request.headers[name.decode()] = value.decode()
        job = Job(http.record, request, body)
        if self._resolver.has_several_replicas(public_id) and http.path not in EMBEDDING_PATHS:
            job.conversation = conversation_key(parsed)
        http.stream_type = _stream_type(http.path, parsed.stream)
        http.watch(self._limits.inference_timeout)
        node_request, reply = await self._dispatcher.send(job)
        with node_request:
            if http.stream_type is not None and reply.status == 200:
                http.record.first_token_seconds = time.monotonic() - http.record.began
            http.stream_type = None
            await self._relay(http, node_request, reply)

    async def _relay(self, http: HttpRequest, node_request: NodeRequest, reply: route_pb2.Reply) -> None:
        content_type = reply.content_type.encode()
        if reply.status >= 400:
            http.record.error = BACKEND_STATUS
        if http.status and not content_type.startswith(http.content_type):
            # Keepalives have promised a stream, and the backend has answered with something else.
            await http.end_with_error(await node_request.read_all(self._limits.inference_bytes))
            return
        data = await node_request.read()
        if not http.status:
            if node_request.is_complete and not content_type.startswith((SSE, NDJSON)):
                await http.respond(reply.status, data, content_type)
                return
            await http.start(reply.status, content_type)
        while not node_request.is_complete:
            await http.write(data)
            data = await node_request.read()
        await http.write(data, end=True)

    def _model_elsewhere(self, http: HttpRequest) -> str:
        header = http.headers.get(b"x-tensors-model", b"").decode(errors="replace")
        if named := dict(http.query()).get("model") or header:
            return named
        # KoboldAI clients have no field for a model.
        if http.path in KOBOLD_PATHS | EMBEDDING_PATHS:
            capability = "embedding" if http.path in EMBEDDING_PATHS else "completion"
            if only := self._status.default_model(capability):
                return only
        raise BadRequest(
            'name a model: "model" in the body, ?model= or X-Tensors-Model; GET /v1/models lists them'
        )


def _stream_type(path: str, asked: bool | None) -> bytes | None:
    if path in OLLAMA_PATHS:
        return NDJSON if asked is not False and path not in EMBEDDING_PATHS else None
    return SSE if asked or path == KOBOLD_STREAM else None
