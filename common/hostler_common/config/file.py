"""Reads the router's YAML and the environment into a Config, reporting every problem at once."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hostler_common.config.certificates import Certificates, read_certificates
from hostler_common.config.credentials import credential_problems, secret_from_environment
from hostler_common.config.paths import ON_WINDOWS
from hostler_common.config.settings import Config, KeyFiles
from hostler_common.config.validation import problems_from, unknown_key
from hostler_common.config.yaml_file import MAX_FILE_BYTES, SettingsReader, compose
from hostler_common.errors import ConfigError, Problem
from hostler_common.text import fold_key

# Settings of tensors-router that mean nothing here, by the section that holds them.
_IGNORED = {
    "": "updates downloader analytics sdcpp whispercpp vllm",
    "models.": "file_roots shared_dir hash_workers concurrent_asset_transfers",
    "kobold.": "backend_url embeddings_backend_url quiet skip_launcher no_model hide_window",
    "llama.": "backend_url embeddings_backend_url hide_window",
    "cluster.": "public_url slave_urls sync_interval health_interval control_timeout sync_concurrency",
    "limits.": "replay_buffer_mb selector_scan_mb max_stream_request_gb max_stream_response_gb",
}
_NESTED = ("models.aliases", "cluster.labels")  # their inner keys are the user's own
_HOLD_SECRETS = ("auth.", "auth.oidc.")
_SECRET_VARIABLES = {
    "INFERENCE_TOKEN": ("auth", "inference_keys"),
    "ADMIN_TOKEN": ("auth", "admin_keys"),
    "CLUSTER_TOKEN": ("cluster", "token"),
    "STORE_URL": ("cluster", "store_url"),
    "SECURITY_PROFILE": ("security", "profile"),
}
# These fill in what the file leaves out, so that one file can serve many containers.
_DEFAULT_VARIABLES: dict[str, tuple[str, ...]] = {
    "HOSTLER_MASTER": ("cluster", "master"),
    "HOSTLER_NODE_ID": ("cluster", "node_id"),
    "HOSTLER_LABELS": ("cluster", "labels"),
    "HOSTLER_LOG_FORMAT": ("logging", "format"),
    "HOSTLER_GPUS": ("backend", "gpus"),
    "HOSTLER_GPU_MEMORY": ("backend", "gpu_memory"),
    "HOSTLER_EMBEDDING_MODEL": ("ranking", "embedding_model"),
    "HOSTLER_EMBEDDER": ("ranking", "embedder"),
    "HOSTLER_EXAMPLES_MODEL": ("ranking", "examples_model"),
    "HOSTLER_LEARN": ("ranking", "learn"),
    "HOSTLER_PRIVATE_CA": ("server", "tls", "private_ca"),
    "HOSTLER_TLS_NAMES": ("server", "tls", "names"),
    "HOSTLER_TLS_CERT_FILE": ("server", "tls", "cert_file"),
    "HOSTLER_TLS_KEY_FILE": ("server", "tls", "key_file"),
}


@dataclass
class Findings:
    """What reading a file turned up. With problems, `config` has defaults in place of the bad keys."""

    file: str
    config: Config | None = None
    certificates: Certificates = field(default_factory=Certificates)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def add(self, key: str, message: str) -> None:
        self.problems.append(Problem(self.file, key, message))

    def require_config(self) -> Config:
        if self.problems or self.config is None:
            raise ConfigError(self.problems)
        return self.config


def read_config(
    path: Path,
    *,
    environ: Mapping[str, str] = os.environ,
    profile: str | None = None,
    windows: bool = ON_WINDOWS,
) -> Findings:
    findings = Findings(str(path))
    try:
        document = _compose(path)
    except ValueError as error:
        findings.add("", str(error))
        return findings
    settings = _read_settings(document, findings)
    if findings.ignored:
        findings.warnings.append(
            f"{path}: Hostler does not use these settings: {', '.join(findings.ignored)}"
        )
    _merge_bearer_keys(settings, findings)
    _apply_environment(settings, environ, findings)
    if profile:
        settings.setdefault("security", {})["profile"] = profile
    findings.config = config = _validate(settings, path, windows, findings)
    if config is not None:
        findings.warnings += [f"{path}: {warning}" for warning in _unused_settings(config)]
        reported = {problem.key.partition("[")[0] for problem in findings.problems}
        for key, message in rule_problems(config):
            if key not in reported:
                findings.add(key, message)
        if not findings.problems:
            try:
                findings.certificates = read_certificates(config)
            except ConfigError as error:
                findings.problems += error.problems
    return findings


def rule_problems(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the key and the message for each broken rule that involves several settings."""
    yield from credential_problems(config)
    yield from _cluster_problems(config)
    yield from _tls_problems(config)
    if config.ranking.embedder == "cluster" and not config.ranking.embedding_model:
        yield (
            "ranking.embedding_model",
            "is missing; with `embedder: cluster`, name one of the cluster's models",
        )
    sizes, devices = len(config.backend.gpu_memory), len(config.backend.gpus)
    if sizes > 1 and sizes != devices:
        yield (
            "backend.gpu_memory",
            f"has {sizes} sizes, and backend.gpus {devices}; give one, or one for each",
        )


