"""Finds what a model has to offer, for the MCP handshake."""

import asyncio
from collections.abc import Sequence

import msgspec

from hostler_common.apis.mcp import ASK_CAPABILITIES, CAPABILITIES
from hostler_common.errors import RequestError
from hostler_common.rpc import route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.http.request import HttpRequest
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.record import RequestRecord
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes

WAIT_SECONDS = 5  # the Python client gives a handshake 10 s
TOOLS_ONLY = ("tools",)


def serves_only_tools(caller: Caller, public_id: str) -> bool:
    """Returns whether patterns hide any of a model's tools from the caller.

    Such a caller gets nothing but tools, as a resource may hold what a hidden tool would give.
    """
    return caller.tools_on(public_id).hides_any


async def capabilities_of(
    resolver: Resolver, homes: ToolHomes, dispatcher: Dispatcher, http: HttpRequest, model: str, affinity: str
) -> Sequence[str]:
    """Returns a model's MCP capabilities. If no node has started its servers, its tool home does."""
    entry, pool = await resolver.resolve(model, http.caller, tools=True)
    if serves_only_tools(http.caller, entry.ids[0]):
        return TOOLS_ONLY
    home = None if affinity else pool.replicas.get(homes.node_of(entry))
    for replica in pool.replicas.values() if home is None else [home]:
        if replica.report.mcp_capabilities:
            return replica.report.mcp_capabilities
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            return await start_servers(dispatcher, model, http.caller, http.record.request_id, affinity)
    except TimeoutError:
        return CAPABILITIES  # a client asks only for what it was told of, and is told only once


async def start_servers(
    dispatcher: Dispatcher, model: str, caller: Caller, request_id: str, affinity: str = ""
) -> Sequence[str]:
    """Starts a model's servers on its tool home, and returns what they offer.

    A failure shows in status, and is not raised.
    """
    request = route_pb2.Request(public_id=model, mcp=route_pb2.McpMethod(method=ASK_CAPABILITIES))
    record = RequestRecord(request_id, "", "", 0)  # it counts in nobody's usage
    job = Job(record, request, caller=caller, affinity=affinity)
    try:
        node_request, _ = await dispatcher.send(job)
        with node_request:
            return msgspec.json.decode(await node_request.read_all(1024), type=list[str])
    except (RequestError, ValueError):
        return TOOLS_ONLY
