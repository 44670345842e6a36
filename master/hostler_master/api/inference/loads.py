"""Sends the requests of Ollama's API that only load or unload a model."""

from hostler_common.rpc import route_pb2
from hostler_master.master import Master
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest


async def send_load(master: Master, job: Job, *, unloads: bool) -> tuple[NodeRequest, route_pb2.Reply]:
    """As `Dispatcher.send`. It returns once /api/ps agrees, as a client looks there next."""
    if unloads:
        await _unload_all_but_one(master, job)
    node_request, reply = await master.dispatcher.send(job)
    try:
        if reply.status == 200:
            await master.resolver.await_reports([node_request.replica], loaded=not unloads)
    except BaseException:
        node_request.close()
        raise
    return node_request, reply


async def _unload_all_but_one(master: Master, job: Job) -> None:
    """The job is left for the last replica, whose reply the client gets. Each node decides for itself."""
    job.name, job.models = job.model, ()  # an alias's fallbacks serve other names too
    _, pool = await master.resolver.resolve(job.name, job.caller)
    replicas = [
        replica for replica in pool.replicas.values() if replica.is_resident and replica.node.accepts_requests
    ]
    if replicas:
        job.node_id = replicas.pop().node.node_id
    for replica in replicas:
        other = Job(
            job.record, job.request, job.body, job.caller, name=job.name, node_id=replica.node.node_id
        )
        node_request, _ = await master.dispatcher.send(other)
        node_request.close()
    await master.resolver.await_reports(replicas, loaded=False)
