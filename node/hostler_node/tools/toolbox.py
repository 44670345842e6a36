"""Answers every tool request: a listing, a call, a search or a selection."""

import time

import msgspec

from hostler_common.config import Limits
from hostler_common.errors import BackendFailed, Phase, RpcError
from hostler_common.patterns import matches
from hostler_common.route_pb2 import CALL_TOOL, LIST_TOOLS, Request, Trailer
from hostler_common.selection import Selection
from hostler_node.models.model import Model
from hostler_node.tools.hosts.base import ToolHost
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.selection import search
from hostler_node.tools.selection.formats import FORMATS
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire import exact_json
from hostler_node.wire.exchange import Exchange
from hostler_node.wire.results import ToolResult, text_result, unknown_tool

_decode_call = msgspec.json.Decoder(search.Call).decode


class Toolbox:
    def __init__(self, limits: Limits, hosts: ToolHosts, ranker: Ranker) -> None:
        self._limits = limits
        self._hosts = hosts
        self._ranker = ranker

    async def answer(self, exchange: Exchange, model: Model) -> None:
        request, body, trailer = exchange.request, exchange.body, exchange.trailer
        try:
            with self._hosts.use(model.name) as host:
                if request.operation == CALL_TOOL:
                    result = await self._call(host, request, body, trailer)
                elif request.operation == LIST_TOOLS:
                    result = _list(await _visible_tools(host, request, trailer), request)
                else:
                    result = await self._select(await _visible_tools(host, request, trailer), body, trailer)
        except RpcError as error:
            result = ToolResult(msgspec.json.encode(error.as_object()), is_rpc_error=True)
        if len(result.body) > self._limits.control_bytes:
            raise BackendFailed("the reply is over limits.max_control_body_mb", phase=Phase.RUNNING)
        await exchange.send_json(result.body, rpc_error=result.is_rpc_error)

    async def _call(self, host: ToolHost, request: Request, body: bytes, trailer: Trailer) -> ToolResult:
        sent, patterns = _decode_call(body), tuple(request.tool_patterns)
        call = ToolCall(
            sent.name, sent.argument_object(), request.headers if request.modern else None, patterns
        )
        try:
            if request.search and call.name == search.SEARCH:
                query = msgspec.json.decode(call.arguments, type=search.SearchArguments).query
                return await self._search(host, request, query, trailer)
            if request.search and call.name == search.CALL:
                inner = _decode_call(call.arguments)
                # The client has not seen this tool's schema in a listing, so it mirrors no argument.
                call = ToolCall(inner.name, inner.argument_object(), None, patterns)
        except msgspec.ValidationError as error:
            return text_result(f"Invalid arguments: {error}", is_error=True)
        if not matches(patterns, call.name):  # before the host, which may load a model to look for it
            raise unknown_tool(call.name)
        return await host.call(call, trailer)

    async def _search(self, host: ToolHost, request: Request, query: str, trailer: Trailer) -> ToolResult:
        trailer.tool = search.SEARCH
        tool_list = await _visible_tools(host, request, trailer)
        wanted = Selection(request.public_id, query, always_include=list(request.always_visible))
        best, trailer.ranking_seconds = await self._best(tool_list, wanted)
        return search.search_result([tool_list.tools[name] for name in best or []])

    async def _select(self, tool_list: ToolList, body: bytes, trailer: Trailer) -> ToolResult:
        wanted = msgspec.json.decode(body, type=Selection)
        pinned = list(dict.fromkeys(wanted.always_include or []))
        search.require_known(pinned, tool_list, "always_include")
        best, trailer.ranking_seconds = await self._best(tool_list, wanted)
        fails_open = best is None and wanted.on_no_match == "all"
        names = list(tool_list.tools) if fails_open else [*(best or []), *pinned]
        if wanted.order == "name":
            names.sort()
        shape = FORMATS[wanted.format]
        return ToolResult(exact_json.encode({"tools": [shape(tool_list.tools[name]) for name in names]}))

    async def _best(self, tool_list: ToolList, wanted: Selection) -> tuple[list[str] | None, float]:
        """The best tools besides the pinned ones, or None if no tool matches, and the seconds it took."""
        began = time.perf_counter()
        pinned, count = set(wanted.always_include or []), wanted.max_tools or self._ranker.options.max_tools
        names = await self._ranker.best(tool_list, wanted.query, wanted.history or [], count + len(pinned))
        best = [name for name in names if name not in pinned][:count] if names else None
        return best, time.perf_counter() - began


async def _visible_tools(host: ToolHost, request: Request, trailer: Trailer) -> ToolList:
    return (await host.tool_list(trailer)).visible_to(tuple(request.tool_patterns)).require_usable()


def _list(tool_list: ToolList, request: Request) -> ToolResult:
    if request.search:
        return ToolResult(search.search_listing(tool_list, request.always_visible, modern=request.modern))
    return ToolResult(tool_list.encoded(modern=request.modern))
