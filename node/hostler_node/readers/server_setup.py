"""Fits a file's MCP servers to this node: its variables, its programs, and its backend. It blocks."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from hostler_common.config.credentials import PREFIXES
from hostler_common.config.settings import Config
from hostler_mcp.definition import EntryError, Finding, ServerConfig
from hostler_mcp.entries import Servers
from hostler_mcp.personal import FOLDER_MARK
from hostler_mcp.secret_values import secrets_in_text
from hostler_mcp.variables import Variables
from hostler_node.engines.tool_hosting import USE_NODE, ToolHosting
from hostler_node.models.programs import program_fault
from hostler_node.sandbox.sandbox import CANNOT_CONFINE, refuses_servers
from hostler_node.system.processes import inherited_secrets


def node_variables(config: Config) -> Variables:
    """Returns the variables that a model's file may use."""
    return Variables(
        os.environ,
        config.models.config_dir,
        is_withheld=partial(_is_withheld, config),
        passed=config.mcp.pass_env,
        is_clients_file=False,
        has_owners=True,
    )


def node_secrets(config: Config) -> list[str]:
    """Returns the secrets that any child of this node might come to print."""
    return [*config.credentials, *secrets_in_text(config.cluster.store_url), *inherited_secrets()]


def _is_withheld(config: Config, name: str, value: str) -> bool:
    # A short key could be part of any path by chance.
    holds_one = any(key in value if len(key) >= 8 else key == value for key in config.credentials)
    return holds_one or name.upper().startswith(PREFIXES)


def for_sandbox(servers: Servers, config: Config) -> Servers:
    """Leaves out each server that this host would have to run unconfined."""
    fitted = Servers({}, list(servers.findings))
    for name, server in servers.usable.items():
        if server.command and refuses_servers(config):
            fitted.findings.append(EntryError("command", CANNOT_CONFINE).finding(name, server.place))
        else:
            fitted.usable[name] = server
    return fitted


def for_backend(servers: Servers, hosting: ToolHosting, config: Config) -> Servers:
    """Leaves out each server with a key that the backend would ignore."""
    own_keys = tuple(f".{key}" for key in hosting.defaults(config))
    fitted = Servers({}, [finding for finding in servers.findings if not finding.key.endswith(own_keys)])
    for name, server in servers.usable.items():
        if keys := hosting.unsupported_keys(server):
            error = EntryError(keys[0], f"the backend cannot obey this, so {name} is not started; {USE_NODE}")
            fitted.findings.append(error.finding(name, server.place))
        else:
            fitted.usable[name] = server
    return fitted


def missing_programs(
    servers: Iterable[ServerConfig], folder: Path, found: dict[object, tuple[str, str] | None]
) -> Iterator[Finding]:
    """`found` is a cache for one scan. A server is still tried, as its program may be on its way."""
    for server in servers:
        if server.transport == "stdio":
            cwd = None if (server.cwd or "").startswith(FOLDER_MARK) else server.cwd
            program = (server.command, cwd, server.env.get("PATH"))
            if program not in found:
                found[program] = program_fault(*program, folder)
            if fault := found[program]:
                yield EntryError(*fault).finding(server.name, server.place)
