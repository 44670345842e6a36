"""Reads the MCP servers out of the config files of desktop clients and editors."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mcp_tool_router._extras import import_extra
from mcp_tool_router._files import read_text

_VARIABLE = re.compile(r"\$\{([^}]*)\}|\$([A-Za-z_]\w*)")
_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}


@dataclass(frozen=True)
class ServerConfig:
    name: str
    transport: str  # stdio, http or sse
    command: str = ""
    args: list[str] = field(default_factory=list)
    cwd: str | None = None
    url: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    include_tools: list[str] | None = None
    exclude_tools: list[str] = field(default_factory=list)

    def offers(self, tool: str) -> bool:
        return tool not in self.exclude_tools and (self.include_tools is None or tool in self.include_tools)

    def redact(self, text: str) -> str:
        secrets = [
            *self.env.values(),
            *(value.rpartition(" ")[2] for value in self.headers.values()),
            self.url,
        ]
        for secret in sorted((secret for secret in secrets if len(secret) >= 4), key=len, reverse=True):
            text = text.replace(secret, "[redacted]")
        return text


def load_servers(path: Path, environ: Mapping[str, str]) -> list[ServerConfig]:
    """The enabled servers. Raises ValueError, naming the file and the server."""
    text = read_text(path)
    try:
        document = import_extra("json5", "fastmcp").loads(text, allow_duplicate_keys=False)
        document = json.loads(json.dumps(document))  # json5 leaves an escaped emoji in two halves
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {str(error).replace('<string>:', 'line ')}") from None
    servers = []
    for name, entry in _entries(document, path).items():
        try:
            if not isinstance(entry, dict):
                raise ValueError("must be an object with a command or a url")
            options = _folded(entry)
            if (
                str(options.get("disabled")).lower() != "true"
                and str(options.get("enabled")).lower() != "false"
            ):
                servers.append(_server(name, options, _Expander(path, environ)))
        except ValueError as error:
            raise ValueError(f"{path}: server {name!r}: {error}") from None
    if not servers:
        raise ValueError(f"{path}: its mcpServers has no enabled server; add or enable one")
    return servers


def _folded(entry: Any) -> dict[str, Any]:
    items = entry.items() if isinstance(entry, dict) else ()
    return {re.sub(r"[\s_-]", "", key).lower(): value for key, value in items if value is not None}


def _entries(document: Any, path: Path) -> dict[str, Any]:
    top = _folded(document)
    groups = [top.get("mcpservers"), top.get("servers"), _folded(top.get("mcp")).get("servers")]
    found = [group for group in groups if isinstance(group, dict)]
    if not found and top and all({"command", "url"} & _folded(entry).keys() for entry in top.values()):
        found = [document]
    if not found:
        raise ValueError(f'{path}: expected an "mcpServers" or "servers" object')
    entries = {name: entry for group in found for name, entry in group.items()}
    if len(entries) != sum(map(len, found)):
        raise ValueError(f'{path}: a name is in both "mcpServers" and "servers"; keep one')
    return entries


class _Expander:
    def __init__(self, file: Path, environ: Mapping[str, str]) -> None:
        self.folder = file.absolute().parent
        workspace = (
            self.folder.parent if self.folder.name in (".vscode", ".cursor", ".gemini") else self.folder
        )
        self._values = {
            **environ,
            "userHome": str(Path.home()),
            "workspaceFolder": str(workspace),
            "workspaceFolderBasename": workspace.name,
        }
        self.workspace = workspace

    def text(self, value: Any, key: str) -> str:
        if not isinstance(value, str | int | float):
            raise ValueError(f"{key} must be text")
        return _VARIABLE.sub(self._value, str(value).lower() if isinstance(value, bool) else str(value))

    def items(self, value: Any, key: str) -> list[str]:
        if not isinstance(value, list):
            raise ValueError(f"{key} must be a list")
        return [self.text(item, key) for item in value]

    def pairs(self, value: Any, key: str) -> dict[str, str]:
        if not isinstance(value, dict):
            raise ValueError(f"{key} must be an object")
        return {name: self.text(item, f"{key}.{name}") for name, item in value.items() if item is not None}

    def _value(self, found: re.Match[str]) -> str:
        if found[2]:  # a bare $NAME that is not set may be part of a password
            return self._values.get(found[2], found[0])
        if found[1].startswith("input:"):
            raise ValueError(f"{found[0]} needs an editor to ask for it; use ${{env:NAME}} instead")
        name, has_default, default = found[1].removeprefix("env:").partition(":-")
        if name not in self._values and not has_default:
            raise ValueError(f"the variable {name} is not set; set it, or write ${{{name}:-default}}")
        return self._values.get(name) or default


def _server(name: str, options: dict[str, Any], expand: _Expander) -> ServerConfig:
    command, url = (
        options.get("command"),
        options.get("url") or options.get("httpurl") or options.get("serverurl"),
    )
    if bool(command) == bool(url):
        raise ValueError("needs exactly one of command and url")
    url = expand.text(url or "", "url")
    if url and not re.match(r"https?://", url, re.IGNORECASE):
        raise ValueError("url must start with http:// or https://")
    implied = "stdio" if command else "sse" if re.search(r"/sse/?(\?|$)", url) else "http"
    transport = _TRANSPORTS.get(
        re.sub(r"[_-]", "", str(options.get("type", options.get("transport", implied)))).lower()
    )
    if transport is None or (transport == "stdio") != bool(command):
        raise ValueError("type must be stdio with a command, or http or sse with a url")
    headers = expand.pairs(options.get("headers", {}), "headers")
    for header, value in headers.items():
        if re.search(r"[^\t -~]", header + value):
            raise ValueError(f"headers.{header} must be printable ASCII; retype it")
    return ServerConfig(
        name,
        transport,
        command=expand.text(command or "", "command"),
        args=expand.items(options.get("args", []), "args"),
        cwd=str(expand.workspace / expand.text(options["cwd"], "cwd")) if options.get("cwd") else None,
        url=url,
        env=expand.pairs(options.get("env", {}), "env"),
        headers=headers,
        include_tools=expand.items(options["includetools"], "includeTools")
        if "includetools" in options
        else None,
        exclude_tools=expand.items(options.get("excludetools", []), "excludeTools"),
    )
