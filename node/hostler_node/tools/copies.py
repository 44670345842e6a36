"""Tells a master whether a model's tool calls can move between this node and another."""

import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from hostler_common.config.this_host import interfaces
from hostler_common.config.values import Address
from hostler_mcp.definition import ServerConfig
from hostler_mcp.secret_values import suggests_secret
from hostler_node.models.model import Model
from hostler_node.system.digest import digest

_OF_THE_HOST = ("HOME", "PATH")
_DIGEST_LENGTH = 12  # The ledger holds one for each replica.
_NAMES_OF_ANY_HOST = ("0.0.0.0", "host.docker.internal", "host.containers.internal")
_THIS_HOST = digest([socket.gethostname(), sorted(map(str, interfaces()))])[:_DIGEST_LENGTH]


def tools_digest(model: Model, models: Mapping[str, Model]) -> str:
    """Digests what the model's servers and its toolsets' are, as far as its identity does not say it.

    A URL on loopback leads to another server on each host, so `@` and this host's digest then follow.
    """
    # Every version of a declaration has one identity, and each may have other servers.
    written = model.tools.written if model.version else None
    files = [
        [each.tools.toolset_digest, {name: _settings(server) for name, server in each.tools.servers.items()}]
        for each in _files_of(model, models)
    ]
    is_of_this_host = any(map(_may_keep_data_here, _servers_of(model, models)))
    return digest([written, files])[:_DIGEST_LENGTH] + (f"@{_THIS_HOST}" if is_of_this_host else "")


def are_stateless(model: Model, models: Mapping[str, Model]) -> bool:
    return all(
        bool(server.url) if server.is_stateless is None else server.is_stateless
        for server in _servers_of(model, models)
    )


def _may_keep_data_here(server: ServerConfig) -> bool:
    try:
        host = urlsplit(server.url or "").hostname or ""
    except ValueError:  # Its connection reports that.
        return False
    return not server.is_stateless and (Address(host, 0).is_loopback or host in _NAMES_OF_ANY_HOST)


def _servers_of(model: Model, models: Mapping[str, Model]) -> list[ServerConfig]:
    return [server for each in _files_of(model, models) for server in each.tools.servers.values()]


def _files_of(model: Model, models: Mapping[str, Model]) -> list[Model]:
    return [model, *(models[name] for name in model.tools.toolsets if name in models)]


def _settings(server: ServerConfig) -> dict[str, str]:
    """Returns the values from outside its file. Hosts may differ in their secrets, but not in an address."""
    values = {**server.variables, **(server.env if server.env_file else {})}
    return {
        name: value
        for name, value in values.items()
        if name not in _OF_THE_HOST and ("://" in value or not suggests_secret(name))
    }
