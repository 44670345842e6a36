"""What a node tells its masters about itself. Only an OAuthServer, which no listing shows, holds a secret."""

import time
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice

from hostler_common.config.settings import Config
from hostler_common.rpc import route_pb2
from hostler_common.rpc.pipes import MAX_MESSAGE_BYTES
from hostler_common.sizes import MB, format_size
from hostler_common.spec.engines import ENGINE_INFO
from hostler_common.spec.hub import Pin
from hostler_mcp.definition import Severity
from hostler_node.declarations.reconciler import Reconciler
from hostler_node.engines.registry import ENGINES
from hostler_node.models.card import ModelCard
from hostler_node.models.model import BackendSpec, EngineModel, Model, backend_hosts_tools
from hostler_node.models.scan import Scan
from hostler_node.scheduling.residents import Resident
from hostler_node.scheduling.runner import Runner
from hostler_node.system.digest import digest
from hostler_node.tools.copies import are_stateless, tools_digest
from hostler_node.tools.hosts.base import errors_by_place
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.watcher import Watcher

MAX_SNAPSHOT_BYTES = MAX_MESSAGE_BYTES - MB  # a Hello has more beside it
MAX_TOOL_ERRORS = 20
MAX_SETTINGS_NAMED = 100
MAX_SLOTS = 65_536
MAX_SECONDS_LEFT = 10**9  # any more is for ever
TOOL_SLOTS = 64  # a model with no weights has no backend to saturate


def describe_models(
    scan: Scan, config: Config, runner: Runner, hosts: ToolHosts, declarations: Reconciler
) -> list[route_pb2.Model]:
    fits = cache(runner.fits)  # many models have the same needs, but for their names
    usable = [_describe_model(model, scan, config, runner, hosts) for model in scan.models.values()]
    for report in usable:
        name = report.local_id
        report.fits = name not in runner.models or fits(replace(runner.needs_of(name), name=""))
        report.updating = declarations.is_updating(name)
    return usable + [
        route_pb2.Model(local_id=name, error=scan.error(name), state="stopped") for name in scan.broken
    ]


def within_limit(snapshot: route_pb2.Snapshot, limit: int = MAX_SNAPSHOT_BYTES) -> route_pb2.Snapshot:
    """Drops warnings from a snapshot that is so large that a master would hang up on it."""
    if snapshot.ByteSize() > limit:
        for model in snapshot.models:
            model.error = model.error[:500]
            model.ClearField("warnings")
            model.ClearField("tool_errors")
        snapshot.error = (
            f"its models' errors and warnings are over {format_size(limit)}, and are left out; "
            "run `hostler check` on that host"
        )
    return snapshot


def describe_downloads(
    watcher: Watcher, declarations: Reconciler
) -> list[tuple[route_pb2.Download, route_pb2.Progress]]:
    """Describes the downloads.

    One that has just ended counts until its model is offered, so that no request finds neither.
    """
    described = [
        (route_pb2.Download(local_id=name, size=pin.size), route_pb2.Progress(bytes=pin.size))
        for name, pin in declarations.whole_but_not_offered().items()
    ]
    for name, want in watcher.scan.downloads.items():
        size, progress = want.size if isinstance(want, Pin) else 0, watcher.downloads.progress(want)
        described.append(
            (
                route_pb2.Download(local_id=name, size=size, error=progress.error[:1000]),
                route_pb2.Progress(
                    bytes=progress.done_bytes, bytes_per_second=int(progress.bytes_per_second)
                ),
            )
        )
    return described


def describe_load(runner: Runner, requests: int) -> route_pb2.Heartbeat:
    active: Counter[str] = Counter()
    for spec, resident in runner.residents.items():
        if resident.leases:
            active[spec.name] += resident.leases
    now = time.monotonic()
    left = {spec.name: resident.seconds_left(now) for spec, resident in runner.residents.items()}
    return route_pb2.Heartbeat(
        active=active,
        queued=runner.queue_lengths(),
        requests=requests,
        devices=runner.describe_devices(),
        seconds_left={name: seconds for name, seconds in left.items() if seconds < MAX_SECONDS_LEFT},
    )


