"""What a node tells its masters about itself. Nothing here may hold a secret."""

from collections import Counter

from hostler_common import route_pb2
from hostler_common.config import Config
from hostler_node.engines.by_name import ENGINES
from hostler_node.models.folder import Scan
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Runner
from hostler_node.tools.hosts.tool_hosts import ToolHosts

MAX_TOOL_ERRORS = 20
MAX_SLOTS = 65_536
GUESSED_SLOTS = 4  # where they are unknown; the master spreads load by them
TOOL_SLOTS = 64  # a model with no weights has no backend to saturate


def describe_models(scan: Scan, config: Config, runner: Runner, hosts: ToolHosts) -> list[route_pb2.Model]:
    usable = [
        _describe_model(model, scan.error(model.name), config, runner, hosts)
        for model in scan.models.values()
    ]
    return usable + [
        route_pb2.Model(local_id=name, error=scan.error(name), state="stopped") for name in scan.broken
    ]


def describe_load(runner: Runner, requests: int) -> route_pb2.Heartbeat:
    active: Counter[str] = Counter()
    for spec, resident in runner.scheduler.residents.items():
        if resident.holds:
            active[spec.name] += resident.holds
    queued = {spec.name: len(queue) for spec, queue in runner.scheduler.waiting.items()}
    return route_pb2.Heartbeat(active=active, queued=queued, requests=requests)


def _describe_model(
    model: Model, file_error: str, config: Config, runner: Runner, hosts: ToolHosts
) -> route_pb2.Model:
    resident = runner.scheduler.residents.get(model.engine)
    host = hosts.get(model.name)
    tool_errors = list(host.errors().items())[:MAX_TOOL_ERRORS] if host else []
    return route_pb2.Model(
        local_id=model.name,
        identity=model.identity,
        weights=model.weights,
        facets=model.facets,
        error="; ".join(filter(None, (runner.last_error.get(model.name), file_error))),
        backend=model.engine.kind,
        state=resident.state if resident else "stopped",
        fits=runner.scheduler.fits(runner.needs[model.name]),
        evicted_in_vain=model.engine in runner.evicted_in_vain,
        slots=_slots(model, config),
        mcp=model.tools.enabled,
        tool_host=model.tools.host,
        tool_errors={name[:200]: error[:500] for name, error in tool_errors},
        capabilities=model.capabilities,
        gpus=resident.devices if resident and config.backend.gpus else [],
        size=model.size,
        created=model.created,
        filename=model.file.name,
        loads=runner.loads[model.name],
        evictions=runner.evictions[model.name],
    )


def _slots(model: Model, config: Config) -> int:
    if not model.weights:
        return TOOL_SLOTS
    return min(ENGINES[model.engine.kind].slots(model.engine, config) or GUESSED_SLOTS, MAX_SLOTS)
