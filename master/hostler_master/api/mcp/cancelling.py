"""Passes an MCP client's `notifications/cancelled` to the node that runs the request.

The node matches the two, as the request may have come through another master.
"""

import asyncio
import hashlib
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from hostler_common.errors import RequestError
from hostler_common.rpc import route_pb2
from hostler_master.fleet.replicas import Replica
from hostler_master.http.request import HttpRequest
from hostler_master.routing.node_request import ask

WAIT_SECONDS = 5


def cancel_id(http: HttpRequest, request_id: str | int) -> bytes:
    """Digests all that a request and its cancellation have in common, to tell it from other clients'."""
    sender = http.caller.owner, http.headers.get(b"user-agent"), http.path, http.scope["query_string"]
    return hashlib.blake2b(msgspec.json.encode([*sender, request_id]), digest_size=16).digest()


async def cancel(http: HttpRequest, request_id: str | int, replicas: Iterable[Replica]) -> None:
    cancellation = route_pb2.Cancel(cancel_id=cancel_id(http, request_id))

    async def tell(replica: Replica) -> None:
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await ask(
                    replica, route_pb2.Request(cancel=cancellation, request_id=http.record.request_id), 1024
                )

    await asyncio.gather(*map(tell, replicas))
