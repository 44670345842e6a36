"""Answers the requests that masters send, each in a task of its own."""

import asyncio
import logging
import time

import msgspec

from hostler_common import route_pb2
from hostler_common.api_paths import RELAYED_PATHS
from hostler_common.body_budget import BodyBudget
from hostler_common.errors import (
    BackendFailed,
    BadRequest,
    ConfigError,
    Phase,
    Refusal,
    StaleModel,
    drop_frames,
)
from hostler_common.link import Link
from hostler_common.logs import log_request
from hostler_common.multiplexer import Stream
from hostler_common.operations import OPERATION_NAMES, TOOL_OPERATIONS
from hostler_common.reloading import LiveConfig
from hostler_common.tasks import Tasks
from hostler_node.inference.relay import relay
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Runner
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.toolbox import Toolbox
from hostler_node.watcher import Watcher
from hostler_node.wire.exchange import Exchange

log = logging.getLogger("hostler.node")


class Handler:
    """Owns each request's task. A request ends with a reply or a failure, unless its master cancels it."""

    def __init__(
        self, live: LiveConfig, watcher: Watcher, runner: Runner, hosts: ToolHosts, ranker: Ranker
    ) -> None:
        self._live = live
        self._limits = limits = live.config.limits
        self._watcher = watcher
        self._runner = runner
        self._hosts = hosts
        self._toolbox = Toolbox(limits, hosts, ranker)
        self._requests = Tasks()
        self._budget = BodyBudget(limits, "node")

    @property
    def running(self) -> int:
        return len(self._requests)

    def accept(self, link: Link, stream: Stream) -> None:
        if stream.cancelled:
            return
        exchange = Exchange(link, stream, self._budget)
        task = self._requests.spawn(self._answer(exchange))

        def on_change() -> None:
            if stream.cancelled:
                task.cancel()
            else:
                exchange.changed.fire()

        stream.on_change = on_change

    async def load(self, model: Model, trailer: route_pb2.Trailer) -> None:
        """For a model that only has tools, this starts its servers."""
        if model.weights:
            self._runner.scheduler.backoff.allow_load(model.engine)  # an admin may have mended the cause
            (await self._runner.hold(model.engine, trailer)).release()
        elif model.tools.enabled:
            with self._hosts.use(model.name) as tools:
                await tools.load(trailer)

    async def close(self) -> None:
        await self._requests.close()

    async def _answer(self, exchange: Exchange) -> None:
        request, began = exchange.request, time.monotonic()
        try:
            await self._perform(exchange)
        except Refusal as error:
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
            log_request(log, request.path or OPERATION_NAMES.get(request.operation, "unknown"), fields)

    async def _perform(self, exchange: Exchange) -> None:
        request, limits = exchange.request, self._limits
        operation = request.operation
        await exchange.read_body(
            limits.inference_bytes if operation == route_pb2.INFER else limits.control_bytes
        )
        if operation == route_pb2.INFER and request.path in RELAYED_PATHS:
            await relay(exchange, self._model_for(request), self._runner, limits.inference_bytes)
        elif operation in TOOL_OPERATIONS:
            await self._toolbox.answer(exchange, self._model_for(request))
        elif operation == route_pb2.LOAD:
            await self.load(self._model_for(request), exchange.trailer)
            await exchange.send_json(b"{}")
        elif operation == route_pb2.UNLOAD:
            await self._runner.unload(request.local_id)
            await exchange.send_json(b"{}")
        elif operation == route_pb2.READ_LOG:
            await exchange.send_json(msgspec.json.encode(self._output(request.local_id)))
        elif operation == route_pb2.RESCAN:
            await self._watcher.rescan()
            if request.local_id in self._watcher.scan.broken:
                raise BackendFailed(self._watcher.scan.error(request.local_id))
            await exchange.send_json(b"{}")
        elif operation == route_pb2.RELOAD:
            try:
                await exchange.send_json(msgspec.json.encode(await self._live.reload(request.caller)))
            except ConfigError as error:
                raise BadRequest(str(error)) from error
        else:
            raise BadRequest("this node does not know the operation; run the same version as the master")

    def _model_for(self, request: route_pb2.Request) -> Model:
        model = self._watcher.scan.models.get(request.local_id)
        if model is None or model.identity != request.identity:
            raise StaleModel(f"{request.public_id} has just changed on its node; send the request again")
        return model

    def _output(self, name: str) -> list[str]:
        backend, tools = self._runner.last_backend.get(name), self._hosts.get(name)
        return (backend.output() if backend else []) + (tools.output() if tools else [])
