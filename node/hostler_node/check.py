"""Finds everything that would keep this node's models from running. Starts and writes nothing."""

import os
import shutil
from collections.abc import Iterator

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.engines.artifacts import Artifacts
from hostler_node.models.folder import ModelFolder, Scan
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import BACKENDS


def check_models(config: Config) -> tuple[Scan, list[Problem]]:
    try:
        scan = ModelFolder(config).scan()
    except ConfigError as error:
        return Scan(), error.problems
    problems = [problem for broken in scan.broken.values() for problem in broken]
    artifacts = Artifacts(config)
    for model in scan.models.values():
        if model.mcp:
            problems += [*artifacts.obstacles(model), *_missing_commands(model)]
    families = {model.backend for model in scan.models.values() if model.weights}
    for family in sorted((families | ({config.backend.mode} if scan.broken else set())) & BACKENDS.keys()):
        try:
            BACKENDS[family].find_program(config)
        except ConfigError as error:
            problems += error.problems
    startup = config.models.startup_model
    if startup and startup not in scan.models and startup not in scan.broken:
        message = f"there is no {startup}.kcpps in {config.models.config_dir}; IDs are case-sensitive"
        problems.append(Problem(str(config.file), "models.startup_model", message))
    return scan, problems


def _missing_commands(model: Model) -> Iterator[Problem]:
    for index, entry in enumerate(model.settings.mcp_servers):
        server = entry.definition
        if server.command is None:
            continue
        beside = model.file.parent / (server.cwd or "") / os.path.expanduser(server.command)
        if not shutil.which(server.command, path=(server.env or {}).get("PATH")) and not shutil.which(beside):
            message = f"{server.command} is not an executable on this host; install it or give its full path"
            yield Problem(str(model.file), f"mcp_servers[{index}].definition.command", message)
