"""`/router/mcp` and the routes under `/router/v1/tools`. The node does the work; these only forward."""

from codecs import BOM_UTF8
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import msgspec

from hostler_common.apis import mcp
from hostler_common.apis.base import NDJSON
from hostler_common.apis.mcp import METHODS, NULL_ID
from hostler_common.config.settings import Config
from hostler_common.errors import (
    BackendFailed,
    BadRequest,
    Cancelled,
    Phase,
    QueueFull,
    RequestError,
    RpcError,
    SetupNeeded,
)
from hostler_common.rpc import route_pb2
from hostler_common.rpc.operations import set_tool_filter, tool_client
from hostler_common.rpc.selection import SEARCH_TOOL, Feedback, Selection
from hostler_master.accounts.accounts import Accounts
from hostler_master.api.mcp import cancelling, envelope, progress, results
from hostler_master.api.mcp.capabilities import capabilities_of, serves_only_tools
from hostler_master.api.mcp.envelope import Envelope, RpcMessage
from hostler_master.api.mcp.once import call_once
from hostler_master.api.mcp.personal import send_as_owner
from hostler_master.http import idempotency_key
from hostler_master.http.request import HttpRequest
from hostler_master.http.site import site_of
from hostler_master.learning.learning import Learning
from hostler_master.oauth.credentials import Credentials
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.record import message_of
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes

T = TypeVar("T")

SELECT_PATH = "/router/v1/tools/select"
FEEDBACK_PATH = "/router/v1/tools/feedback"

_FORWARDED_METHODS = {"tools/list", "tools/call", *METHODS}
_CANCELLED = msgspec.json.encode(RpcError(RpcError.CANCELLED, "Request cancelled").as_object())


@dataclass(slots=True)
class _Target:
    model: str = ""
    mode: str = ""
    affinity: str = ""
    always_visible: list[str] = field(default_factory=list)


def _target(http: HttpRequest) -> _Target:
    target = _Target(mcp.model_in(http.path))
    for name, value in http.query():
        if name == "always_visible":
            target.always_visible += [part.strip() for part in value.split(",") if part.strip()]
        elif name in ("model", "mode", "affinity"):
            if getattr(target, name):
                raise BadRequest(f"{name} appears twice in the URL; keep one")
            setattr(target, name, value)
    target.mode = target.mode.lower()
    if target.mode not in ("", "all", "search"):
        raise BadRequest("mode must be search, or left out for the whole catalog")
    return target


def _parser_of(shape: type[T], fields: str) -> Callable[[bytes], T]:
    def parse(body: bytes) -> T:
        try:
            return msgspec.json.decode(body, type=shape)
        except ValueError as error:
            raise BadRequest(f"the body must be {{{fields}}}: {error}") from error

    return parse


_parse_selection = _parser_of(Selection, "model, query, history?, max_tools?, ...")
_parse_feedback = _parser_of(Feedback, "model, query, tools")


def _note_tool(http: HttpRequest, message: RpcMessage) -> None:
    """Records the tool that the client asked for, when the node has not named one."""
    if message.method == "tools/call":
        http.record.note_tool(message.tool)


