"""Reads which operation a request to a node carries."""

from hostler_common.rpc.route_pb2 import Request, ToolClient

TOOL_OPERATIONS = frozenset({"call_tool", "list_tools", "select_tools", "feedback", "mcp"})


def operation_of(request: Request) -> str:
    """Returns the name of the request's field that is set, or "unknown" if none is."""
    return request.WhichOneof("operation") or "unknown"


def tool_client(request: Request) -> ToolClient:
    """Returns the `client` of a request whose operation is one of TOOL_OPERATIONS."""
    client: ToolClient = getattr(request, operation_of(request)).client
    return client
