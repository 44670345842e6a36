"""Finds everything that would keep this node's models from running. Starts and writes nothing."""

import os
import shutil
from collections.abc import Iterator

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.by_name import ENGINES
from hostler_node.models.folder import ModelFolder, Scan
from hostler_node.models.model import Model


def check_models(config: Config) -> tuple[Scan, list[Problem]]:
    try:
        scan = ModelFolder(config).scan()
    except ConfigError as error:
        return Scan(), error.problems
    problems = [problem for broken in scan.broken.values() for problem in broken]
    artifacts = Artifacts(config)
    for model in scan.models.values():
        if model.tools.enabled:
            problems += [*artifacts.obstacles(model), *_missing_commands(model)]
    kinds = {model.engine.kind for model in scan.models.values() if model.weights}
    for kind in sorted((kinds | ({config.backend.mode} if scan.broken else set())) & ENGINES.keys()):
        try:
            ENGINES[kind].find_program(config)
        except ConfigError as error:
            problems += error.problems
    startup = config.models.startup_model
    if startup and startup not in scan.models and startup not in scan.broken:
        message = f"there is no {startup}.kcpps in {config.models.config_dir}; IDs are case-sensitive"
        problems.append(Problem(str(config.file), "models.startup_model", message))
    return scan, problems


def _missing_commands(model: Model) -> Iterator[Problem]:
    for index, server in enumerate(model.tools.servers.values()):
        if server.command is None:
            continue
        beside = model.file.parent / (server.cwd or "") / os.path.expanduser(server.command)
        if not shutil.which(server.command, path=(server.env or {}).get("PATH")) and not shutil.which(beside):
            message = f"{server.command} is not an executable on this host; install it or give its full path"
            yield Problem(str(model.file), f"mcp_servers[{index}].definition.command", message)
