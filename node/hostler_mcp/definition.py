"""One MCP server as a config file defines it, and what can be wrong with that. No I/O."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from hostler_common.patterns import matches
from hostler_mcp.secret_values import (
    secrets_in_arguments,
    secrets_in_settings,
    secrets_in_text,
    secrets_in_variables,
)


class Severity(Enum):
    WARNING = auto()  # a key has no effect, and its server runs
    ERROR = auto()  # the server cannot run as it is written
    MALFORMED = auto()  # the same, because the entry does not have the shape of a definition


@dataclass(frozen=True)
class Finding:
    """The message includes the remedy, and never a configured value."""

    server: str  # empty for the file as a whole
    key: str  # its path in the file
    message: str
    severity: Severity = Severity.ERROR


class EntryError(ValueError):
    """Keeps one server from running. `key` is relative to the server's entry."""

    def __init__(self, key: str, message: str, severity: Severity = Severity.ERROR) -> None:
        super().__init__(message)
        self.key = key
        self.severity = severity

    def finding(self, server: str, place: str) -> Finding:
        return Finding(server, f"{place}.{self.key}" if self.key else place, str(self), self.severity)


class OAuthClient(NamedTuple):
    client_id: str = ""  # It is empty if the master is to register itself.
    client_secret: str = ""
    scopes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServerConfig:
    name: str
    transport: str  # "stdio", "http" or "sse"
    command: str = ""
    args: list[str] = field(default_factory=list, repr=False)
    cwd: str | None = None
    url: str = field(default="", repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    env_file: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    include_tools: list[str] | None = None
    exclude_tools: list[str] = field(default_factory=list)
    prefix: str = ""
    is_stateless: bool | None = None  # whether it keeps nothing on the node's host, if its entry says
    is_personal: bool = False  # Each owner has a process or a session of their own.
    oauth: OAuthClient | None = field(default=None, repr=False)  # It is set if it is known to ask for OAuth.
    may_ask_for_oauth: bool = field(default=False, compare=False)  # Only its answer can tell.
    unused: dict[str, Any] = field(default_factory=dict, repr=False)  # the keys that were not read
    place: str = field(default="", compare=False)  # the entry's path in its file
    variables: dict[str, str] = field(default_factory=dict, compare=False, repr=False)  # those filled in

    def is_started_like(self, other: "ServerConfig") -> bool:
        """Returns whether one running server will do for both, whatever they hide or rename."""
        keys = ("transport", "command", "args", "cwd", "url", "env", "headers")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    @property
    def changes_tools(self) -> bool:
        """Whether it hides or renames any."""
        return self.include_tools is not None or bool(self.exclude_tools or self.prefix)

    def offers(self, tool: str) -> bool:
        """Returns whether a tool is offered, given the server's own name for it.

        A filter that hides may also use the prefixed name.
        """
        if _names(self.exclude_tools, tool) or _names(self.exclude_tools, self.prefix + tool):
            return False
        return self.include_tools is None or _names(self.include_tools, tool)

    def unmatched_filters(self, tools: Iterable[str]) -> list[str]:
        """Returns the filters that match no tool, as a misspelt one would hide or expose a tool unseen."""
        own = list(tools)
        seen = own + [self.prefix + tool for tool in own]
        return [
            pattern
            for patterns, names in ((self.include_tools or [], own), (self.exclude_tools, seen))
            for pattern in patterns
            if not any(matches((pattern,), name) for name in names)
        ]

    def secrets(self) -> Iterator[str]:
        yield from secrets_in_arguments([self.command, *self.args])
        for named in (self.env, self.headers, self.variables):
            yield from secrets_in_variables(named)
        yield from secrets_in_settings(self.unused)
        if self.oauth:
            yield self.oauth.client_secret
        if self.url:
            yield self.url
            yield from secrets_in_text(self.url)


def check_values(server: ServerConfig, severity: Severity) -> None:
    """Refuses values that no process or HTTP request can carry, before and after variables are filled."""
    texts = [server.command, server.url, server.cwd or "", server.env_file or "", *server.args]
    if "\0" in "".join([*texts, *server.env, *server.env.values()]):
        raise EntryError("", "holds a NUL character; remove it", severity)
    if server.transport != "stdio":
        _check_http(server.url, server.headers, severity)
    elif not server.command.strip():
        raise EntryError("command", "is blank; name a program", severity)
    elif any(not name or "=" in name for name in server.env):
        raise EntryError("env", 'a name is blank or holds \'=\'; write each as "NAME": "value"', severity)


def _check_http(url: str, headers: Mapping[str, str], severity: Severity) -> None:
    awaits_variable = severity is Severity.MALFORMED and "$" in url
    if not awaits_variable and not re.fullmatch(r"https?://[^\s/?#]+[^\s#]*", url, re.IGNORECASE):
        raise EntryError("", "url must start with http:// or https:// and have no #fragment", severity)
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise EntryError(
                "", "headers must be printable ASCII, with no colon or space in a name", severity
            )
        if re.search(r"[^\t -~]", value):
            raise EntryError("", f"headers.{name} must be printable ASCII on one line; retype it", severity)


def _names(patterns: list[str], tool: str) -> bool:
    return matches(tuple(patterns), tool)
