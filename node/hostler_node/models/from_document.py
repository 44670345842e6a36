"""Turns the document of a `command`, `external`, `vllm` or `sglang` model into a model. Blocking."""

import re
from dataclasses import replace
from pathlib import Path

from hostler_common.config.paths import resolve_path
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.shards import shards
from hostler_mcp.definition import EntryError
from hostler_mcp.secret_values import secrets_in_arguments, secrets_in_variables
from hostler_node.models.card import read_card
from hostler_node.models.document import ServerDocument, url_fault
from hostler_node.models.fingerprints import Fingerprints
from hostler_node.models.from_kcpps import build_model
from hostler_node.models.gguf import header_of
from hostler_node.models.model import COMMAND, Model, Server
from hostler_node.models.purposes import served_by_a_server
from hostler_node.models.server_setup import node_variables
from hostler_node.system.digest import digest

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate_weights(file: Path, source: ServerDocument) -> str:
    """An absolute path, a name on the hub, or nothing. Raises ConfigError."""
    typed = source.server.weights
    try:
        if not typed:  # a command's own GGUF serves as well, for its identity and its estimate
            named = [
                word.rpartition("=")[2] for word in source.server.command if word.lower().endswith(".gguf")
            ]
            return next((str(path) for word in named if (path := file.parent / word).is_file()), "")
        path = resolve_path(typed, file.parent)
    except ValueError as error:
        raise ConfigError([Problem(str(file), "weights", str(error))]) from None
    is_hub_name = _HUB_NAME.fullmatch(typed) and not typed.lower().endswith((".gguf", ".safetensors"))
    return typed if is_hub_name and not (file.parent / typed.partition("/")[0]).exists() else str(path)


def measure_weights(file: Path, weights: str, cache: Fingerprints) -> tuple[dict[str, list[str]], int]:
    """As `measure_files` does for a `.kcpps`."""
    path = Path(weights)
    if not path.is_absolute():
        return {"weights": [weights] if weights else []}, 0
    try:
        measured = list(map(cache.of, _weight_files(path) if path.is_dir() else shards(path)))
    except OSError as error:
        cause = f"cannot read {error.filename or weights} ({error.strerror})"
        raise ConfigError(
            [Problem(str(file), "weights", f"{cause}; put it there or correct the path")]
        ) from None
    if not measured:
        message = f"{weights} has no .safetensors, .bin or .gguf file; name the folder that holds them"
        raise ConfigError([Problem(str(file), "weights", message)])
    return {"weights": [fingerprint for fingerprint, _ in measured]}, sum(size for _, size in measured)


def build_server_model(
    name: str,
    file: Path,
    source: ServerDocument,
    fingerprints: dict[str, list[str]],
    size: int,
    config: Config,
) -> Model:
    """Raises ConfigError."""
    filled_in: dict[str, str] = {}
    server = _fill_in(file, source.server, config, filled_in)
    server = replace(server, weights=locate_weights(file, source))
    model = build_model(name, file, source.common, {}, size, config)
    # Neither the URL nor the command counts, as each host of a replica has its own.
    weights = digest(fingerprints["weights"] or [source.engine, server.upstream_model or name])
    facets = model.facets | {"weights": digest(weights), "backend_mode": digest(source.engine)}
    secrets = [server.api_key, *secrets_in_arguments(server.command), *secrets_in_variables(filled_in)]
    header = header_of(server.weights) if source.engine == COMMAND else None
    return replace(
        model,
        engine=replace(model.engine, kind=source.engine, server=server, fingerprints=fingerprints),
        facets=facets,
        identity=digest(facets),
        weights=weights,
        serves=served_by_a_server(header),
        card=read_card(header, model.engine.settings, server.command, config.models.config_dir),
        redactor=model.redactor.including(*secrets),
    )


def _fill_in(file: Path, server: Server, config: Config, used: dict[str, str]) -> Server:
    variables = node_variables(config)
    try:
        url = variables.fill_text(server.url, "url", used).strip()
        api_key = variables.fill_text(server.api_key, "api_key", used).strip()
        if server.url and (fault := url_fault(url)):
            raise EntryError("url", fault)
        if not re.fullmatch(r"[ -~]*", api_key):
            raise EntryError("api_key", "may hold only ASCII, on one line; copy the key again")
        command = tuple(variables.fill_text(word, "args", used) for word in server.command)
    except EntryError as error:
        raise ConfigError([Problem(str(file), error.key.replace("args", "command"), str(error))]) from None
    return replace(server, url=url, api_key=api_key, command=command)


def _weight_files(folder: Path) -> list[Path]:
    """One format's, as a repository often has the same weights in several."""
    for pattern in ("model*.safetensors", "*.safetensors", "*model*.bin", "*.pt", "*.gguf", "*.onnx"):
        if files := sorted(folder.glob(pattern)):
            return files
    return []
