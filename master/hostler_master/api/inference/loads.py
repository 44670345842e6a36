"""Sends the requests that only load or unload a model, as Ollama's API has them."""

from hostler_common.rpc import route_pb2
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.job import Job
from hostler_master.routing.node_request import NodeRequest
from hostler_master.routing.resolver import Resolver


async def send_load(
    dispatcher: Dispatcher, resolver: Resolver, job: Job, *, unloads: bool
) -> tuple[NodeRequest, route_pb2.Reply]:
    """Sends it as `Dispatcher.send` does, and returns once the listings agree, as clients look next."""
    if unloads:
        await _unload_all_but_one(dispatcher, resolver, job)
    node_request, reply = await dispatcher.send(job)
    try:
        if reply.status == 200:
            await resolver.await_reports([node_request.replica], loaded=not unloads)
    except BaseException:
        node_request.close()
        raise
    return node_request, reply


async def _unload_all_but_one(dispatcher: Dispatcher, resolver: Resolver, job: Job) -> None:
    """Unloads every replica but one, and points the job at that one, whose reply the client gets."""
    job.name, job.models = job.model, ()  # an alias's fallbacks serve other names too
    _, pool = await resolver.resolve(job.name, job.caller)
    replicas = [
        replica for replica in pool.replicas.values() if replica.is_resident and replica.node.accepts_requests
    ]
    if replicas:
        job.node_id = replicas.pop().node.node_id
    for replica in replicas:
        other = Job(
            job.record, job.request, job.body, job.caller, name=job.name, node_id=replica.node.node_id
        )
        node_request, _ = await dispatcher.send(other)
        node_request.close()
    await resolver.await_reports(replicas, loaded=False)
