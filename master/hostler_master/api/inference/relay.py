"""Finds the model in an inference request, and relays the reply as it comes."""

import asyncio
import re
import time
from codecs import BOM_UTF8
from dataclasses import dataclass
from functools import partial

from hostler_common.apis import openai
from hostler_common.apis.base import JSON, NDJSON, SSE, Api, ApiRoute, RequestFields, Task
from hostler_common.apis.registry import APIS
from hostler_common.apis.token_estimate import BYTES_PER_TOKEN, estimate_tokens
from hostler_common.apis.token_meter import BodyMeter, Tokens, meter_for
from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, BadRequest
from hostler_common.exact_json import first_byte
from hostler_common.json_depth import require_few_values
from hostler_common.rpc import route_pb2
from hostler_common.tasks import in_thread_if_large
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.rate_limiter import Admission
from hostler_master.api.inference.loads import send_load
from hostler_master.api.inference.responses import Turn
from hostler_master.fleet.prefix_index import SizedPrompt
from hostler_master.http.request import UNBUFFERED, HttpRequest
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.dispatch import BACKEND_STATUS, Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest
from hostler_master.routing.resolver import Resolver
from hostler_master.status.cluster_status import ClusterStatus

# They are forwarded on every route, as a server may take one API's headers on another's routes.
_FORWARDED_HEADERS = [b"accept", b"accept-language", b"user-agent"]
_FORWARDED_HEADERS += [name.encode() for api in APIS for name in api.request_headers]
# A prompt may be a list of tokens, whose numbers are not built.
_bound_values = partial(require_few_values, with_numbers=False)
_MAY_HAVE_IMAGES_BYTES = 128 * 1024
_ERROR_TYPE = re.compile(rb'"type": ?"([A-Za-z_ ]{1,64})"')


