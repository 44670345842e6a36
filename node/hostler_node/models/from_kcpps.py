"""Checks a parsed `.kcpps` against this node, and turns it into a model. Blocking."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.shards import shards
from hostler_mcp.definition import EntryError, Finding, Severity
from hostler_mcp.entries import Servers
from hostler_mcp.redaction import Redactor
from hostler_mcp.secret_values import (
    secrets_in_arguments,
    secrets_in_settings,
    secrets_in_text,
    secrets_in_variables,
    suggests_secret,
)
from hostler_mcp.variables import Variables
from hostler_node.models import identity
from hostler_node.models.card import read_card, template_file
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.gguf import header_of
from hostler_node.models.kcpps import Kcpps, Settings, is_url
from hostler_node.models.kobold_keys import idle_keys
from hostler_node.models.model import KOBOLD, LLAMA, EngineSpec, Model, Policy, ToolSpec
from hostler_node.models.purposes import as_embedder, is_misfiled, served_by_kobold, served_by_llama
from hostler_node.models.server_setup import USE_NODE, for_backend, for_sandbox, node_secrets, node_variables
from hostler_node.system.digest import digest

# `mcp_servers` is withheld because KoboldCpp prints all that it is given, and `password` because
# even a null would beat the key in its environment.
_WITHHELD_FROM_KOBOLD = ("mcp_", "router_", "backend_mode", "password")
_SHOWS_DEVICES = re.compile(r"(CUDA|HIP|ROCR|GGML_VK)_VISIBLE_DEVICES|ONEAPI_DEVICE_SELECTOR")


def measure_files(file: Path, source: Kcpps, cache: Fingerprints) -> tuple[dict[str, list[str]], int]:
    """The fingerprint or URL of everything that the model is made of, and the total size."""
    fingerprints: dict[str, list[str]] = {}
    total = 0
    problems = []
    for key, locations in source.settings.locations().items():
        fingerprints[key] = []
        for location in locations:
            try:
                found = [(location, 0)] if is_url(location) else map(cache.of, shards(Path(location)))
                for fingerprint, size in found:
                    fingerprints[key].append(fingerprint)
                    total += size
            except OSError as error:
                cause = f"cannot read {error.filename or location} ({error.strerror})"
                problems.append(source.problem(file, key, f"{cause}; put the file there or correct the path"))
    if problems:
        raise ConfigError(problems)
    return fingerprints, total


def rule_problems(file: Path, source: Kcpps, config: Config) -> list[Problem]:
    """`source` may be the part that a server's document shares with a `.kcpps`."""
    return [source.problem(file, key, message) for key, message in _broken_rules(source, config)]


