"""Both ends of a call from a node to its master. Its request and its reply are each read whole."""

import asyncio
from collections.abc import Awaitable, Callable

from hostler_common.errors import RequestError, TooLarge, Unavailable
from hostler_common.rpc.failures import error_of, failure_of
from hostler_common.rpc.link import Link
from hostler_common.rpc.multiplexer import Stream
from hostler_common.rpc.route_pb2 import Reply, Request
from hostler_common.sizes import MB
from hostler_common.tasks import Wakeup

MAX_CALL_BYTES = 64 * MB

Answer = tuple[Reply, bytes]


async def call(link: Link, request: Request, body: bytes) -> Answer:
    """Raises RequestError. Cancelling it ends the master's work."""
    stream, changed = link.mux.open(request, body), Wakeup()
    stream.on_change = changed.fire
    try:
        data = await _read_all(link, stream, changed)
    finally:
        link.mux.close(stream)
    if stream.failure is not None:
        raise error_of(stream.failure)
    assert stream.reply is not None  # The multiplexer takes no end without one or the other.
    return stream.reply, data


async def answer(link: Link, stream: Stream, serve: Callable[[Request, bytes], Awaitable[Answer]]) -> None:
    """Answers one call, in a task of its own, which is cancelled if the caller leaves."""
    task, changed = asyncio.current_task(), Wakeup()
    assert task is not None and stream.request is not None
    stream.on_change = lambda: task.cancel() if stream.cancelled else changed.fire()
    try:
        reply, data = await serve(stream.request, await _read_all(link, stream, changed))
        link.mux.send(stream, data, reply=reply, end=True)
    except RequestError as error:
        link.mux.fail(stream, failure_of(error))
    except Exception:
        link.mux.fail(stream, failure_of(RequestError("the master failed; its log has the cause")))
        raise
    finally:
        stream.on_change = None


async def _read_all(link: Link, stream: Stream, changed: Wakeup) -> bytes:
    data = bytearray()
    while not (stream.cancelled or link.closed):
        data += link.mux.read(stream)
        if len(data) > MAX_CALL_BYTES:
            raise TooLarge(f"a call between a node and its master is over {MAX_CALL_BYTES // MB} MB")
        if stream.ended:
            return bytes(data)
        await changed.wait()
    raise Unavailable("the connection to the master was lost")
