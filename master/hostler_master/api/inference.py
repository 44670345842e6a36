"""The inference routes: finds the model in a request and relays the reply as it comes."""

import time
from codecs import BOM_UTF8

import msgspec

from hostler_common import route_pb2
from hostler_common.api_paths import EMBEDDING_PATHS, KOBOLD_PATHS, KOBOLD_STREAM, OLLAMA_PATHS
from hostler_common.config import Limits
from hostler_common.errors import BadRequest
from hostler_master.http.client import NDJSON, SSE, Client
from hostler_master.routing.dispatch import Dispatcher, Job
from hostler_master.routing.forwarded import Forwarded
from hostler_master.status.listings import Listings
from hostler_master.status.metrics import Metrics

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
    def __init__(self, limits: Limits, dispatcher: Dispatcher, listings: Listings, metrics: Metrics) -> None:
        self._limits = limits
        self._dispatcher = dispatcher
        self._listings = listings
        self._metrics = metrics

    async def __call__(self, client: Client) -> None:
        body = await client.read_body(self._limits.inference_bytes, "max_inference_body_mb")
        body = body.removeprefix(BOM_UTF8)
        parsed = await client.parse(body, _parse)
        public_id = parsed.model or self._model_elsewhere(client)
        request = route_pb2.Request(
            operation=route_pb2.INFER,
            request_id=client.request_id,
            public_id=public_id,
            path=client.path,
            names_model=bool(parsed.model),
        )
        for name in _FORWARDED_HEADERS:
            if (value := client.headers.get(name)) and value.isascii():
                request.headers[name.decode()] = value.decode()
        job = client.job = Job(request, body)
        if self._dispatcher.has_choice(public_id) and client.path not in EMBEDDING_PATHS:
            job.conversation = conversation_key(parsed)
        client.stream_type = _stream_type(client.path, parsed.stream)
        client.watch(self._limits.inference_timeout)
        forwarded, reply = await self._dispatcher.send(job)
        with forwarded:
            if client.stream_type is not None and reply.status == 200:
                self._metrics.first_token(job, time.monotonic() - client.began)
            client.stream_type = None
            await self._relay(client, forwarded, reply)

    async def _relay(self, client: Client, forwarded: Forwarded, reply: route_pb2.Reply) -> None:
        content_type = reply.content_type.encode()
        if reply.status >= 400:
            client.error_code = "backend_status"
        if client.status and not content_type.startswith(client.content_type):
            # Keepalives have promised a stream, and the backend has answered with something else.
            await client.end_with_error(await forwarded.read_all(self._limits.inference_bytes))
            return
        data = await forwarded.read()
        if not client.status:
            if forwarded.is_complete and not content_type.startswith((SSE, NDJSON)):
                await client.respond(reply.status, data, content_type)
                return
            await client.start(reply.status, content_type)
        while not forwarded.is_complete:
            await client.write(data)
            data = await forwarded.read()
        await client.write(data, end=True)

    def _model_elsewhere(self, client: Client) -> str:
        header = client.headers.get(b"x-tensors-model", b"").decode(errors="replace")
        if named := dict(client.query()).get("model") or header:
            return named
        # KoboldAI clients have no field for a model.
        if client.path in KOBOLD_PATHS | EMBEDDING_PATHS:
            capability = "embedding" if client.path in EMBEDDING_PATHS else "completion"
            if only := self._listings.obvious_model(capability):
                return only
        raise BadRequest(
            'name a model: "model" in the body, ?model= or X-Tensors-Model; GET /v1/models lists them'
        )


def _stream_type(path: str, asked: bool | None) -> bytes | None:
    if path in OLLAMA_PATHS:
        return NDJSON if asked is not False and path not in EMBEDDING_PATHS else None
    return SSE if asked or path == KOBOLD_STREAM else None
