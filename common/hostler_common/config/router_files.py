"""Where each of this user's routers keeps its files, so that a node can hide them all from its children.

A master and a node often share a host and a user, and neither's config names the other's. Blocking.
"""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel

from hostler_common.config.credentials import PREFIXES
from hostler_common.config.private_files import state_dir, write_private_json
from hostler_common.config.settings import Config, ServerTls, Tls

log = logging.getLogger("hostler")

MAX_ROUTERS = 32  # those that were recorded last

_recording = threading.Lock()


class ModelFiles(BaseModel, frozen=True):
    """The files that a router's models and toolsets name, wherever they are."""

    weights: frozenset[Path] = frozenset()  # with chat templates
    env_files: frozenset[Path] = frozenset()

    @property
    def paths(self) -> frozenset[Path]:
        return self.weights | self.env_files


class RouterFiles(BaseModel):
    config: Path
    store: Path
    models: Path
    generated: Path | None
    private: list[Path]
    certificates: list[Path]
    programs: list[Path]
    model_files: ModelFiles = ModelFiles()


def files_of(config: Config) -> RouterFiles:
    store = config.cluster.store_dir
    server, cluster = config.server.tls or ServerTls(), config.cluster.tls or Tls()
    return RouterFiles(
        config=config.file,
        store=store,
        models=config.models.config_dir,
        generated=config.mcp.directory if config.mcp.enabled else None,
        private=[
            config.file,
            state_dir(config),
            config.cache_dir,
            config.downloads_dir,
            config.people_dir,
            *_key_files(config),
        ],
        certificates=[*filter(None, (config.ca_file, server.cert_file, cluster.cert_file, cluster.ca_file))],
        programs=[each.binary_path for each in config.programs.values() if each.binary_path],
    )


def record(config: Config, model_files: ModelFiles | None = None) -> None:
    """Records where this router keeps its files.

    The record outlasts the process, as the files do. Without `model_files`, those recorded earlier are kept.
    """
    own = config.records_dir / f"{hashlib.sha256(os.fsencode(config.file)).hexdigest()[:16]}.json"
    try:
        with _recording:
            files = files_of(config)
            files.model_files = model_files or recorded_model_files(config)
            write_private_json(own, files.model_dump(mode="json"))
        for file in set(config.records_dir.glob("*.json")) - _current_records(config).keys():
            file.unlink(missing_ok=True)
    except OSError as error:
        log.debug("cannot record this router's files in %s: %s", config.records_dir, error.strerror)


def recorded_model_files(config: Config) -> ModelFiles:
    own = (files.model_files for files in _current_records(config).values() if files.config == config.file)
    return next(own, ModelFiles())


def other_routers(config: Config) -> list[RouterFiles]:
    return [files for files in _current_records(config).values() if files.config != config.file]


def _current_records(config: Config) -> dict[Path, RouterFiles]:
    found = []
    for file in config.records_dir.glob("*.json"):
        with suppress(OSError, ValueError):
            files = RouterFiles.model_validate(json.loads(file.read_bytes()))  # names may not be UTF-8
            if files.config.exists():
                found.append((file.stat().st_mtime, file, files))
    return {file: files for _, file, files in sorted(found, reverse=True)[:MAX_ROUTERS]}


def _key_files(config: Config) -> Iterator[Path]:
    """Yields the files that hold keys.

    A guessed path counts only if it exists, as each one keeps children from making new files in its folder.
    """
    yield from config.store_key_files
    for tls in filter(None, (config.server.tls, config.cluster.tls)):
        yield from filter(None, [tls.key_file])
    if config.ca_file:
        yield config.ca_file.parent
    for name, value in os.environ.items():
        if (
            name.startswith(PREFIXES)
            and name.endswith(("_TOKEN_FILE", "_URL_FILE", "_SECRET_FILE"))
            and value
        ):
            yield Path(value).absolute()
    guesses = ["/etc/hostler/environment"]  # where the systemd unit has its variables
    if url := config.cluster.store_url:
        guesses += map(unquote, re.findall(r"[?&](?:passfile|sslkey)=([^&]+)", url))
        guesses += [os.environ.get("PGPASSFILE") or "~/.pgpass", "~/.postgresql"]
    yield from (
        Path(path).absolute() for path in map(os.path.expanduser, guesses) if os.access(path, os.R_OK)
    )
