"""Checks a ModelSpec against this node, and makes the Model that the node serves. It blocks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields, replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.engines import ENGINE_INFO, SET_BY_HOSTLER
from hostler_common.spec.flag_reading import read_flags
from hostler_common.spec.flags import Flag
from hostler_common.spec.hub_names import as_hub_name
from hostler_common.spec.model_spec import EngineSpec, ModelSpec, is_url
from hostler_common.spec.shards import shards
from hostler_mcp.definition import EntryError, Finding, Severity
from hostler_mcp.entries import Servers
from hostler_mcp.redaction import Redactor
from hostler_mcp.secret_values import secrets_in_arguments, secrets_in_text, secrets_in_variables
from hostler_mcp.variables import Variables
from hostler_node.devices import visibility
from hostler_node.engines.registry import ENGINES
from hostler_node.engines.tool_hosting import USE_NODE
from hostler_node.models.model import BackendSpec, EngineModel, Model, ToolSpec
from hostler_node.readers import identity
from hostler_node.readers.fingerprints import Fingerprints
from hostler_node.readers.kcpps_servers import as_written, parse_servers
from hostler_node.readers.server_setup import for_backend, for_sandbox, node_secrets, node_variables
from hostler_node.system.digest import digest

_SET_BY_FLAGS = ("context", "embedder", "projector", "chat_template")


class Measured(NamedTuple):
    fingerprints: dict[str, list[str]]  # By field of Weights. A URL or a hub name stands for itself.
    size: int


def rule_problems(spec: ModelSpec, config: Config) -> Iterator[Problem]:
    """Yields what keeps the model from running on this node, as far as that shows without its files."""
    reserved = ENGINE_INFO[spec.engine].reserved_env if spec.engine else ()
    for name in spec.env:
        if name in reserved or (name in visibility.VARIABLES and _limits_devices(config)):
            yield spec.origin.problem(f"env.{name}", SET_BY_HOSTLER)
    if not spec.engine:
        return
    engine = ENGINES[spec.engine]
    yield from _device_problems(spec, len(config.backend.gpus))
    yield from engine.problems(spec, config)
    if spec.tools.enabled and spec.tools.host == "backend" and not engine.tool_hosting.takes_urls:
        for server in parse_servers(spec.tools.servers).usable.values():
            if server.url:
                message = f"{engine.program} cannot host the HTTP server {server.name}; {USE_NODE}"
                yield spec.origin.problem(f"{server.place}.url", message)


def _device_problems(spec: ModelSpec, listed: int) -> Iterator[Problem]:
    """`listed` is the length of `backend.gpus`. Without that list, a backend sees all the host's cards."""
    gpus, devices, units = spec.placement.gpus, spec.placement.devices if listed else 0, listed or 1
    for field, count in (("gpus", gpus), ("devices", devices if gpus else 0)):
        if isinstance(count, float | int) and count > units:
            message = f"needs {count:g} GPUs and can never fit, as this node hands out {units}"
            yield spec.origin.problem(field, f"{message}; lower it, or list more devices in backend.gpus")
    if gpus != "auto" and 0 < ceil(gpus) < devices:
        message = f"needs {devices} GPUs, but {spec.origin.key('gpus')} is {gpus:g}; remove one of the two"
        yield spec.origin.problem("devices", message)


def with_config_flags(spec: ModelSpec) -> ModelSpec:
    """Reads the engine's own config file, if `args` names one. Raises ConfigError."""
    flags = ENGINES[spec.engine].config_flags(spec) if spec.engine and spec.args else ()
    return read_flags(replace(spec, config_flags=flags)) if flags else spec


def locate(spec: ModelSpec) -> ModelSpec:
    """Returns the spec with an absolute path to its weights, and `~` filled in. Raises ConfigError."""
    if (args := tuple(map(_with_home, spec.args))) != spec.args:
        spec = replace(spec, args=args)
    try:
        model = ENGINES[spec.engine].locate(spec) if spec.engine else ""
    except ValueError as error:
        raise ConfigError([spec.origin.problem("model", str(error))]) from None
    return spec if model == spec.weights.model else replace(spec, weights=replace(spec.weights, model=model))


def _with_home(word: str) -> str:
    return re.sub(r"(?:^|(?<=[=,]))~(?=/)", lambda _: os.path.expanduser("~"), word)


def measure(spec: ModelSpec, cache: Fingerprints) -> Measured:
    """Fingerprints the model's files. Raises ConfigError with every file that cannot be read."""
    files_at = ENGINES[spec.engine].weight_files if spec.engine else shards
    found: dict[str, list[tuple[str, int]]] = defaultdict(list)
    problems = []
    for name, locations in spec.weights.locations().items():
        for location in locations:
            try:
                is_here = os.path.isabs(location)
                found[name] += map(cache.of, files_at(Path(location))) if is_here else [(location, 0)]
            except OSError as error:
                cause = f"cannot read {error.filename or location} ({error.strerror})"
                problems.append(spec.origin.problem(name, f"{cause}; {_remedy(spec, location)}"))
            except ValueError as error:
                problems.append(spec.origin.problem(name, str(error)))
    if problems:
        raise ConfigError(problems)
    fingerprints = {name: [fingerprint for fingerprint, _ in files] for name, files in found.items()}
    return Measured(fingerprints, sum(size for files in found.values() for _, size in files))