def _describe_model(
    model: Model, scan: Scan, config: Config, runner: Runner, hosts: ToolHosts
) -> route_pb2.Model:
    tools = hosts.get(model.name)
    # Warnings come last, as only so many are sent.
    findings = sorted(scan.findings(model.name), key=lambda finding: finding.severity is Severity.WARNING)
    tool_errors = tools.errors() if tools else {}
    for place, error in errors_by_place(findings).items():
        tool_errors.setdefault(place, error)  # a running server's own error says more
    if backend_hosts_tools(model):  # unless a backend has only seen the pipe of a missing program close
        tool_errors |= errors_by_place(each for each in findings if each.key.endswith(".command"))
    report = route_pb2.Model(
        local_id=model.name,
        identity=model.identity,
        identity_parts=model.identity_parts,
        version=model.version,
        error="; ".join(filter(None, (runner.last_error.get(model.name), scan.error(model.name)))),
        state="stopped",
        warnings=[f"{each.key}: {each.message}" for each in model.warnings[:MAX_TOOL_ERRORS]],
        slots=0 if isinstance(model, EngineModel) else TOOL_SLOTS,
        mcp=model.tools.enabled,
        tool_host=model.tools.host,
        tool_errors={name[:200]: error[:500] for name, error in islice(tool_errors.items(), MAX_TOOL_ERRORS)},
        toolsets=[model.name] if model.tools.toolset_digest else model.tools.toolsets,
        toolset_digest=model.tools.toolset_digest,
        tools_digest=tools_digest(model, scan.models) if model.tools.enabled else "",
        tools_are_stateless=are_stateless(model, scan.models),
        mcp_capabilities=tools.capabilities if tools else [],
        personal_servers=hosts.personal_servers(model.name),
        has_untried_urls=hosts.has_untried_urls(model.name),
        capabilities=model.capabilities,
        created=model.created,
        filename=model.file.name,
    )
    if (contents := model.contents) and "router_identity" not in model.identity_parts:
        report.identity_parts.update(islice(contents.settings.items(), MAX_SETTINGS_NAMED))
        report.settings, report.contents = digest(contents.settings), model.contents_digest
        report.is_hashing = contents.digest is None
    if isinstance(model, EngineModel):
        report.MergeFrom(_describe_backend(model, config, runner))
    return report


def _describe_backend(model: EngineModel, config: Config, runner: Runner) -> route_pb2.Model:
    spec = model.backend
    resident, needs = runner.residents.get(spec), runner.needs_of(model.name)
    too_large = runner.is_too_large(needs)
    return route_pb2.Model(
        weights=model.weights_digest,
        backend=ENGINE_INFO[spec.engine].backend_mode,
        state=resident.state if resident else "stopped",
        memory=needs.memory,
        memory_source=needs.memory_source,
        too_large=too_large,
        spills=resident.spills if resident else too_large and needs.can_spill,
        load_failed_after_eviction=spec in runner.load_failed_after_eviction,
        slots=min(runner.slots_of(model) or 0, MAX_SLOTS),
        gpus=resident.devices if resident and config.backend.gpus else [],
        size=model.size,
        loads=runner.loads[model.name],
        evictions=runner.evictions[model.name],
        card=_describe_card(model, runner.card_of(model)),
        shares_cache=model.policy.shares_cache,
        saves_conversations=config.models.prompt_cache > 0 and ENGINES[spec.engine].saves_conversations(spec),
        has_weights_in_ram=runner.read_ahead.is_in_ram(model.name),
        bytes_on_gpus=_bytes_on_gpus(model, resident) if resident and runner.has_gpu else 0,
    )


def _describe_card(model: Model, card: ModelCard) -> route_pb2.ModelCard:
    chats = "completion" in model.capabilities
    # Where the template is unknown, whoever gave the model tools has said that it takes them.
    takes_tools = model.tools.enabled if card.takes_tools is None else card.takes_tools
    further = [name for name, has in (("tools", takes_tools), ("thinking", card.thinks)) if has and chats]
    return route_pb2.ModelCard(
        family=card.family,
        parameter_size=card.parameter_size[:100],
        quantization=card.quantization,
        format=card.format,
        context=min(card.context, 2**31),
        capabilities=card.capabilities
        or [*(name for name in model.capabilities if name != "tools"), *further],
    )


def _bytes_on_gpus(model: EngineModel, resident: Resident[BackendSpec]) -> int:
    """Returns a model's reserved GPU memory. A reading would change the snapshot every few seconds."""
    if not resident.devices or not ENGINES[model.backend.engine].uses_gpu(model.backend):
        return 0
    if resident.held_asleep is not None:
        return sum(resident.held_asleep.values())
    return sum(resident.reserved.values()) if resident.spills else resident.needs.memory or model.size