def _unused_settings(config: Config) -> Iterator[str]:
    ranking, given = config.ranking, config.ranking.model_fields_set
    if config.cluster.role == "node" and config.models.aliases:
        yield "models.aliases does nothing on a node; move it to the master"
    if config.cluster.role == "node" and config.auth.oidc:
        yield "auth.oidc does nothing on a node; move it to the master"
    if config.cluster.role == "node" and "publish_every" in given:
        yield "ranking.publish_every does nothing on a node; move it to the master"
    if ranking.learn and not config.mcp.enabled:
        yield "ranking.learn does nothing while mcp.enabled is off"
    if ranking.examples_model and not config.mcp.enabled:
        yield "ranking.examples_model does nothing while mcp.enabled is off"
    if ranking.matches_by_meaning and not (config.hosts_models or ranking.cluster_model):
        key = "embedding_model" if ranking.embedding_model else "embedder"
        remedy = "nodes rank, so set it on them, or choose the embedder `cluster`"
        yield f"ranking.{key} does nothing on a master without models; {remedy}"
    if "embedder" in given and ranking.embedder == "sentence-transformers" and not ranking.embedding_model:
        yield "ranking.embedder does nothing without ranking.embedding_model; name a model, or choose onnx"


def _compose(path: Path) -> yaml.Node:
    try:
        with path.open("rb") as file:
            return compose(file.read(MAX_FILE_BYTES + 1), "the router's YAML")
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); `hostler init` writes a new one") from error


def _read_settings(document: yaml.Node, findings: Findings) -> dict[str, Any]:
    def on_unknown(section: str, key: str, line: int, known: list[str]) -> None:
        ignored = {fold_key(name): name for name in _IGNORED.get(section, "").split()}
        if fold_key(key) in ignored or section == "logging.":
            findings.ignored.append(section + ignored.get(fold_key(key), key))
        else:
            # A key pasted on the wrong line of `auth` would be a secret.
            findings.add(
                section + (f"(line {line})" if section in _HOLD_SECRETS else key), unknown_key(key, known)
            )

    return SettingsReader(findings.add, on_unknown, _NESTED, {"auth.": ["bearer_keys"]}).read(
        document, Config
    )


def _merge_bearer_keys(settings: dict[str, Any], findings: Findings) -> None:
    auth = settings.get("auth", {})
    if old := auth.pop("bearer_keys", None):
        lists = [keys if isinstance(keys, list) else [keys] for keys in (auth.get("inference_keys", []), old)]
        auth["inference_keys"] = lists[0] + lists[1]
        findings.warnings.append(f"{findings.file}: auth.bearer_keys is deprecated; use auth.inference_keys")


def _apply_environment(settings: dict[str, Any], environ: Mapping[str, str], findings: Findings) -> None:
    for name, (section, key) in _SECRET_VARIABLES.items():
        try:
            is_list = name == "CLUSTER_TOKEN"  # one on each line, while the token is rotated
            if (value := secret_from_environment(name, environ, several=is_list)) is not None:
                lines = [line.strip() for line in value.splitlines() if line.strip()]
                settings.setdefault(section, {})[key] = lines if is_list else value
        except ConfigError as error:
            findings.problems += error.problems
    try:
        if secret := secret_from_environment("OIDC_CLIENT_SECRET", environ):
            settings.get("auth", {}).get("oidc", {})["client_secret"] = secret
    except ConfigError as error:
        findings.problems += error.problems
    for variable, (*sections, key) in _DEFAULT_VARIABLES.items():
        if value := environ.get(variable):
            inner = settings
            for section in sections:
                inner = inner.setdefault(section, {})
            inner.setdefault(key, value)


def _validate(settings: dict[str, Any], path: Path, windows: bool, findings: Findings) -> Config | None:
    file = path.absolute()
    context = {"base": file.parent, "windows": windows}
    # The second pass goes on without the bad keys, so that the remaining checks can still run.
    for _ in range(2):
        try:
            return Config.model_validate({**settings, "file": file}, context=context)
        except ValidationError as error:
            findings.problems += problems_from(error, findings.file)
            for section, key, *_ in (detail["loc"] for detail in error.errors()):
                settings.get(str(section), {}).pop(key, None)
    return None


def _cluster_problems(config: Config) -> Iterator[tuple[str, str]]:
    cluster = config.cluster
    if cluster.role == "node" and not config.masters:
        yield "cluster.master", "a node needs its master's host:port; set it here or in HOSTLER_MASTER"
    if cluster.role == "master" and config.route_bind.port == config.server.bind.port:
        yield "cluster.bind", "uses the port of server.bind; give the node route a port of its own"
    if cluster.role == "master" and cluster.tls and cluster.tls.ca_file:
        yield (
            "cluster.tls.ca_file",
            "a master knows nodes by cluster.token, and not by a certificate; remove it",
        )
    if cluster.store_url and not re.match(r"postgres(ql)?(\+psycopg)?://", cluster.store_url):
        yield "cluster.store_url", "must start with postgresql://; leave it out to use SQLite"


def _tls_problems(config: Config) -> Iterator[tuple[str, str]]:
    role = config.cluster.role
    if tls := config.cluster.tls:
        yield from _key_file_problems("cluster.tls", tls, is_served=role == "master")
    if role == "node" or (http := config.server.tls) is None:
        return
    if http.private_ca and (http.cert_file or http.key_file):
        yield "server.tls", "has both private_ca and a certificate of its own; keep one"
    elif http.names and not http.private_ca:
        yield "server.tls.names", "is only for private_ca; set that too, or remove this"
    elif not http.private_ca:
        yield from _key_file_problems("server.tls", http, is_served=True)


def _key_file_problems(name: str, tls: KeyFiles, *, is_served: bool) -> Iterator[tuple[str, str]]:
    if bool(tls.cert_file) != bool(tls.key_file) or (is_served and not tls.cert_file):
        yield name, "set both cert_file and key_file"
    for key, file in tls:
        if file and not (os.path.isfile(file) and os.access(file, os.R_OK)):
            yield f"{name}.{key}", f"{file} cannot be read; check the path and its permissions"
