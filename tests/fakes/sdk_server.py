"""An MCP server of the official SDK, whose replies are event streams: `sdk_server.py HOME PORT [PEM]`.

It keeps sessions and resumes streams, as 2025-11-25 has it, behind TLS if it has a PEM. With `?cookies`
in its URL, each reply renews a cookie, as some load balancers do.
"""

import itertools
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
turns = itertools.count()


def renewing_cookie(send):
    async def send_with_cookie(message):
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), (b"set-cookie", b"turn=%d" % next(turns))]
        await send(message)

    return send_with_cookie


async def as_before_2026(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if headers.get(b"mcp-protocol-version", b"") >= b"2026":
        await send({"type": "http.response.start", "status": 400})
        await send({"type": "http.response.body"})
        return
    if scope["type"] == "http":
        names, cookie = list(map(bytes.decode, headers)), headers.get(b"cookie", b"").decode()
        stage.record("asked", method=scope["method"], headers=names, cookie=cookie)
        if scope["query_string"] == b"cookies":
            send = renewing_cookie(send)
    await app(scope, receive, send)


pem = sys.argv[3] if len(sys.argv) > 3 else None
uvicorn.run(as_before_2026, port=int(sys.argv[2]), ssl_certfile=pem, log_level="error")
