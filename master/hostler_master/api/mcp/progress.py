"""Relays a request's progress to its client, as server-sent events."""

import msgspec

from hostler_common.apis.base import SSE
from hostler_common.apis.mcp import ProgressLine
from hostler_common.errors import BackendFailed, Phase
from hostler_common.lines import LineBuffer
from hostler_common.rpc.multiplexer import WINDOW
from hostler_master.http.request import HttpRequest
from hostler_master.routing.node_request import NodeRequest

_FRAMING_BYTES = 1024

_decode_line = msgspec.json.Decoder(ProgressLine).decode


def accepts_events(http: HttpRequest) -> bool:
    accepted = http.headers.get(b"accept", b"*/*").lower()
    return SSE.encode() in accepted or b"*/*" in accepted


def event(message: bytes) -> bytes:
    return b"event: message\ndata: " + message + b"\n\n"


async def relay_progress(
    http: HttpRequest, node_request: NodeRequest, token: object, limit: int
) -> tuple[str, bytes]:
    """Begins the reply, and leaves it open. Returns the outcome's kind of error, if any, and its body."""
    await http.start(200, SSE)
    buffer = LineBuffer(limit + _FRAMING_BYTES + WINDOW)  # The chunk that ends a line may have further ones.
    while chunk := await node_request.read():
        if not (texts := buffer.feed(chunk).split(b"\n")[:-1]):
            continue
        try:
            lines = list(map(_decode_line, texts))
        except ValueError:
            break
        if reports := [_notification(line, token) for line in lines if line.progress is not None]:
            await http.write(b"".join(map(event, reports)))
        if lines[-1].progress is None:
            await node_request.read()  # its end, which brings the trailer
            return lines[-1].error_kind, bytes(lines[-1].outcome)
    raise BackendFailed("the node sent a malformed reply", phase=Phase.RUNNING)


def _notification(line: ProgressLine, token: object) -> bytes:
    params = {**(line.progress or {}), "progressToken": token}
    return msgspec.json.encode({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
