"""The `mcp_servers` of a `.kcpps`: a list of named definitions, or a map as clients write it. No I/O."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.model_spec import ServerEntry
from hostler_common.text import fold_key
from hostler_mcp.client_file import MAX_SERVERS
from hostler_mcp.definition import Severity
from hostler_mcp.entries import Servers

_SHAPE = 'must be {"NAME": {"command": "uvx", "args": [...]}} or [{"name": "NAME", "definition": {...}}]'
_CORE_KEYS = ("command", "args", "env", "cwd", "url", "headers")


def read_server_entries(value: Any, file: str) -> list[ServerEntry]:
    """Raises ConfigError if names are unclear, or every entry is malformed. Other faults cost a server."""
    entries = _from_list(value, file) if isinstance(value, list) else _from_map(value, file)
    if len(entries) > MAX_SERVERS:
        raise ConfigError([Problem(file, "mcp_servers", f"has more than {MAX_SERVERS} servers; remove some")])
    for name, times in Counter(entry.name for entry in entries).items():
        if times > 1:
            raise ConfigError([Problem(file, "mcp_servers", f"two servers are named {name}; rename one")])
    malformed = [each for each in parse_servers(entries).findings if each.severity is Severity.MALFORMED]
    if malformed and len(malformed) == len(entries):
        raise ConfigError(Problem(file, finding.key, finding.message) for finding in malformed)
    return entries


def parse_servers(entries: Iterable[ServerEntry]) -> Servers:
    """Returns the servers with their variables not yet filled in."""
    servers = Servers()
    for name, definition, beside, place in entries:
        servers.read(
            name, {**definition, **beside} if isinstance(definition, dict) else definition, place, strict=True
        )
    return servers


def as_written(entries: Iterable[ServerEntry]) -> dict[str, Any]:
    """Returns each definition as the file has it, even one that is disabled or faulty."""
    return {
        name: _as_written(definition) if isinstance(definition, dict) else {}
        for name, definition, _, _ in entries
    }


def _from_map(value: Any, file: str) -> list[ServerEntry]:
    if not isinstance(value, dict) or any(
        isinstance(value.get(key), str) for key in ("name", "command", "url")
    ):
        raise ConfigError([Problem(file, "mcp_servers", _SHAPE)])
    for key, inner in value.items():  # a client's whole file, pasted in
        is_group = isinstance(inner, dict) and all(isinstance(entry, dict) for entry in inner.values())
        if fold_key(key) in ("mcpservers", "servers") and is_group:
            if any(other for name, other in value.items() if name != key):
                message = (
                    f"has keys beside {key}; keep its servers alone, or save the whole file as NAME.mcp.json"
                )
                raise ConfigError([Problem(file, "mcp_servers", message)])
            value = inner
    return [ServerEntry(name, definition, {}, f"mcp_servers.{name}") for name, definition in value.items()]


def _from_list(value: list[Any], file: str) -> list[ServerEntry]:
    entries, problems = [], []
    for index, item in enumerate(value):
        place, fields = f"mcp_servers[{index}]", dict(item) if isinstance(item, dict) else {}
        name, definition = fields.pop("name", None), fields.pop("definition", None)
        if not isinstance(name, str) or definition is None:
            key = "definition" if isinstance(name, str) else "name"
            problems.append(Problem(file, f"{place}.{key}", f"is missing; mcp_servers {_SHAPE}"))
        elif not name.strip():
            problems.append(Problem(file, place, "name is blank; give the server a name"))
        else:
            entries.append(ServerEntry(name, definition, fields, f"{place}.definition"))
    if problems:
        raise ConfigError(problems)
    return entries


def _as_written(definition: dict[str, Any]) -> dict[str, Any]:
    return {
        fold_key(key) if fold_key(key) in _CORE_KEYS else key: value
        for key, value in definition.items()
        if value is not None
    }