@dataclass
class InferenceRoutes:
    limits: Limits
    accounts: Accounts
    resolver: Resolver
    aliases: Aliases
    dispatcher: Dispatcher
    status: ClusterStatus

    async def serve(self, api: Api, route: ApiRoute, http: HttpRequest) -> None:
        with self.accounts.admit(
            http.caller, spends_tokens=True, only_counts=route.task is None
        ) as admission:
            job, fields = await self._read_job(api, route, http)
            turn = await self._begin_turn(api, route, http, job, fields) if route.takes_history else None
            http.watch(self.limits.inference_timeout)
            try:
                await self._answer(api, route, http, job, fields, admission, turn)
            finally:
                if http.record.attempts and (spent := http.record.attempts[-1].spent) is not None:
                    _note_tokens(job, spent)

    async def _answer(
        self,
        api: Api,
        route: ApiRoute,
        http: HttpRequest,
        job: Job,
        fields: RequestFields,
        admission: Admission,
        turn: Turn | None,
    ) -> None:
        if api.only_loads(route, fields):
            sending = send_load(self.dispatcher, self.resolver, job, unloads=api.unloads(route, fields))
        else:
            sending = self._send(route, job)
        node_request, reply = await sending
        with node_request:
            if http.stream_type is not None and reply.status == 200:
                http.record.first_token_seconds = time.monotonic() - http.record.began
            http.stream_type = None
            # Keepalives may have promised a stream, and the backend have answered with something else.
            is_unpromised = http.status and not reply.content_type.startswith(http.content_type)
            if reply.status >= 400 or is_unpromised:
                await self._relay_error(http, route, job, node_request, reply)
            else:
                await _relay(http, api, route, job, node_request, reply, admission, turn)

    async def _send(self, route: ApiRoute, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        """Counts the prompt of a request that is given up while the engine works on it."""
        try:
            return await self.dispatcher.send(job)
        except asyncio.CancelledError:
            attempts = job.record.attempts
            if route.usage and attempts and attempts[-1].was_sent and not attempts[-1].error:
                _note_tokens(job, Tokens(estimate_tokens(bytes(job.body)), is_estimate=True))
            raise

    async def _read_job(self, api: Api, route: ApiRoute, http: HttpRequest) -> tuple[Job, RequestFields]:
        body = await http.read_body(self.limits.inference_bytes, "max_inference_body_mb")
        request = route_pb2.Request()
        infer = request.infer
        infer.path = route.path
        if route.is_json:  # Its Content-Type is ignored, so that a plain `curl -d` works.
            body = body.removeprefix(BOM_UTF8)
            fields = await _parse(http, api, route, body)
        else:
            infer.content_type = _header(http, b"content-type") or "application/octet-stream"
            fields = await in_thread_if_large(
                partial(api.read_request, route, body, infer.content_type), len(body)
            )
        if http.caller.models and (fields.models or fields.fallbacks):
            raise BadRequest(
                "this key is held to some models, so a request names one; remove `models` and `fallbacks`"
            )
        request.public_id = public_id = fields.model or self._model_outside_body(route, http)
        infer.names_model, infer.is_from_admin = bool(fields.model), "admin" in http.caller.rights
        infer.owner = http.caller.owner
        for name in _FORWARDED_HEADERS:
            if name in http.headers and (value := _header(http, name)):
                infer.headers[name.decode()] = value
        if fields.stream and route.has_usage_option:
            at_end, in_each_event = fields.asks_for_usage()
            infer.may_ask_for_usage, infer.may_add_running_usage = not at_end, not in_each_event
        if route.batch is not None and fields.may_be_batch(route.batch):
            infer.may_be_batch, infer.concurrency = True, min(http.caller.permissions.concurrency or 0, 2**31)
        model = self.aliases.untagged(public_id)
        job = Job(http.record, request, body, http.caller, self.aliases.models_of(model, http.caller), model)
        await self._read_prompt(api, route, job, fields)
        http.stream_type = api.stream_type if api.streams(route, fields) else None
        return job, fields

    async def _read_prompt(self, api: Api, route: ApiRoute, job: Job, fields: RequestFields) -> None:
        if route.task is Task.COMPLETION and (pool := self.resolver.pool_with_a_choice(job.model)):
            scope = "" if pool.shares_cache else job.caller.owner
            job.prompt = await in_thread_if_large(
                partial(_sized_prompt, api, fields, scope, job.body), len(job.body)
            )

    async def _begin_turn(
        self, api: Api, route: ApiRoute, http: HttpRequest, job: Job, fields: RequestFields
    ) -> Turn | None:
        """Gives the job any history that it names. Returns what is to store its reply, if that is wanted."""
        turn = await Turn.begin(self.accounts.responses, http.caller.owner, fields)
        if turn.previous is not None:
            job.body = body = await turn.with_history(http, bytes(job.body), self.limits.inference_bytes)
            await self._read_prompt(api, route, job, await _parse(http, api, route, body))
        return turn if route.is_stored and first_byte(fields.store) != b"f" else None

    async def _relay_error(
        self, http: HttpRequest, route: ApiRoute, job: Job, node_request: NodeRequest, reply: route_pb2.Reply
    ) -> None:
        body = await node_request.read_all(self.limits.inference_bytes)
        if reply.status >= 400:
            http.record.error = BACKEND_STATUS
            http.record.message = f"the backend answered {reply.status}{_error_type(body)}"
        else:  # such as the one object that answers a slow load, which becomes the stream's only line
            meter = BodyMeter(route.usage)
            meter.feed(body, end=True)
            _note_tokens(job, meter.tokens(bytes(job.body)))
        if http.status:
            await http.end_with_error(reply.status, body)
        else:
            await http.respond(reply.status, body, reply.content_type, _reply_headers(reply))

    def _model_outside_body(self, route: ApiRoute, http: HttpRequest) -> str:
        header = http.headers.get(b"x-tensors-model", b"").decode(errors="replace")
        if named := dict(http.query()).get("model") or header:
            return named
        task = route.task or Task.COMPLETION
        if route.model_is_optional and (only := self.status.default_model(task, http.caller)):
            return only
        raise BadRequest(
            f'name a model: "model" in the body, ?model= or X-Tensors-Model; GET {openai.MODELS} lists them'
        )


async def _relay(
    http: HttpRequest,
    api: Api,
    route: ApiRoute,
    job: Job,
    node_request: NodeRequest,
    reply: route_pb2.Reply,
    admission: Admission,
    turn: Turn | None,
) -> None:
    """Relays and meters the reply that the client gets, so that a retry never counts twice."""
    content_type = reply.content_type
    is_stream = content_type.startswith((SSE, NDJSON))
    hides_usage = job.request.infer.may_ask_for_usage
    meter = meter_for(route.usage, content_type, reply.running_counts, hides_usage=hides_usage)
    before_last = last = b""  # An error is the last event, or has only the stream's end after it.
    try:
        while True:
            data = await (
                node_request.read()
                if is_stream or turn is None
                else node_request.read_all(http.limits.inference_bytes)
            )
            is_last = node_request.is_complete
            data = meter.feed(data, end=is_last)
            if turn is not None:
                await (turn.keep_if_last(data) if is_stream else turn.keep_body(data))
            if is_stream and data:
                before_last, last = last, data
            if data.endswith(openai.STREAM_END):
                http.has_sent_last_event = True
            if is_last or http.has_sent_last_event:
                admission.release()  # a client that has read this may send its next request at once
            if not http.status:
                if is_last and not is_stream:
                    await http.respond(reply.status, data, content_type, _reply_headers(reply))
                    return
                await http.start(reply.status, content_type, UNBUFFERED + _reply_headers(reply))
            await http.write(data, end=is_last)
            if is_last:
                return
    finally:
        _note_tokens(job, meter.tokens(bytes(job.body)))
        if api.has_failure(ending := before_last + last):
            http.failed_status, http.record.error = BackendFailed.status, BACKEND_STATUS
            http.record.message = f"the backend ended its stream with an error{_error_type(ending)}"


async def _parse(http: HttpRequest, api: Api, route: ApiRoute, body: bytes) -> RequestFields:
    read = partial(api.read_request, route, content_type=JSON)
    return await http.parse(body, read, _bound_values, checks_depth=not api.is_rewritten)


def _sized_prompt(api: Api, fields: RequestFields, scope: str, body: bytes | memoryview) -> SizedPrompt:
    # Only a large body can have so much in images that it matters.
    is_large = len(body) > _MAY_HAVE_IMAGES_BYTES
    tokens_per_byte = estimate_tokens(bytes(body)) / len(body) if is_large else 1 / BYTES_PER_TOKEN
    return SizedPrompt(api.prefixes(fields, scope), tokens_per_byte)


def _header(http: HttpRequest, name: bytes) -> str:
    value = http.headers.get(name, b"")
    return value.decode() if value.isascii() else ""


def _reply_headers(reply: route_pb2.Reply) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in reply.headers.items()] if reply.headers else []


def _note_tokens(job: Job, tokens: Tokens) -> None:
    record = job.record
    record.prompt_tokens, record.completion_tokens, record.tokens_are_estimated = tokens


def _error_type(body: bytes) -> str:
    """Describes an error by its type alone, as a backend's message may quote the prompt."""
    kinds = _ERROR_TYPE.findall(body, max(len(body) - 4096, 0))
    return f" ({kinds[-1].decode()})" if kinds else ""
