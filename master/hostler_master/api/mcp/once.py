"""Runs a tool call that has an Idempotency-Key once, and gives each repeat the same outcome."""

from collections.abc import Awaitable, Callable

import msgspec

from hostler_common.apis import mcp
from hostler_common.errors import StoreError, Unavailable
from hostler_master.accounts.idempotency import Idempotency
from hostler_master.api.mcp.envelope import CallParams, RpcMessage
from hostler_master.http.idempotency_key import claim_for
from hostler_master.http.request import HttpRequest

Outcome = tuple[str, bytes]  # the kind of JSON-RPC error, if any, and the body


async def call_once(
    once: Idempotency,
    http: HttpRequest,
    message: RpcMessage,
    position: int,
    call: Callable[[], Awaitable[Outcome]],
) -> Outcome:
    """A repeat may have another JSON-RPC id or progress token, so those are no part of the request."""
    params = msgspec.structs.astuple(msgspec.json.decode(message.params, type=CallParams))
    target = http.scope["raw_path"].removeprefix(mcp.PATH.encode()) + http.scope["query_string"]
    claim = await claim_for(http, [target, *(memoryview(each) for each in params)], position)
    http.outlives_client = True  # A client whose connection is cut comes back for the outcome.
    try:
        await once.begin(claim)
    except StoreError as error:
        raise Unavailable(f"the call has not run, as its Idempotency-Key needs the store: {error}") from error
    if claim.earlier_reply is not None:
        return msgspec.msgpack.decode(claim.earlier_reply, type=Outcome)
    async with once.running(claim):
        outcome = await call()
        await once.save(claim, msgspec.msgpack.encode(outcome))
        return outcome
