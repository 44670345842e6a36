"""Answers the requests that masters send, each in a task of its own."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import msgspec

from hostler_common.apis import mcp
from hostler_common.apis.registry import ROUTES
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import (
    BackendFailed,
    BadRequest,
    Blame,
    Cancelled,
    ConfigError,
    Forbidden,
    Phase,
    QueueFull,
    RequestError,
    StaleModel,
    UnsupportedRoute,
    drop_frames,
)
from hostler_common.logs import log_request
from hostler_common.rpc import route_pb2
from hostler_common.rpc.body_budget import BodyBudget
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import Stream
from hostler_common.rpc.operations import TOOL_OPERATIONS, operation_of, tool_client
from hostler_common.rpc.selection import MAX_LEARNED_BYTES
from hostler_common.spec.hub import Reference
from hostler_common.tasks import Tasks
from hostler_node.declarations.reconciler import Reconciler
from hostler_node.downloads.downloads import resolve
from hostler_node.inference.batch.runner import answer_in_parts
from hostler_node.inference.relay import Relay
from hostler_node.inference.translators import TRANSLATORS
from hostler_node.models.model import EngineModel, Model
from hostler_node.scheduling.runner import Runner
from hostler_node.tools.cancellation import Cancellable
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.personal.owners import Owners
from hostler_node.tools.selection.learner import Learner
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.toolbox import Toolbox
from hostler_node.watcher import Watcher
from hostler_node.wire.exchange import Exchange
from hostler_node.wire.master_exchange import MasterExchange
from hostler_node.wire.prompt_log import PromptLog

log = logging.getLogger("hostler.node")


class Handler:
    """Owns each request's task. A request ends with a reply or a failure, unless its master cancels it."""

    def __init__(
        self,
        live: LiveConfig,
        watcher: Watcher,
        declarations: Reconciler,
        runner: Runner,
        hosts: ToolHosts,
        owners: Owners,
        ranker: Ranker,
        prompt_log: PromptLog,
    ) -> None:
        self._live = live
        self._limits = limits = live.config.limits
        self._watcher = watcher
        self._declarations = declarations
        self._runner = runner
        self._hosts = hosts
        self._prompt_log = prompt_log
        self._learner = Learner()
        self._toolbox = Toolbox(limits, hosts, owners, ranker, self._learner)
        self._requests = Tasks()
        self._cancellable = Cancellable()
        self._budget = BodyBudget(limits, "node")
        self._operations: dict[str, Callable[[Exchange], Awaitable[None]]] = {
            "infer": self._infer,
            **dict.fromkeys(TOOL_OPERATIONS, self._use_tools),
            "cancel": self._cancel,
            "load": self._load,
            "unload": self._unload,
            "read_log": self._read_log,
            "describe": self._describe,
            "rescan": self._rescan,
            "reload": self._reload,
            "resolve": self._resolve,
            "set_learned": self._set_learned,
        }

    @property
    def running(self) -> int:
        return len(self._requests)

    def accept(self, session: str, link: Link, stream: Stream) -> None:
        """Takes a request from the master that has that session."""
        if stream.cancelled:
            return
        exchange = MasterExchange(link, stream, self._budget)
        task = self._requests.spawn(self._answer(exchange))
        if exchange.request.infer.prefixes:
            running = self._prompt_log.begin(exchange.request, session)
            exchange.on_head = partial(self._prompt_log.note_first_token, running)
            task.add_done_callback(lambda _: self._prompt_log.end(running))

        def on_change() -> None:
            if stream.cancelled:
                task.cancel()
            else:
                exchange.changed.fire()

        stream.on_change = on_change

    async def load(self, model: Model, trailer: route_pb2.Trailer) -> None:
        """Loads a model, or starts the servers of one that only has tools."""
        if isinstance(model, EngineModel):
            self._runner.allow_load(model.backend)  # an admin may have fixed the cause
            await self._runner.load(model.backend, trailer)
        elif model.tools.enabled:
            with self._hosts.use(model.name) as tools:
                await tools.load(trailer)

    async def close(self) -> None:
        await self._requests.close()

    async def _answer(self, exchange: MasterExchange) -> None:
        request, began = exchange.request, time.monotonic()
        operation = operation_of(request)
        try:
            await self._perform(exchange, operation)
        except RequestError as error:
            exchange.fail(error)
            drop_frames(error)
        except asyncio.CancelledError as error:
            drop_frames(error)
            raise
        except Exception:
            exchange.fail(BackendFailed("the node failed; its log has the cause", phase=Phase.RUNNING))
            raise
        finally:
            exchange.close()
            fields = {
                "request_id": request.request_id,
                "model": request.local_id,
                "status": 499 if exchange.stream.cancelled else exchange.status,
                "ms": round((time.monotonic() - began) * 1000),
            }
            log_request(log, request.infer.path or operation, fields)

    async def _perform(self, exchange: MasterExchange, operation: str) -> None:
        if (answer := self._operations.get(operation)) is None:
            raise BadRequest("this node does not know the operation")
        with self._cancellation_of(exchange, operation):
            await exchange.read_body(self._body_limit(operation))
            await answer(exchange)

    def _cancellation_of(self, exchange: MasterExchange, operation: str) -> AbstractContextManager[None]:
        if operation not in TOOL_OPERATIONS or not (cancel_id := tool_client(exchange.request).cancel_id):
            return nullcontext()
        task = asyncio.current_task()
        assert task is not None

        def cancel() -> None:
            exchange.fail(Cancelled("the client has cancelled the request"))
            task.cancel()

        return self._cancellable.running(cancel_id, cancel)

    def _body_limit(self, operation: str) -> int:
        if operation == "infer":
            return self._limits.inference_bytes
        return MAX_LEARNED_BYTES if operation == "set_learned" else self._limits.control_bytes

    async def _use_tools(self, exchange: Exchange) -> None:
        await self._toolbox.answer(exchange, self._model_for(exchange.request))

    async def _cancel(self, exchange: Exchange) -> None:
        self._cancellable.cancel(exchange.request.cancel.cancel_id)
        await exchange.send_json(b"{}")

    async def _load(self, exchange: Exchange) -> None:
        await self.load(self._model_for(exchange.request), exchange.trailer)
        await exchange.send_json(b"{}")

    async def _unload(self, exchange: Exchange) -> None:
        await self._runner.unload(exchange.request.local_id)
        await exchange.send_json(b"{}")

    async def _read_log(self, exchange: Exchange) -> None:
        name = exchange.request.local_id
        backend = self._runner.last_backend.get(name)
        lines = (backend.output() if backend else []) + self._hosts.output(name)
        await exchange.send_json(msgspec.json.encode(lines))

    async def _describe(self, exchange: Exchange) -> None:
        card = self._runner.card_of(self._engine_model_for(exchange.request))
        await exchange.send_json(msgspec.json.encode({"model_info": card.info, "template": card.template}))

    async def _rescan(self, exchange: Exchange) -> None:
        await self._watcher.rescan()
        if (name := exchange.request.local_id) in self._watcher.scan.broken:
            raise BackendFailed(self._watcher.scan.error(name))
        await exchange.send_json(msgspec.json.encode(name in self._watcher.scan.models))

    async def _reload(self, exchange: Exchange) -> None:
        try:
            await exchange.send_json(msgspec.json.encode(await self._live.reload(exchange.request.caller)))
        except ConfigError as error:
            raise BadRequest(str(error)) from error

    async def _set_learned(self, exchange: Exchange) -> None:
        request = exchange.request
        await exchange.send_json(
            await self._learner.adopt(request.local_id, request.set_learned.revision, exchange.body)
        )

    async def _infer(self, exchange: Exchange) -> None:
        """Relays inference. A request that a rollout catches before it runs goes back to the master."""
        declarations, request = self._declarations, exchange.request
        if request.infer.path not in ROUTES:
            raise BadRequest("this node does not know the route")
        model = self._engine_model_for(request)
        if declarations.is_updating(model.name) and not request.knows_of_update:
            raise _caught_by_rollout(request)
        hosts = self._live.config.models.media_hosts
        relay = Relay(exchange, model, self._runner, self._limits.inference_bytes, hosts)
        if relay.route.is_json and not relay.api.is_rewritten:
            await relay.check_media(exchange.body)
        try:
            if not (request.infer.may_be_batch and await answer_in_parts(relay, TRANSLATORS)):
                await relay.answer(TRANSLATORS)
        except RequestError as error:
            is_about_the_model = error.blame is not Blame.REQUEST and not isinstance(error, QueueFull)
            has_run = error.phase is Phase.RUNNING
            if is_about_the_model and not has_run and await declarations.has_replaced(model):
                raise _caught_by_rollout(request) from error
            raise

    async def _resolve(self, exchange: Exchange) -> None:
        config = self._live.config
        if config.models.from_master == "none":
            raise Forbidden("its models.from_master is none")
        try:
            reference = msgspec.json.decode(exchange.body, type=Reference)
        except ValueError as error:
            raise BadRequest(f"the master sent a name that it cannot read ({error})") from None
        await exchange.send_json(msgspec.json.encode(await resolve(reference, config)))

    def _model_for(self, request: route_pb2.Request) -> Model:
        model = self._watcher.scan.models.get(request.local_id)
        if (
            model is None
            or model.identity != request.identity
            or request.contents not in ("", model.contents_digest)
        ):
            raise StaleModel(f"{request.public_id} has just changed on its node; send the request again")
        return model

    def _engine_model_for(self, request: route_pb2.Request) -> EngineModel:
        if not isinstance(model := self._model_for(request), EngineModel):
            raise UnsupportedRoute(
                f"{request.public_id} has no weights and serves tools only; use {mcp.PATH}"
            )
        return model


def _caught_by_rollout(request: route_pb2.Request) -> StaleModel:
    message = f"{request.public_id} is changing to another version; send the request again"
    return StaleModel(message, blame=Blame.ROLLOUT)