def build_model(
    name: str, file: Path, source: Kcpps, fingerprints: dict[str, list[str]], size: int, config: Config
) -> Model:
    """Raises ConfigError if a variable of `router_env` cannot be filled in."""
    settings = source.settings
    backend, tool_host = _roles(settings, config)
    variables = node_variables(config)
    tools = _tool_spec(source, config, variables)
    header = header_of(settings.model_param or settings.embeddingsmodel)
    run_as = as_embedder(source) if is_misfiled(source, header) else source
    # A document's `weights` is whichever key a `.kcpps` would have for it, so that the two are one model.
    is_renamed = run_as is not source and source.key_names
    counted = {"embeddingsmodel": fingerprints["model_param"]} if is_renamed else fingerprints
    facets = identity.facets(source, counted, backend, tool_host)
    filled_in: dict[str, str] = {}
    try:
        env = {
            variable: variables.fill_text(text, f"router_env.{variable}", filled_in)
            for variable, text in settings.router_env.items()
        }
    except EntryError as error:
        raise ConfigError([source.problem(file, error.key, str(error))]) from None
    secrets = [*_secrets(source, config), *secrets_in_variables(env), *secrets_in_variables(filled_in)]
    secrets += [secret for server in tools.servers.values() for secret in server.secrets()]
    program = config.kobold if backend == KOBOLD else config.llama
    arguments, folder = [*settings.router_extra_args, *program.extra_args, *env], config.models.config_dir
    idle = [*source.warnings, *idle_keys(source.raw, on_kobold=backend == KOBOLD)]
    return Model(
        name=name,
        file=file,
        engine=EngineSpec(
            name=name,
            kind=backend,
            settings=run_as.settings.for_engine(),
            passthrough=_kobold_keys(run_as) if backend == KOBOLD else {},
            fingerprints=fingerprints,
            servers=tools.servers if tool_host == "backend" else {},
            env=env,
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
        weights=identity.weights_digest(settings, counted),
        size=size,
        redactor=Redactor(secrets),
        env_files=frozenset(variables.files_read),
        template_file=template_file(settings, arguments, folder),
        card=read_card(header, settings, arguments, folder),
        serves=(
            served_by_kobold(run_as.settings)
            if backend == KOBOLD
            else served_by_llama(run_as.settings, header, arguments)
        ),
        warnings=tuple(source.problem(file, key[:200], message) for key, message in idle),
    )


def redactor_for(source: Kcpps, config: Config) -> Redactor:
    return Redactor(_secrets(source, config))


def _tool_spec(source: Kcpps, config: Config, variables: Variables) -> ToolSpec:
    settings, own = source.settings, source.own
    backend, tool_host = _roles(settings, config)
    is_unsaid = "mcp_enabled" not in settings.model_fields_set
    toolsets = settings.router_toolsets if config.mcp.enabled and (settings.mcp_enabled or is_unsaid) else []
    has_own = config.mcp.enabled and settings.mcp_enabled
    servers = for_sandbox(variables.fill_all(own.servers), config) if has_own else Servers()
    if tool_host == "backend":
        servers = for_backend(servers, backend)
    ignored = [Finding("", key, message, Severity.WARNING) for key, message in _ignored(source, config)]
    return ToolSpec(
        enabled=has_own or bool(toolsets),
        host="node" if toolsets and not servers.usable else tool_host,
        servers=servers.usable,
        toolsets=tuple(toolsets),
        findings=(*servers.findings, *ignored),
        written={name: own.written[name] for name in servers.usable},
    )


def _ignored(source: Kcpps, config: Config) -> Iterator[tuple[str, str]]:
    settings = source.settings
    if source.own.written and "mcp_enabled" not in settings.model_fields_set:
        yield "mcp_servers", 'are not served; add "mcp_enabled": true, or false if that is meant'
    if settings.router_toolsets and not config.mcp.enabled:
        yield (
            source.key_names.get("router_toolsets", "router_toolsets"),
            "are not served; set mcp.enabled in the YAML",
        )


def _kobold_keys(source: Kcpps) -> dict[str, Any]:
    return {key: value for key, value in source.raw.items() if not key.startswith(_WITHHELD_FROM_KOBOLD)}


def _roles(settings: Settings, config: Config) -> tuple[str, str]:
    return settings.backend_mode or config.backend.mode, settings.router_mcp_host or config.mcp.host


def _broken_rules(source: Kcpps, config: Config) -> Iterator[tuple[str, str]]:
    settings, has_servers = source.settings, bool(source.own.written)
    backend, tool_host = _roles(settings, config)
    units = len(config.backend.gpus) or 1
    if not settings.has_weights and not source.key_names:
        hosts_its_own = tool_host == "node" and (has_servers or settings.mcp_enabled)
        if not hosts_its_own and (has_servers or not settings.router_toolsets):
            yield "model_param", f"is missing; name a text model's GGUF, or {USE_NODE} to serve tools only"
    elif backend == "vllm":
        yield (
            "backend_mode",
            "a .kcpps cannot describe a vLLM model; write NAME.model.yaml with `engine: vllm`",
        )
    elif settings.router_gpus != "auto" and settings.router_gpus > units:
        message = f"needs {settings.router_gpus:g} GPUs and can never fit, as this node hands out {units}"
        yield "router_gpus", f"{message}; lower it, or list more devices in backend.gpus"
    if backend == LLAMA:
        for key in ("draftmodel", "lora", "jinjatemplate"):
            if any(map(is_url, settings.locations().get(key, []))):
                yield key, "llama-server cannot fetch this from a URL; download it and give its path"
    for server in source.own.servers.usable.values() if settings.mcp_enabled else ():
        if server.url and backend == LLAMA and tool_host == "backend":
            yield f"{server.place}.url", f"llama-server cannot host the HTTP server {server.name}; {USE_NODE}"
    for name in settings.router_env:
        is_ours = name in ("LLAMA_API_KEY", "KCPP_PASSWORD") and settings.has_weights
        if is_ours or (_SHOWS_DEVICES.fullmatch(name) and _limits_devices(config)):
            yield f"router_env.{name}", "Hostler sets this for each backend; remove it"


def _limits_devices(config: Config) -> bool:
    return bool(config.backend.gpus) or any(map(_SHOWS_DEVICES.fullmatch, os.environ))


def _secrets(source: Kcpps, config: Config) -> Iterator[str]:
    settings = source.settings
    yield from node_secrets(config)
    for arguments in (settings.router_extra_args, config.llama.extra_args, config.kobold.extra_args):
        yield from secrets_in_arguments(arguments)
    for server in source.own.servers.usable.values():
        yield from server.secrets()
    for locations in settings.locations().values():
        for url in filter(is_url, locations):
            yield from secrets_in_text(url)
    yield from secrets_in_settings({key: value for key, value in source.raw.items() if suggests_secret(key)})
