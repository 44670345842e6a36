"""Checks a parsed `.kcpps` against this node, and turns it into a model. Blocking."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.paths import resolve_path
from hostler_node.models import identity
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.gguf import shards
from hostler_node.models.kcpps import Kcpps, Settings, is_url
from hostler_node.models.model import KOBOLD, LLAMA, EngineSpec, Model, Policy, ToolSpec
from hostler_node.system.digest import digest
from hostler_node.system.processes import inherited_secrets
from hostler_node.system.redaction import Redactor
from hostler_node.system.secret_values import (
    secrets_in_arguments,
    secrets_in_settings,
    secrets_in_text,
    suggests_secret,
)

# `mcp_servers` is withheld because KoboldCpp prints all that it is given, and `password` because
# even a null would beat the key in its environment.
_WITHHELD_FROM_KOBOLD = ("mcp_", "router_", "backend_mode", "password")


def measure_files(file: Path, settings: Settings, cache: Fingerprints) -> tuple[dict[str, list[str]], int]:
    """The fingerprint or URL of everything that the model is made of, and the total size."""
    fingerprints: dict[str, list[str]] = {}
    total = 0
    problems = []
    for key, locations in settings.locations().items():
        fingerprints[key] = []
        for location in locations:
            try:
                found = [(location, 0)] if is_url(location) else map(cache.of, shards(Path(location)))
                for fingerprint, size in found:
                    fingerprints[key].append(fingerprint)
                    total += size
            except OSError as error:
                cause = f"cannot read {error.filename or location} ({error.strerror})"
                problems.append(Problem(str(file), key, f"{cause}; put the file there or correct the path"))
    if problems:
        raise ConfigError(problems)
    return fingerprints, total


def rule_problems(file: Path, settings: Settings, config: Config) -> list[Problem]:
    return [Problem(str(file), key, message) for key, message in _broken_rules(settings, config)]


def build_model(
    file: Path, source: Kcpps, fingerprints: dict[str, list[str]], size: int, config: Config
) -> Model:
    settings = source.settings
    backend, tool_host = _roles(settings, config)
    tools = ToolSpec(config.mcp.enabled and settings.mcp_enabled, tool_host, settings.servers)
    facets = identity.facets(settings, fingerprints, backend, tool_host)
    return Model(
        name=file.stem,
        file=file,
        engine=EngineSpec(
            name=file.stem,
            kind=backend,
            settings=settings.for_engine(),
            passthrough=_kobold_keys(source) if backend == KOBOLD else {},
            fingerprints=fingerprints,
            servers=tools.servers if tools.enabled and tool_host == "backend" else {},
        ),
        policy=Policy(
            ttl=settings.router_ttl,
            pinned=settings.router_pinned,
            template_kwargs=settings.jinja_kwargs,
            client_kwargs_win=settings.router_jinja_kwargs_precedence == "client",
        ),
        tools=tools,
        facets=facets,
        identity=digest(facets),
        weights=identity.weights_digest(settings, fingerprints),
        size=size,
        created=int(file.stat().st_mtime),
        redactor=redactor_for(source, config),
    )


def redactor_for(source: Kcpps, config: Config) -> Redactor:
    return Redactor(_secrets(source, config))


def _kobold_keys(source: Kcpps) -> dict[str, Any]:
    return {key: value for key, value in source.raw.items() if not key.startswith(_WITHHELD_FROM_KOBOLD)}


def _roles(settings: Settings, config: Config) -> tuple[str, str]:
    return settings.backend_mode or config.backend.mode, settings.router_mcp_host or config.mcp.host


def _broken_rules(settings: Settings, config: Config) -> Iterator[tuple[str, str]]:
    backend, tool_host = _roles(settings, config)
    use_node = 'set "router_mcp_host": "node"'
    units = len(config.backend.gpus) or 1
    if not settings.has_weights:
        if tool_host != "node" or not (settings.mcp_servers or settings.mcp_enabled):
            yield "model_param", f"is missing; name a text model's GGUF, or {use_node} to serve tools only"
    elif backend == "vllm":
        yield "backend_mode", "vLLM is not served; use kobold or llama_sdcpp"
    elif settings.router_gpus > units:
        message = f"needs {settings.router_gpus:g} GPUs and can never fit, as this node hands out {units}"
        yield "router_gpus", f"{message}; lower it, or list more devices in backend.gpus"
    if backend == LLAMA:
        for key in ("draftmodel", "lora", "jinjatemplate"):
            if any(map(is_url, settings.locations().get(key, []))):
                yield key, "llama-server cannot fetch this from a URL; download it and give its path"
    for index, entry in enumerate(settings.mcp_servers if settings.mcp_enabled else []):
        key, definition = f"mcp_servers[{index}].definition", entry.definition
        if definition.url and backend == LLAMA and tool_host == "backend":
            yield f"{key}.url", f"llama-server cannot host the HTTP server {entry.name}; {use_node}"
        try:
            resolve_path(definition.command or "", Path())
        except ValueError as error:
            yield f"{key}.command", str(error)


def _secrets(source: Kcpps, config: Config) -> Iterator[str]:
    settings = source.settings
    yield from config.credentials
    yield from secrets_in_text(config.cluster.store_url)
    for arguments in (settings.router_extra_args, config.llama.extra_args, config.kobold.extra_args):
        yield from secrets_in_arguments(arguments)
    for definition in settings.servers.values():
        yield from definition.secrets()
    for locations in settings.locations().values():
        for url in filter(is_url, locations):
            yield from secrets_in_text(url)
    yield from secrets_in_settings({key: value for key, value in source.raw.items() if suggests_secret(key)})
    yield from inherited_secrets()
