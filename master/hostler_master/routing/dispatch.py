"""Sends a job to a replica, and tries another only when that is safe."""

from collections.abc import Callable

from hostler_common import route_pb2
from hostler_common.errors import BackendFailed, NodeLost, QueueFull, Refusal, StaleModel, Unavailable
from hostler_common.operations import OPERATION_NAMES, TOOL_OPERATIONS
from hostler_master.fleet.pool import Lease, Pool
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest
from hostler_master.routing.placement import Placement
from hostler_master.routing.resolver import Resolver

MAX_ATTEMPTS = 4
BACKEND_STATUS = "backend_status"  # the error code of a reply that a backend gave an error status

_BUSY_STATUSES = (502, 503, 504)


class Dispatcher:
    def __init__(self, resolver: Resolver, placement: Placement, clock: Callable[[], float]) -> None:
        self._resolver = resolver
        self._placement = placement
        self._clock = clock

    async def send(self, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        """Returns once a reply has begun. The caller closes the NodeRequest."""
        operation = job.request.operation
        job.request.request_id = job.record.request_id
        job.record.operation = OPERATION_NAMES[operation]
        tried: list[Replica] = []
        failure: Refusal | None = None
        for attempt in range(1, MAX_ATTEMPTS + 1):
            try:
                pool, replica = await self._placement.place(job, tried)
            except Unavailable as error:
                raise failure or error from None
            try:
                node_request, reply = await self._attempt(job, pool, replica)
            except Refusal as error:
                if _counts_against_replica(error, operation):
                    replica.breaker.failed(self._clock())
                if not _may_retry(error, operation):
                    raise
                if isinstance(error, StaleModel):
                    await self._resolver.await_next_report(replica)
                else:
                    tried.append(replica)
                failure = error
                continue
            if reply.status < 500 or reply.status == 501:
                replica.breaker.succeeded()
                return node_request, reply
            replica.breaker.failed(self._clock())
            node_request.attempt.error = BACKEND_STATUS
            tried.append(replica)
            has_other = any(
                other.node.accepts_requests and job.can_run_on(other) and other not in tried
                for other in pool.replicas.values()
            )
            if reply.status not in _BUSY_STATUSES or not has_other or attempt == MAX_ATTEMPTS:
                return node_request, reply
            node_request.close()
        assert failure is not None
        raise failure

    async def _attempt(self, job: Job, pool: Pool, replica: Replica) -> tuple[NodeRequest, route_pb2.Reply]:
        uses_backend = job.request.operation not in TOOL_OPERATIONS or replica.tools_need_backend
        replica.breaker.attempted(self._clock())
        node_request = NodeRequest(Lease(replica, pool if uses_backend else None), job.request, job.body)
        job.record.attempts.append(node_request.attempt)
        try:
            return node_request, await node_request.head()
        except BaseException as error:
            node_request.close()
            if isinstance(error, Refusal):
                node_request.attempt.error = error.code
            raise


def _counts_against_replica(error: Refusal, operation: int) -> bool:
    """A tool that failed while it ran says nothing about the replica."""
    return isinstance(error, BackendFailed) and not (operation == route_pb2.CALL_TOOL and error.started)


def _may_retry(error: Refusal, operation: int) -> bool:
    if not isinstance(error, BackendFailed | Unavailable):
        return False
    if operation == route_pb2.CALL_TOOL and error.started:
        return False  # a tool call runs at most once
    # A tool server holds state, so a transient error does not move its calls to another replica.
    is_transient = type(error) in (QueueFull, Unavailable) or (
        error.started and not isinstance(error, NodeLost)
    )
    return not (operation in TOOL_OPERATIONS and is_transient)
