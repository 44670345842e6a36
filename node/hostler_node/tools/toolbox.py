"""Answers every MCP request: a listing, a call, one that ranks, or one for prompts or resources."""

from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis.mcp import ASK_CAPABILITIES, METHODS
from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, Phase, RpcError, UnknownTool
from hostler_common.rpc.operations import operation_of, tool_client, tool_filter
from hostler_common.rpc.route_pb2 import Request, ToolClient, Trailer
from hostler_node.models.model import Model
from hostler_node.scheduling.queues import Sender
from hostler_node.tools.aliases import may_be_alias, may_hold_alias, with_real_names
from hostler_node.tools.client_context import ClientContext, OnProgress, client_context_of
from hostler_node.tools.hosts.model_tools import ModelTools
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.personal.owners import Owners
from hostler_node.tools.selection import search
from hostler_node.tools.selection.learner import Learner
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.selection.schemas import argument_names
from hostler_node.tools.selection.selector import Selector
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire.exchange import Exchange
from hostler_node.wire.progress import ProgressRelay
from hostler_node.wire.results import ToolResult, text_result

_decode_call = msgspec.json.Decoder(search.CallParams).decode


class Toolbox:
    def __init__(
        self, limits: Limits, hosts: ToolHosts, owners: Owners, ranker: Ranker, learner: Learner
    ) -> None:
        self._limits = limits
        self._hosts = hosts
        self._owners = owners
        self._ranker = ranker
        self._learner = learner

    async def answer(self, exchange: Exchange, model: Model) -> None:
        if tool_client(exchange.request).wants_progress:
            relay = ProgressRelay(exchange)
            await relay.send_with(self._outcome(exchange, model, relay.report))
        else:
            result = await self._outcome(exchange, model, None)
            await exchange.send_json(result.body, rpc_error=result.rpc_error)

    async def _outcome(self, exchange: Exchange, model: Model, on_progress: OnProgress | None) -> ToolResult:
        request = exchange.request
        try:
            with self._hosts.use(model.name) as shared:
                # Whether a server asks for OAuth, and so is personal, shows only at its first try.
                await (shared.await_first_start if request.HasField("call_tool") else shared.start)(
                    exchange.trailer
                )
                if shared.has_personal_servers and request.mcp.method != ASK_CAPABILITIES:
                    with self._owners.tools_of(shared, tool_client(request)) as own:
                        result = await self._serve(own, exchange, on_progress)
                else:
                    result = await self._serve(shared, exchange, on_progress)
        except RpcError as error:
            result = ToolResult(exact_json.encode(error.as_object()), rpc_error=type(error).__name__)
        if len(result.body) > self._limits.control_bytes:
            raise BackendFailed("the reply is over limits.max_control_body_mb", phase=Phase.RUNNING)
        return result

    async def _serve(
        self, tools: ModelTools, exchange: Exchange, on_progress: OnProgress | None
    ) -> ToolResult:
        request, body, trailer = exchange.request, exchange.body, exchange.trailer
        operation, client = operation_of(request), tool_client(request)
        if operation in ("call_tool", "mcp"):
            sender = Sender(request.caller, request.priority)
            context = client_context_of(
                client.owner, sender, body, takes_input_requests=client.modern, on_progress=on_progress
            )
            answer = self._call if operation == "call_tool" else _other_method
            return await answer(tools, request, body, context, trailer)
        if operation == "list_tools":
            return _list(await _visible_tools(tools, request, trailer), client)
        selector = await self._selector(tools, request, trailer)
        return await (selector.feedback if operation == "feedback" else selector.select)(body)

    async def _call(
        self, tools: ModelTools, request: Request, body: bytes, context: ClientContext, trailer: Trailer
    ) -> ToolResult:
        client = request.call_tool.client
        sent, patterns = _decode_call(body), tool_filter(client)
        headers = request.call_tool.headers if client.modern else None
        call = ToolCall(sent.name, sent.argument_object(), headers, patterns, context)
        try:
            if client.search and call.name == search.SEARCH:
                query = msgspec.json.decode(call.arguments, type=search.SearchArguments).query
                trailer.tool = search.SEARCH
                return await (await self._selector(tools, request, trailer)).search(query)
            if client.search and call.name == search.CALL:
                inner = search.inner_call(call.arguments)
                # The client has not seen this tool's schema in a listing, so it mirrors no argument.
                call = ToolCall(inner.name, inner.argument_object(), None, patterns, context)
        except msgspec.ValidationError as error:
            return text_result(f"Invalid arguments: {error}", is_error=True)
        if may_be_alias(call.name) or may_hold_alias(call.arguments):
            call = await _without_aliases(call, tools, trailer)
        if not patterns.allows(call.name):  # before the host, which may load a model to look for it
            raise UnknownTool(call.name)
        result = await tools.call(call, trailer)
        if not (result.rpc_error or result.is_tool_error):
            self._learn_from(call.name, tools, request.caller, trailer)
        return result

    def _learn_from(self, tool: str, tools: ModelTools, caller: str, trailer: Trailer) -> None:
        for subject, offered in tools.subjects().items():
            if tool in offered.tools and (lesson := self._learner.lesson_of_call(caller, subject, tool)):
                trailer.lessons.append(lesson)

    async def _selector(self, tools: ModelTools, request: Request, trailer: Trailer) -> Selector:
        tool_list = await _visible_tools(tools, request, trailer)
        return Selector(self._ranker, self._learner, request, trailer, tool_list, tools.subjects())


async def _other_method(
    tools: ModelTools, request: Request, body: bytes, context: ClientContext, trailer: Trailer
) -> ToolResult:
    await tools.start(trailer)
    capabilities = tools.capabilities
    result: Any = capabilities
    if request.mcp.method != ASK_CAPABILITIES:
        if request.mcp.method not in METHODS or METHODS[request.mcp.method].capability not in capabilities:
            raise RpcError(RpcError.UNKNOWN_METHOD, f"Method not found: {request.mcp.method[:100]}")
        result = await tools.answer(request.mcp.method, body, context, modern=request.mcp.client.modern)
    return ToolResult(exact_json.encode(result))


async def _without_aliases(call: ToolCall, tools: ModelTools, trailer: Trailer) -> ToolCall:
    if (tool := tools.known_tool(call.name)) is None:
        visible = (await tools.tool_list(trailer)).visible_to(call.patterns)
        tool = visible.tools.get(visible.real_name(call.name))
    if tool is None:
        return call
    arguments = with_real_names(call.arguments, argument_names(tool["inputSchema"]))
    if tool["name"] == call.name and arguments is call.arguments:
        return call
    # The client has these names from a selection, and not from a listing, so it mirrors no argument.
    return call._replace(name=tool["name"], arguments=arguments, headers=None)


async def _visible_tools(tools: ModelTools, request: Request, trailer: Trailer) -> ToolList:
    client, tool_list = tool_client(request), await tools.tool_list(trailer)
    if not client.is_second_try:
        tools.require_accepted_tokens()
    return tool_list.visible_to(tool_filter(client)).require_usable()


def _list(tool_list: ToolList, client: ToolClient) -> ToolResult:
    if client.search:
        return ToolResult(search.search_listing(tool_list, client.always_visible, modern=client.modern))
    return ToolResult(tool_list.encoded(modern=client.modern))
