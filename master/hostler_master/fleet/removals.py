"""Tells every node which owners are gone for good, also a node that was away at the time. No I/O."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from hostler_common.rpc.route_pb2 import MasterMessage, RemovedOwners
from hostler_master.fleet.replicas import NodeConnection

MAX_IN_A_MESSAGE = 10_000


def news_of_removals(
    nodes: Iterable[NodeConnection], removed: Collection[str]
) -> Iterator[tuple[NodeConnection, MasterMessage]]:
    """Yields what each node has yet to be told, and counts it as told. `removed` only grows, at its end."""
    for node in nodes:
        if node.removals_told < len(removed):
            owners = list(islice(removed, node.removals_told, node.removals_told + MAX_IN_A_MESSAGE))
            node.removals_told += len(owners)
            yield node, MasterMessage(removed_owners=RemovedOwners(owners=owners))
