"""Finds everything that would keep this node's models from running. Starts no model and writes nothing."""

import os
from dataclasses import dataclass, field

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.sizes import format_size
from hostler_common.spec.model_spec import ModelSpec
from hostler_mcp.definition import Severity
from hostler_node.devices.reading import Reading
from hostler_node.devices.survey import Devices
from hostler_node.engines.artifacts import Artifacts, has_artifacts
from hostler_node.engines.hardware import find_devices
from hostler_node.engines.registry import ENGINES
from hostler_node.models.model import EngineModel
from hostler_node.models.scan import Scan
from hostler_node.readers.folder import ModelFolder
from hostler_node.scheduling.residents import Needs
from hostler_node.scheduling.room import Capacity, Plan, is_too_large, plan_room, why_it_cannot_fit
from hostler_node.scheduling.sizing import Sizing


@dataclass
class CheckReport:
    models: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    has_unused_settings: bool = False
    devices: list[list[str]] = field(default_factory=list)  # index, name, total, used
    needs: list[list[str]] = field(default_factory=list)  # model, need, its source, where it would go


def check_models(config: Config) -> CheckReport:
    folder = ModelFolder(config)
    try:
        is_made_at_start = config.models.makes_its_folder and not os.path.exists(config.models.config_dir)
        scan = Scan() if is_made_at_start else folder.scan()
    except ConfigError as error:
        return CheckReport(problems=error.problems)
    problems = [problem for broken in scan.broken.values() for problem in broken]
    report = CheckReport(
        [*scan.models, *(f"{name} (to be downloaded)" for name in scan.downloads)], problems, scan.warnings()
    )
    _check_files(config, scan, report)
    _check_config(config, scan, folder.specs, report)
    if models := scan.engine_models:
        _check_memory(config, models, report)
    return report


def _check_files(config: Config, scan: Scan, report: CheckReport) -> None:
    artifacts = Artifacts(config)
    for name, model in scan.models.items():
        report.warnings += map(str, model.warnings)
        report.has_unused_settings |= bool(model.warnings)
        if has_artifacts(model):
            report.problems += artifacts.obstacles(model)
        if isinstance(model, EngineModel) and (
            missing := ENGINES[model.backend.engine].missing_command(model, config)
        ):
            report.problems.append(missing)
        for finding in scan.findings(name):
            problem = Problem(str(model.file), finding.key, finding.message)
            if finding.severity is Severity.WARNING:
                report.warnings.append(str(problem))
            else:
                report.problems.append(problem)


def _check_config(config: Config, scan: Scan, specs: list[ModelSpec], report: CheckReport) -> None:
    for name in config.mcp.pass_env:
        if name not in os.environ:
            report.warnings.append(
                f"{config.file}: mcp.pass_env: {name} is not set here, so it is not passed on"
            )
    missing = (ENGINES[spec.engine].missing_program(spec, config) for spec in specs if spec.engine)
    report.problems += dict.fromkeys(filter(None, missing))
    startup = config.models.startup_model
    if startup and startup not in {*scan.models, *scan.broken, *scan.downloads}:
        files = f"{startup}.kcpps, {startup}.model.yaml or {startup}.mcp.json"
        message = f"there is no {files} in {config.models.config_dir}; IDs are case-sensitive"
        report.problems.append(Problem(str(config.file), "models.startup_model", message))


def _check_memory(config: Config, models: dict[str, EngineModel], report: CheckReport) -> None:
    """Checks each model against empty devices, as what is in use now may be this node's own models."""
    devices = find_devices(config)
    readings = devices.read()
    report.devices = [_device_row(devices, index, reading) for index, reading in readings.items()]
    for index, reading in readings.items():
        if reading.error:
            report.problems.append(Problem(str(config.file), "backend.gpus", f"GPU {index}: {reading.error}"))
    capacity = devices.capacity(readings, dict.fromkeys(readings, 0))
    sizing = Sizing(devices)
    sizing.prepare(models)
    for name, model in models.items():
        needs = sizing.needs_of(model)
        report.needs.append([name, *_need(model, needs), _place(needs, capacity)])
        if is_too_large(needs, capacity) and capacity and not needs.can_spill:
            report.problems.append(
                Problem(
                    str(model.file),
                    model.keys.get("memory", "memory"),
                    str(why_it_cannot_fit(needs, capacity, ())),
                )
            )
    if None in capacity.values() and any(model.backend.placement.is_by_memory for model in models.values()):
        cause = "a device cannot be measured, so a model that is placed by memory takes all of it"
        report.warnings.append(f"{config.file}: backend.gpu_memory: {cause}; give its size here")


def _device_row(devices: Devices, index: int, reading: Reading) -> list[str]:
    total = devices.stated_total(index) or reading.total
    return [
        str(index) if devices.config.backend.gpus else "all",
        reading.name,
        format_size(total) if total else "unknown",
        "unknown" if reading.used is None else format_size(reading.used),
    ]


def _need(model: EngineModel, needs: Needs) -> tuple[str, str]:
    if needs.memory:
        return format_size(needs.memory), needs.memory_source
    if not needs.gpus:
        return "no GPU", ""
    source = "size unknown" if model.backend.placement.is_by_memory else "share"
    part = f"{needs.most_of_each:.3g} of " if needs.most_of_each < 1 else ""
    return f"{part}{needs.gpus:g} GPU{'s' if needs.gpus > 1 else ''}", source


def _place(needs: Needs, capacity: Capacity) -> str:
    plan: Plan[str] | None = plan_room(needs, capacity, [], [])
    if plan is None:
        return "nowhere"
    if plan.spills:
        return "all, and spills to RAM"
    count = len(plan.reserved)
    return f"{count} device{'s' if count > 1 else ''}" if count else ""
