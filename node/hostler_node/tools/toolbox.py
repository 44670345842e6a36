"""Answers every tool request, and owns the tool host of each model."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from hostler_common.config import Config
from hostler_common.errors import BackendFailed, RpcError, StaleModel
from hostler_common.route_pb2 import CALL_TOOL, LIST_TOOLS, Request
from hostler_common.selection import Selection
from hostler_common.tasks import Tasks
from hostler_node.engines.base import Backend
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Runner
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.backend_host import BackendHost
from hostler_node.tools.hosts.base import ToolHost
from hostler_node.tools.hosts.node_host import NodeHost
from hostler_node.tools.mirrored import check_mirrored
from hostler_node.tools.selection import search
from hostler_node.tools.selection.formats import FORMATS
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire import exact_json
from hostler_node.wire.exchange import Exchange
from hostler_node.wire.results import ToolResult, text_result

_decode_call = msgspec.json.Decoder(search.Call).decode


@dataclass
class _Hosted:
    host: ToolHost
    generated_from: object  # the host survives any edit that leaves this the same
    users: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)


def _generated_from(model: Model) -> object:
    return model.settings.servers, model.backend if model.backend_hosts_tools else None


class Toolbox:
    def __init__(
        self, config: Config, runner: Runner, launcher: Launcher, on_change: Callable[[], None]
    ) -> None:
        self._limits = config.limits
        self._runner = runner
        self._launcher = launcher
        self._on_change = on_change
        self._hosted: dict[str, _Hosted] = {}
        self._retiring = Tasks()
        self.ranker = Ranker(config.ranking)
        runner.on_loaded = self._on_loaded

    def host(self, name: str) -> ToolHost | None:
        return self._hosted[name].host if name in self._hosted else None

    def follow(self, models: Iterable[Model]) -> None:
        """Match the hosts to the catalog. A replaced host closes once its calls have ended."""
        old, self._hosted = self._hosted, {}
        for model in (model for model in models if model.mcp):
            if model.name in old and old[model.name].generated_from == _generated_from(model):
                self._hosted[model.name] = old.pop(model.name)
            else:
                self._hosted[model.name] = _Hosted(self._new_host(model), _generated_from(model))
        for hosted in old.values():
            self._retiring.spawn(self._retire(hosted))

    async def close(self) -> None:
        self.follow([])
        self.ranker.close()
        await self._retiring.join()

    async def answer(self, exchange: Exchange, model: Model, body: bytes) -> None:
        hosted = self._hosted.get(model.name)
        if hosted is None:
            raise StaleModel(f"MCP has been turned off for {model.name} on this node")
        request = exchange.request
        ranking: list[float] = []
        hosted.users += 1
        try:
            if request.operation == CALL_TOOL:
                result = await self._call(hosted.host, model, request, body, ranking)
            elif request.operation == LIST_TOOLS:
                result = self._list((await hosted.host.tool_list(model)).require_usable(), request)
            else:
                result = await self._select(
                    (await hosted.host.tool_list(model)).require_usable(), body, ranking
                )
        except RpcError as error:
            result = ToolResult(msgspec.json.encode(error.as_object()), is_rpc_error=True)
        finally:
            hosted.users -= 1
            if not hosted.users:
                hosted.unused.set()
        if len(result.body) > self._limits.control_bytes:
            raise BackendFailed("the reply is over limits.max_control_body_mb", started=True)
        if ranking:
            exchange.trailer.ranking_seconds = sum(ranking)
        await exchange.send_json(result.body, rpc_error=result.is_rpc_error)

    def _list(self, tool_list: ToolList, request: Request) -> ToolResult:
        if request.search:
            return ToolResult(search.search_listing(tool_list, request.always_visible, modern=request.modern))
        return ToolResult(tool_list.encoded(modern=request.modern))

    async def _call(
        self, host: ToolHost, model: Model, request: Request, body: bytes, ranking: list[float]
    ) -> ToolResult:
        call = _decode_call(body)
        arguments = call.argument_object()
        mirrors_arguments = request.modern
        try:
            if request.search and call.name == search.SEARCH:
                query = msgspec.json.decode(arguments, type=search.SearchArguments).query
                tool_list = (await host.tool_list(model)).require_usable()
                wanted = Selection(request.public_id, query, always_include=list(request.always_visible))
                best = await self._best(tool_list, wanted, ranking) or []
                return search.search_result([tool_list.tools[name] for name in best])
            if request.search and call.name == search.CALL:
                call = _decode_call(arguments)
                arguments = call.argument_object()
                mirrors_arguments = False  # the client has not seen this tool's schema in a listing
        except msgspec.ValidationError as error:
            return text_result(f"Invalid arguments: {error}", is_error=True)

        def check(tool_list: ToolList) -> None:
            header_arguments = tool_list.require_usable().header_arguments(call.name)
            if header_arguments and mirrors_arguments:
                check_mirrored(header_arguments, arguments, request.headers)

        return await host.call(model, call.name, arguments, check)

    async def _select(self, tool_list: ToolList, body: bytes, ranking: list[float]) -> ToolResult:
        wanted = msgspec.json.decode(body, type=Selection)
        pinned = list(dict.fromkeys(wanted.always_include or []))
        search.require_known(pinned, tool_list, "always_include")
        best = await self._best(tool_list, wanted, ranking)
        fails_open = best is None and wanted.on_no_match == "all"
        names = list(tool_list.tools) if fails_open else [*(best or []), *pinned]
        if wanted.order == "name":
            names.sort()
        shape = FORMATS[wanted.format]
        return ToolResult(exact_json.encode({"tools": [shape(tool_list.tools[name]) for name in names]}))

    async def _best(self, tool_list: ToolList, wanted: Selection, ranking: list[float]) -> list[str] | None:
        """The best tools besides the pinned ones, or None if not even a pinned one matches."""
        began = time.perf_counter()
        pinned, count = set(wanted.always_include or []), wanted.max_tools or self.ranker.max_tools
        names = await self.ranker.best(tool_list, wanted.query, wanted.history or [], count + len(pinned))
        ranking.append(time.perf_counter() - began)
        return [name for name in names if name not in pinned][:count] if names else None

    def _new_host(self, model: Model) -> ToolHost:
        if model.backend_hosts_tools:
            return BackendHost(self._runner, self._limits, self._on_change)
        return NodeHost(self._launcher, self._limits, self._on_change)

    def _on_loaded(self, model: Model, backend: Backend) -> None:
        hosted = self._hosted.get(model.name)
        if (
            hosted
            and isinstance(hosted.host, BackendHost)
            and hosted.generated_from == _generated_from(model)
        ):
            hosted.host.refresh(backend)

    async def _retire(self, hosted: _Hosted) -> None:
        while hosted.users:
            hosted.unused.clear()
            await hosted.unused.wait()
        await hosted.host.close()
