"""A request for a model, before a replica has been chosen for it."""

from dataclasses import dataclass

from hostler_common import route_pb2
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.record import RequestRecord


@dataclass(slots=True)
class Job:
    record: RequestRecord
    request: route_pb2.Request
    body: bytes = b""
    conversation: int | None = None
    affinity: str = ""
    node_id: str = ""  # only this node will do
    features: frozenset[str] = frozenset()  # it goes only to a node that has them all

    def can_run_on(self, replica: Replica) -> bool:
        return self.features <= replica.node.features
