"""Reads which operation a request to a node carries."""

from hostler_common.patterns import EVERY_NAME, NameFilter
from hostler_common.rpc.route_pb2 import Request, ToolClient

TOOL_OPERATIONS = frozenset({"call_tool", "list_tools", "select_tools", "feedback", "mcp"})


def operation_of(request: Request) -> str:
    """Returns the name of the request's field that is set, or "unknown" if none is."""
    return request.WhichOneof("operation") or "unknown"


def tool_client(request: Request) -> ToolClient:
    """Returns the `client` of a request whose operation is one of TOOL_OPERATIONS."""
    client: ToolClient = getattr(request, operation_of(request)).client
    return client


def set_tool_filter(request: Request, allowed: NameFilter) -> None:
    if allowed:
        client = tool_client(request)
        client.tool_patterns[:] = allowed.of_key
        for patterns in allowed.of_groups:
            client.group_tool_patterns.add(patterns=patterns)


def tool_filter(client: ToolClient) -> NameFilter:
    """Returns which tools exist for a request."""
    if not (client.tool_patterns or client.group_tool_patterns):
        return EVERY_NAME
    of_groups = tuple(tuple(each.patterns) for each in client.group_tool_patterns)
    return NameFilter(tuple(client.tool_patterns), of_groups)