@dataclass
class ToolRoutes:
    config: Config
    accounts: Accounts
    aliases: Aliases
    resolver: Resolver
    homes: ToolHomes
    dispatcher: Dispatcher
    learning: Learning
    credentials: Credentials

    def __post_init__(self) -> None:
        self.limits = self.config.limits

    @property
    def _deadline(self) -> float:
        """The node enforces each of these limits. Their sum is a backstop, in case it fails to."""
        limits = self.limits
        # A cold start may take six times `tool_start_timeout`, and a resent call waits for two restarts.
        return limits.queue_timeout + 2 * limits.tool_timeout + 8 * limits.tool_start_timeout + 10

    async def mcp(self, http: HttpRequest) -> None:
        target = _target(http)
        if not target.model:
            raise BadRequest(f"name a model in the URL: {mcp.PATH}/ID or {mcp.PATH}?model=ID")
        decoded = await http.parse(await self._read(http), envelope.decode, envelope.bound_values)
        http.watch(self._deadline)
        if not isinstance(decoded, list):
            http.rpc_id = envelope.usable_id(decoded) or NULL_ID
        target.model = self.aliases.first(target.model, http.caller)
        if isinstance(decoded, list):
            status, body = await self._answer_batch(http, target, decoded)
        else:
            status, body = await self._answer(http, target, decoded)
        if http.status:  # progress has begun the reply
            await http.end_stream(progress.event(body))
        else:
            await http.respond(status, body)

    async def select(self, http: HttpRequest) -> None:
        body = await self._read(http)
        selection = await http.parse(body, _parse_selection)
        await self._rank(http, route_pb2.Request(select_tools=route_pb2.RankTools()), selection.model, body)

    async def feedback(self, http: HttpRequest) -> None:
        body = await self._read(http)
        feedback = await http.parse(body, _parse_feedback)
        if not self.learning.cache.inbox.has_room_for(http.caller.name):
            raise QueueFull("too many lessons are waiting to be saved; send this one again later")
        await self._rank(http, route_pb2.Request(feedback=route_pb2.RankTools()), feedback.model, body)

    async def _rank(self, http: HttpRequest, request: route_pb2.Request, model: str, body: bytes) -> None:
        http.watch(self._deadline)
        request.public_id = self.aliases.first(model, http.caller)
        job = Job(http.record, request, body, http.caller, affinity=_target(http).affinity)
        job.prepare = self.learning.prepare
        _, result = await self._forward(http, job)
        await http.respond(200, result)

    async def _read(self, http: HttpRequest) -> bytes:
        return (await http.read_body(self.limits.control_bytes, "max_control_body_mb")).removeprefix(BOM_UTF8)

    async def _answer(
        self, http: HttpRequest, target: _Target, sent: Envelope, position: int = 0
    ) -> tuple[int, bytes]:
        """`position` is the message's place in its batch, from 1."""
        http.rpc_id = envelope.usable_id(sent) or NULL_ID
        message = envelope.check(sent, http.headers)
        if message is None and (request_id := envelope.cancelled_id(sent)) is not None:
            entry, pool = await self.resolver.resolve(target.model, http.caller, tools=True)
            await cancelling.cancel(http, request_id, await self.homes.in_use(entry, pool, target.affinity))
        if message is None or message.method not in _FORWARDED_METHODS:
            return await self._answer_here(http, target, message)
        job = self._job(http, target, message)
        if message.method in METHODS and serves_only_tools(http.caller, self.aliases.own_id(target.model)):
            await self.resolver.resolve(target.model, http.caller, tools=True)
            raise envelope.unknown_method(message.method, message.modern)
        if not position and message.progress_token is not None:
            tool_client(job.request).wants_progress = progress.accepts_events(http)
        tool_client(job.request).cancel_id = cancelling.cancel_id(http, msgspec.json.decode(message.id))
        forward = partial(self._forward, http, job, message.progress_token)
        if message.method == "tools/call" and idempotency_key.HEADER in http.headers:
            forward = partial(call_once, self.accounts.idempotency, http, message, position, forward)
        try:
            error_kind, result = await forward()
        except SetupNeeded as error:
            _note_tool(http, message)
            http.record.error, http.record.message = error.code, message_of(error)
            return 200, results.setup_result(message, error.for_caller)
        except BaseException:
            _note_tool(http, message)
            raise
        if error_kind:
            http.record.error, http.record.message = RpcError.code, results.describe_error(error_kind, result)
            return results.relayed_error(message, result)
        if not (http.record.attempts and http.record.attempts[-1].tool):
            _note_tool(http, message)
        if message.method == "tools/call":
            return 200, results.call_result(message, result)
        wrap = results.listing_result if message.method == "tools/list" else results.method_result
        return 200, wrap(message, result)

    async def _answer_here(
        self, http: HttpRequest, target: _Target, message: RpcMessage | None
    ) -> tuple[int, bytes]:
        """Answers a notification, a ping or a handshake."""
        if message is None or message.method == "ping":
            await self.resolver.resolve(target.model, http.caller, tools=True)
            return (202, b"") if message is None else (200, results.handshake_result(message))
        capabilities = await capabilities_of(
            self.resolver, self.homes, self.dispatcher, http, target.model, target.affinity
        )
        return 200, results.handshake_result(message, capabilities)

    async def _answer_batch(
        self, http: HttpRequest, target: _Target, batch: list[msgspec.Raw]
    ) -> tuple[int, bytes]:
        envelope.check_batch(batch, http.headers)
        await self.resolver.resolve(target.model, http.caller, tools=True)
        answers = []
        room = self.limits.control_bytes
        for position, item in enumerate(batch, 1):
            http.rpc_id = NULL_ID
            try:
                sent = envelope.decode(bytes(item))
                if isinstance(sent, list):
                    raise RpcError(RpcError.INVALID_REQUEST, "a batch cannot hold a batch")
                _, answer = await self._answer(http, target, sent, position)
                if len(answer) > room:
                    raise BackendFailed("the batch's replies are over limits.max_control_body_mb")
            except RequestError as error:
                http.record.error, http.record.message = error.code, message_of(error)
                answer = http.error_body(error)
            room -= len(answer)
            if answer:
                answers.append(answer)
        return (200, b"[" + b",".join(answers) + b"]") if answers else (202, b"")

    def _job(self, http: HttpRequest, target: _Target, message: RpcMessage) -> Job:
        client = route_pb2.ToolClient(
            modern=message.modern, search=target.mode == "search", always_visible=target.always_visible
        )
        if message.method == "tools/call":
            request = route_pb2.Request(call_tool=route_pb2.CallTool(client=client))
            for name, value in http.headers.items() if message.modern else ():
                if name.startswith(b"mcp-param-"):
                    request.call_tool.headers[name.decode("latin-1")] = value.decode("latin-1").strip()
        elif message.method == "tools/list":
            request = route_pb2.Request(list_tools=route_pb2.ListTools(client=client))
        else:
            request = route_pb2.Request(mcp=route_pb2.McpMethod(client=client, method=message.method))
        request.public_id = target.model
        body = b"" if message.method == "tools/list" else memoryview(message.params)
        is_search = client.search and message.method == "tools/call" and message.tool == SEARCH_TOOL
        prepare = self.learning.prepare if is_search else None
        return Job(http.record, request, body, http.caller, affinity=target.affinity, prepare=prepare)

    async def _forward(self, http: HttpRequest, job: Job, progress_token: object = None) -> tuple[str, bytes]:
        """Returns the kind of JSON-RPC error that the outcome is, if any, and its body."""
        set_tool_filter(job.request, job.caller.tools_on(self.aliases.own_id(job.model)))
        record, is_call = job.record, job.operation == "call_tool"
        limit = self.limits.control_bytes
        with self.accounts.admit(job.caller, spends_tokens=False):
            earlier_jobs, may_have_run = record.jobs, True
            try:
                node_request, reply = await send_as_owner(
                    self.dispatcher, self.credentials, job, lambda: site_of(self.config, http.headers).url
                )
                with node_request:
                    if tool_client(job.request).wants_progress and reply.content_type == NDJSON:
                        error_kind, result = await progress.relay_progress(
                            http, node_request, progress_token, limit
                        )
                    else:
                        error_kind, result = reply.rpc_error, await node_request.read_all(limit)
                self.learning.take(job.caller.name, node_request.replica, node_request.lessons)
                may_have_run = not error_kind or bool(node_request.attempt.tool)
                return error_kind, result
            except Cancelled:
                # It is a JSON-RPC error, as some clients take an HTTP error for the end of the connection.
                return RpcError.__name__, _CANCELLED
            except RequestError as error:
                may_have_run = error.phase is Phase.RUNNING
                raise
            finally:
                record.tool_calls += is_call and may_have_run and record.jobs > earlier_jobs
