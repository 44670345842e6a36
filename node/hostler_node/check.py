"""Finds everything that would keep this node's models from running. Starts and writes nothing."""

import os

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.engines.artifacts import Artifacts, has_artifacts
from hostler_node.engines.by_name import ENGINES
from hostler_node.models.folder import ModelFolder, Scan
from mcp_tool_router._servers.definition import Severity


def check_models(config: Config) -> tuple[Scan, list[Problem], list[str]]:
    """The models, their problems, and warnings."""
    try:
        scan = ModelFolder(config).scan()
    except ConfigError as error:
        return Scan(), error.problems, []
    problems = [problem for broken in scan.broken.values() for problem in broken]
    artifacts = Artifacts(config)
    warnings = scan.warnings()
    for name, model in scan.models.items():
        if has_artifacts(model):
            problems += artifacts.obstacles(model)
        for finding in scan.findings(name):
            problem = Problem(str(model.file), finding.key, finding.message)
            if finding.severity is Severity.WARNING:
                warnings.append(str(problem))
            else:
                problems.append(problem)
    for name in config.mcp.pass_env:
        if name not in os.environ:
            warnings.append(f"{config.file}: mcp.pass_env: {name} is not set here, so it is not passed on")
    kinds = {model.engine.kind for model in scan.models.values() if model.weights}
    for kind in sorted((kinds | ({config.backend.mode} if scan.broken else set())) & ENGINES.keys()):
        try:
            ENGINES[kind].find_program(config)
        except ConfigError as error:
            problems += error.problems
    startup = config.models.startup_model
    if startup and startup not in scan.models and startup not in scan.broken:
        files = f"{startup}.kcpps or {startup}.mcp.json"
        message = f"there is no {files} in {config.models.config_dir}; IDs are case-sensitive"
        problems.append(Problem(str(config.file), "models.startup_model", message))
    return scan, problems, warnings
