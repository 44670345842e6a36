"""A pipe over one gRPC call, and the options that both ends of the node route share."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from hostler_common.errors import AddressRefused, LinkDown, WrongToken
from hostler_common.rpc.pipes import MAX_MESSAGE_BYTES, M, parse
from hostler_common.sizes import MB

SERVICE = "hostler.NodeRoute"
NODE_ID_KEY = "node-id-bin"  # in the metadata, so that a master can name a node whose messages it never reads

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Left to size the window itself, gRPC pings after each message, which costs an idle master half again.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 * MB),
    # Pings find a dead connection even while no request is using it.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]

_BY_STATUS = {grpc.StatusCode.UNAUTHENTICATED: WrongToken, grpc.StatusCode.PERMISSION_DENIED: AddressRefused}
_CALL_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError)


class GrpcPipe:
    """Wraps either end of a call whose messages are plain bytes."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def read(self, kind: type[M]) -> M:
        try:
            data = await self._call.read()
        except _CALL_ERRORS as error:
            raise _link_down(error) from None
        if not isinstance(data, bytes):
            raise LinkDown("the peer closed the stream")
        return parse(kind, data)

    async def write(self, message: Message) -> None:
        try:
            await self._call.write(message.SerializeToString())
        except _CALL_ERRORS as error:
            raise _link_down(error) from None


def _link_down(error: Exception) -> LinkDown:
    if not isinstance(error, grpc.aio.AioRpcError):
        return LinkDown("the stream has ended")
    kind = _BY_STATUS.get(error.code(), LinkDown)
    return kind((error.details() or error.code().name)[:1000])
