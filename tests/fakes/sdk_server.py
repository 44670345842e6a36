"""An MCP server of the official SDK, whose replies are event streams: `sdk_server.py HOME PORT PEM`.

It keeps sessions and resumes streams, as 2025-11-25 has it, behind TLS.
"""

import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import EventMessage, EventStore
from stage import Stage

stage, server = Stage(sys.argv[1]), MCPServer("sdk")


class Events(EventStore):
    def __init__(self):
        self._events = []

    async def store_event(self, stream_id, message):
        self._events.append((stream_id, message))
        return str(len(self._events))

    async def replay_events_after(self, last_event_id, send_callback):
        stream_id = self._events[int(last_event_id) - 1][0]
        for number, (its_stream, message) in enumerate(self._events, 1):
            if number > int(last_event_id) and its_stream == stream_id and message is not None:
                await send_callback(EventMessage(message, str(number)))
        return stream_id


@server.tool()
async def run(way: str, context: Context) -> str:
    stage.record("tool", tag=way)
    if way == "logs":
        await context.session.send_progress_notification("nobody's", 1, related_request_id=context.request_id)
    if way == "hangs up":
        await context.close_sse_stream()
    return way


app = server.streamable_http_app(event_store=Events(), retry_interval=10)


async def as_before_2026(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if headers.get(b"mcp-protocol-version", b"") >= b"2026":
        await send({"type": "http.response.start", "status": 400})
        await send({"type": "http.response.body"})
        return
    if scope["type"] == "http":
        stage.record("asked", method=scope["method"], headers=list(map(bytes.decode, headers)))
    await app(scope, receive, send)


uvicorn.run(as_before_2026, port=int(sys.argv[2]), ssl_certfile=sys.argv[3], log_level="error")
