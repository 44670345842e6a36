"""Sends a job to a replica, and to another when the retry table says so."""

from collections.abc import Callable
from copy import copy

from hostler_common.errors import BlockedByPinnedModels, NodeLost, NotFound, RequestError, Unavailable
from hostler_common.rpc import route_pb2
from hostler_common.rpc.operations import TOOL_OPERATIONS, tool_client
from hostler_master.fleet.pool import Lease, Pool
from hostler_master.fleet.prefix_index import NO_PROMPT
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest
from hostler_master.routing.picker import ReplicaPicker
from hostler_master.routing.record import message_of
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.retry import Retry, falls_back, fault_of

BACKEND_STATUS = "backend_status"  # the error code of a reply that a backend gave an error status


class Dispatcher:
    def __init__(self, resolver: Resolver, picker: ReplicaPicker, clock: Callable[[], float]) -> None:
        self._resolver = resolver
        self._picker = picker
        self._clock = clock

    async def send(self, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        """Returns once a reply has begun. The caller closes the NodeRequest."""
        request, record, caller = job.request, job.record, job.caller
        request.request_id, request.caller, request.priority = record.request_id, caller.name, caller.priority
        if job.operation in TOOL_OPERATIONS:
            tool_client(request).owner = caller.owner
        record.operation = job.operation
        earlier_attempts = len(record.attempts)
        try:
            return await (self._send_to_alias(job) if job.models else self._send_until_answered(job))
        finally:
            record.jobs += len(record.attempts) > earlier_attempts

    async def _send_to_alias(self, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        """Tries an alias's models in turn. If all fail, it raises the error of the first that exists."""
        named, failure = ", ".join(job.models), None
        while True:
            try:
                return await self._send_until_answered(job)
            except RequestError as error:
                if not falls_back(error):
                    raise
                if failure is None and type(error) is not NotFound:
                    failure = copy(error)  # without the traceback, which leads to the body
                if not job.fall_back():
                    cause = f"it is an alias of {named}, and no such model is served"
                    raise failure or NotFound(
                        f'model "{job.request.public_id}" was not found: {cause}'
                    ) from None

    async def _send_until_answered(self, job: Job) -> tuple[NodeRequest, route_pb2.Reply]:
        failure: RequestError | None = None
        while True:
            try:
                pool, replica = await self._picker.place(job)
            except Unavailable:
                # A tool call that gets here has not run, which the error of a lost node would leave in doubt.
                if failure is None or (job.is_for_tools and isinstance(failure, NodeLost)):
                    raise
                raise failure from None
            report = replica.report
            # A request that joins a load shares the eviction that began it.
            evicts = not (replica.is_loaded or report.fits) and job.needs_backend_of(replica)
            try:
                node_request, reply = await self._attempt(job, pool, replica)
            except RequestError as error:
                retry = job.failed(replica, error.phase, error.blame, self._clock(), evicted=evicts)
                if retry is Retry.NO:
                    raise
                if retry is Retry.AGAIN:
                    await self._resolver.await_report_after(replica, report)
                failure = error.reworded(str(error))  # without the traceback, which leads to the body
                continue
            if reply.status < 500:
                job.answered(replica, reply.status, self._clock())
                return node_request, reply
            attempt = node_request.attempt
            attempt.error, attempt.message = BACKEND_STATUS, f"the backend answered {reply.status}"
            retry = job.failed(replica, *fault_of(reply), self._clock(), evicted=evicts)
            if retry is Retry.NO or not any(map(job.may_go_to, pool.replicas.values())):
                return node_request, reply
            node_request.close()

    async def _attempt(self, job: Job, pool: Pool, replica: Replica) -> tuple[NodeRequest, route_pb2.Reply]:
        job.breaker_of(replica).attempted(self._clock())
        if job.prepare is not None:
            await job.prepare(job.request, replica)
        lease = Lease(replica, pool if job.needs_backend_of(replica) else None)
        if job.prompt is not NO_PROMPT:
            job.request.infer.prefixes[:], job.request.infer.unread_tokens = lease.note_prompt(job.prompt)
        node_request = NodeRequest(lease, job.request, job.body)
        job.record.attempts.append(node_request.attempt)
        try:
            reply = await node_request.head()
        except BaseException as error:
            node_request.close()
            if isinstance(error, RequestError):
                if job.caller.models and isinstance(error, BlockedByPinnedModels):
                    error.args = (error.describe(replica.report.local_id),)
                node_request.attempt.error, node_request.attempt.message = error.code, message_of(error)
            raise
        lease.note_first_token()
        return node_request, reply