def _remedy(spec: ModelSpec, location: str) -> str:
    typed = location.removeprefix(f"{spec.origin.file.parent}{os.sep}")
    name = as_hub_name(typed, may_be_path=False)
    return "put it there or correct the path" + (
        f", or write {name} if it is on the hub" if name != typed else ""
    )


def build_model(spec: ModelSpec, measured: Measured, config: Config) -> Model:
    """Builds the model that the node serves. Raises ConfigError for a bad variable or option."""
    variables, engine = node_variables(config), ENGINES.get(spec.engine)
    filled_in: dict[str, str] = {}

    def fill(text: str, key: str) -> str:
        return variables.fill_text(text, key, filled_in)

    try:
        spec = replace(spec, env={name: fill(text, f"env.{name}") for name, text in spec.env.items()})
        spec = engine.prepare(spec, fill) if engine else spec
    except EntryError as error:
        raise ConfigError([spec.origin.problem(error.key, str(error))]) from None
    # Stored identities were made from the file's keys alone, so what flags add counts among the contents.
    from_flags = [name for name in _SET_BY_FLAGS if name in spec.origin.before_flags]
    fingerprints = {name: each for name, each in measured.fingerprints.items() if name not in from_flags}
    tools = _tool_spec(spec, config, variables)
    weights_digest = engine.weights_digest(spec, fingerprints) if engine else ""
    identity_parts = identity.identity_parts(spec, weights_digest, fingerprints)
    secrets = [*secrets_in_variables(spec.env), *secrets_in_variables(filled_in)]
    secrets += [secret for server in tools.servers.values() for secret in server.secrets()]
    model = Model(
        name=spec.name,
        file=spec.origin.file,
        tools=tools,
        identity_parts=identity_parts,
        identity=digest(identity_parts),
        redactor=Redactor([*secrets_in_spec(spec, config), *secrets]),
        env_files=frozenset(variables.files_read),
        keys=spec.origin.keys,
        warnings=(*spec.origin.warnings, *(engine.unused_settings(spec, config) if engine else ())),
    )
    if engine is None:
        return model
    backend = BackendSpec(
        **{each.name: getattr(spec, each.name) for each in fields(EngineSpec)},
        fingerprints=measured.fingerprints,
        servers=tools.servers if spec.tools.host == "backend" else {},
    )
    card = engine.card(spec, config)
    added = (Flag(name, (str(getattr(spec.weights, name, spec.context)),)) for name in from_flags)
    return EngineModel(
        **vars(model),
        backend=backend,
        policy=spec.policy,
        weights_digest=weights_digest,
        size=measured.size,
        card=card,
        answer_flags=(*added, *engine.answer_flags(spec, config)),
    )


def secrets_in_spec(spec: ModelSpec, config: Config) -> Iterator[str]:
    """Yields the secrets that show without filling in any variable."""
    yield from node_secrets(config)
    yield from spec.origin.secrets
    for arguments in (spec.args, *(program.extra_args for program in config.programs.values())):
        yield from secrets_in_arguments(arguments)
    for server in parse_servers(spec.tools.servers).usable.values():
        yield from server.secrets()
    for locations in spec.weights.locations().values():
        for url in filter(is_url, locations):
            yield from secrets_in_text(url)


def _tool_spec(spec: ModelSpec, config: Config, variables: Variables) -> ToolSpec:
    wanted, written = spec.tools, as_written(spec.tools.servers)
    toolsets = wanted.toolsets if config.mcp.enabled and wanted.enabled is not False else ()
    has_own = config.mcp.enabled and bool(wanted.enabled)
    servers = for_sandbox(variables.fill_all(parse_servers(wanted.servers)), config) if has_own else Servers()
    if wanted.host == "backend" and spec.engine:
        servers = for_backend(servers, ENGINES[spec.engine].tool_hosting, config)
    ignored = [Finding("", key, message, Severity.WARNING) for key, message in _ignored(spec, config)]
    return ToolSpec(
        enabled=has_own or bool(toolsets),
        host="node" if toolsets and not servers.usable else wanted.host,
        servers=servers.usable,
        toolsets=tuple(toolsets),
        findings=(*servers.findings, *ignored),
        written={name: written[name] for name in servers.usable},
    )


def _ignored(spec: ModelSpec, config: Config) -> Iterator[tuple[str, str]]:
    if spec.tools.servers and spec.tools.enabled is None:
        yield "mcp_servers", 'are not served; add "mcp_enabled": true, or false if that is meant'
    if spec.tools.toolsets and not config.mcp.enabled:
        yield spec.origin.key("toolsets"), "are not served; set mcp.enabled in the YAML"


def _limits_devices(config: Config) -> bool:
    return bool(config.backend.gpus) or any(name in os.environ for name in visibility.VARIABLES)
