"""Resolves `hf:` weights for a declaration: on this master, or else on a node."""

import asyncio
from collections.abc import Sequence

import msgspec

from hostler_common.config.settings import Limits
from hostler_common.errors import BadRequest, Forbidden, RequestError, Unavailable
from hostler_common.rpc import route_pb2
from hostler_common.spec.hub import Pin, Reference
from hostler_common.spec.hub_client import LISTING_IN_TIMEOUTS, resolve
from hostler_common.tasks import Tasks, in_daemon_thread
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.routing.node_request import ask_node

MAX_NODES_ASKED = 8


async def pin_weights(reference: Reference, nodes: Sequence[NodeConnection], limits: Limits) -> Pin:
    """`nodes` are the nodes that the declaration is for. Raises BadRequest or Unavailable."""
    try:
        return await in_daemon_thread(lambda: resolve(reference, limits.hub_timeout))
    except BadRequest as error:
        raise BadRequest(f"weights: {error}") from None
    except RequestError as error:
        failures = [error]
    able = [node for node in nodes if node.snapshot.from_master != "none"]
    remote, tasks = [node for node in able if node.address != "local"], Tasks()
    asked = [tasks.spawn(_ask(node, reference, limits)) for node in remote[:MAX_NODES_ASKED]]
    try:
        for answer in asyncio.as_completed(asked):
            if isinstance(outcome := await answer, Pin):
                return outcome
            failures.append(outcome)
    finally:
        await tasks.close()
    # One that reached the hub knows more than one that did not.
    for kind in (BadRequest, Forbidden):
        if telling := next((failure for failure in failures if isinstance(failure, kind)), None):
            raise BadRequest(f"weights: {telling}")
    others = "no node could either" if asked else "no node that takes declarations is connected"
    raise Unavailable(f"weights: the master cannot resolve them ({failures[0]}), and {others}")


async def _ask(node: NodeConnection, reference: Reference, limits: Limits) -> Pin | RequestError:
    request = route_pb2.Request(resolve=route_pb2.Resolve())
    try:
        async with asyncio.timeout((LISTING_IN_TIMEOUTS + 2) * limits.hub_timeout):
            body = await ask_node(node, request, limits.control_bytes, msgspec.json.encode(reference))
        if (pin := msgspec.json.decode(body, type=Pin)).is_for(reference):
            return pin
    except RequestError as error:
        return error
    except (TimeoutError, ValueError):
        pass
    return Unavailable("it gave no usable answer")
