"""Sends a tool request with its owner's secrets and tokens, and once more if a personal server lacked one."""

from collections.abc import Callable
from functools import partial

from hostler_common.errors import SetupNeeded
from hostler_common.rpc import route_pb2
from hostler_common.rpc.operations import tool_client
from hostler_master.fleet.replicas import Replica
from hostler_master.oauth.credentials import Credentials
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.job import Job, Prepare
from hostler_master.routing.node_request import NodeRequest


async def send_as_owner(
    dispatcher: Dispatcher, credentials: Credentials, job: Job, site_url: Callable[[], str]
) -> tuple[NodeRequest, route_pb2.Reply]:
    """A node fails with SetupNeeded only if no tool has run, so the second try is safe."""
    owner, record, earlier_jobs = job.caller.owner, job.record, job.record.jobs
    job.prepare = partial(_prepare, credentials, owner, job.prepare)
    try:
        return await dispatcher.send(job)
    except SetupNeeded as error:
        outage = await credentials.renew(owner, error.lacks)
    tool_client(job.request).is_second_try, record.jobs = True, earlier_jobs
    job = Job(record, job.request, job.body, job.caller, affinity=job.affinity, prepare=job.prepare)
    try:
        return await dispatcher.send(job)
    except SetupNeeded as error:
        raise outage or await credentials.explain(owner, error.lacks, site_url()) from None


async def _prepare(
    credentials: Credentials, owner: str, other: Prepare | None, request: route_pb2.Request, replica: Replica
) -> None:
    if other is not None:
        await other(request, replica)
    client = tool_client(request)
    if request.local_id:  # An earlier attempt may have gone to a node that needs other secrets.
        client.ClearField("secrets")
        client.ClearField("access_tokens")
    if replica.has_personal_servers:
        await credentials.attach(client, owner, replica.report.personal_servers)
