"""What a node tells its masters about itself. Nothing here may hold a secret."""

from collections import Counter

from hostler_common import route_pb2
from hostler_common.config import Config
from hostler_node.models.folder import Scan
from hostler_node.models.model import LLAMA, Model
from hostler_node.scheduling.runner import Runner, needs_of
from hostler_node.tools.toolbox import Toolbox

MAX_TOOL_ERRORS = 20
LLAMA_DEFAULT_SLOTS = 4
TOOL_SLOTS = 64  # a model with no weights has no backend to saturate


def describe_node(config: Config, scan: Scan, runner: Runner, toolbox: Toolbox) -> route_pb2.Snapshot:
    return route_pb2.Snapshot(
        models=[
            *(_describe_model(model, config, runner, toolbox) for model in scan.models.values()),
            *(
                route_pb2.Model(local_id=name, error=scan.error(name), state="stopped")
                for name in scan.broken
            ),
        ],
        gpus=config.backend.gpus,
        ranking=toolbox.ranker.status,
        ranking_error=toolbox.ranker.error,
    )


def heartbeat(runner: Runner) -> route_pb2.Heartbeat:
    active: Counter[str] = Counter()
    for model, resident in runner.scheduler.residents.items():
        active[model.name] += resident.holds
    queued = {model.name: len(queue) for model, queue in runner.scheduler.waiting.items()}
    return route_pb2.Heartbeat(active=+active, queued=queued)


def _describe_model(model: Model, config: Config, runner: Runner, toolbox: Toolbox) -> route_pb2.Model:
    resident = runner.scheduler.residents.get(model)
    host = toolbox.host(model.name)
    tool_errors = list(host.errors().items())[:MAX_TOOL_ERRORS] if host else []
    slots = max(model.settings.parallelrequests, 0) or (LLAMA_DEFAULT_SLOTS if model.backend == LLAMA else 1)
    return route_pb2.Model(
        local_id=model.name,
        identity=model.identity,
        weights=model.weights,
        facets=model.facets,
        error=runner.last_error.get(model.name, ""),
        backend=model.backend,
        state=resident.state if resident else "stopped",
        fits=runner.scheduler.fits(needs_of(model)),
        slots=min(slots, 1 << 16) if model.weights else TOOL_SLOTS,
        mcp=model.mcp,
        tool_host=model.tool_host,
        tool_errors={name[:200]: error[:500] for name, error in tool_errors},
        capabilities=model.capabilities,
        gpus=resident.devices if resident and config.backend.gpus else [],
        size=model.size,
        created=model.created,
        filename=model.file.name,
        loads=runner.loads[model.name],
        evictions=runner.evictions[model.name],
    )
