"""What a master can ask of a node, by name and by kind."""

from hostler_common.rpc.route_pb2 import CALL_TOOL, FEEDBACK, LIST_TOOLS, MCP, SELECT_TOOLS, Operation

OPERATION_NAMES = {number: name.lower() for name, number in Operation.items()}
TOOL_OPERATIONS = (CALL_TOOL, LIST_TOOLS, SELECT_TOOLS, FEEDBACK, MCP)
