"""Reads one server's entry, in any client's spelling. No I/O.

Each key is obeyed, is known to be harmless, or is reported. Variables are filled in later.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hostler_common.text import fold_key
from hostler_mcp.definition import EntryError, Finding, OAuthClient, ServerConfig, Severity, check_values
from hostler_mcp.oauth_entry import read_oauth, read_scopes

REPEATED = object()  # stands for the value of a key that appears twice in one object

_SPELLINGS = {
    "command": ["command"],
    "args": ["args"],
    "env": ["env", "environment"],
    "envFile": ["envfile"],
    "cwd": ["cwd", "workingdirectory"],
    "url": ["url", "httpurl", "serverurl", "baseurl"],
    "headers": ["headers", "httpheaders"],
    "type": ["type", "transport", "transporttype"],
    "disabled": ["disabled"],
    "enabled": ["enabled", "isactive"],
    "includeTools": ["includetools", "enabledtools", "allowedtools", "tools"],
    "excludeTools": ["excludetools", "disabledtools", "disallowedtools", "blockedtools"],
    "prefix": ["prefix"],
    "stateless": ["stateless"],
    "scope": ["scope"],
    "scopes": ["scopes"],
    "oauth": ["oauth", "auth"],
    "sandboxEnabled": ["sandboxenabled"],
}
_MEANINGS = {spelling: key for key, spellings in _SPELLINGS.items() for spelling in spellings}
_RESTRICTIONS = ("disabled", "enabled", "includeTools", "excludeTools", "scope")
_TRANSPORTS = {
    **dict.fromkeys(("stdio", "local"), "stdio"),
    **dict.fromkeys(("http", "streamablehttp", "streamable", "remote"), "http"),
    "sse": "sse",
}
_HARMLESS = {
    *("name", "id", "title", "displayname", "description", "icon", "icons", "tags", "category", "metadata"),
    *("version", "gallery", "source", "homepage", "extensionname"),
    *("trust", "autoapprove", "autoapproved", "alwaysallow"),  # approving a call is up to our own clients
    *("dev", "watchpaths", "startonlaunch"),  # when an editor starts or restarts it
    "timeout",  # seconds in some clients and milliseconds in others
}
_SIGN_IN = ("auth", "authprovidertype", "headershelper")
_PLACES_OF_A_FILE = ("project", "local", "workspace", "global")  # Some clients note these under `scope`.


@dataclass
class Servers:
    """The enabled servers of one file that can run, and all that is wrong with the file."""

    usable: dict[str, ServerConfig] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def read(self, name: str, entry: Any, place: str, *, strict: bool = False) -> None:
        """Adds one server, or a finding about it.

        With `strict`, values must be text, and a key of the other transport is an error.
        """
        try:
            reader = _EntryReader(entry, strict)
            if reader.is_disabled():
                return
            self.usable[name] = reader.server(name, place)
        except EntryError as error:
            self.findings.append(error.finding(name, place))
        else:
            self.findings += [warning.finding(name, place) for warning in reader.warnings]


def is_comment(key: str) -> bool:
    return key.startswith(("_", "$", "/", "#")) or fold_key(key) in ("comment", "comments", "note", "notes")


class _EntryReader:
    def __init__(self, entry: Any, strict: bool) -> None:
        if entry is REPEATED:
            raise EntryError("", "two servers have this name; rename one", Severity.MALFORMED)
        if not isinstance(entry, dict):
            example = '{"command": "uvx", "args": ["mcp-server-time"]}'
            raise EntryError("", f"must be an object such as {example}", Severity.MALFORMED)
        self._strict = strict
        self._given: dict[str, list[tuple[str, Any]]] = {}  # by meaning: each key as typed, and its value
        self._unused: dict[str, Any] = {}
        self.warnings: list[EntryError] = []
        for key, value in _flattened(entry):
            if value is None or (value is False and fold_key(key) in _SIGN_IN[1:]):
                continue
            if fold_key(key) == "auth" and not _means_oauth(value):
                self._unused[key] = value
            elif meaning := _MEANINGS.get(fold_key(key)):
                self._given.setdefault(meaning, []).append((key, value))
            elif fold_key(key) not in _HARMLESS and not is_comment(key):
                self._unused[key] = value

    def is_disabled(self) -> bool:
        return self._switch("disabled") is True or self._switch("enabled") is False

    def server(self, name: str, place: str) -> ServerConfig:
        if not name.strip():
            raise EntryError("", "its name is blank; give the server a name", Severity.MALFORMED)
        command, url = self._one("command"), self._one("url")
        if not self._strict:  # some clients save both keys, and leave one empty
            command, url = command or None, url or None
        if (command is None) == (url is None):
            raise EntryError("", "needs exactly one of command and url", Severity.MALFORMED)
        if self._switch("sandboxEnabled"):
            raise EntryError(
                "sandboxEnabled",
                "VS Code's sandbox, with its rules for the network, is not applied here; remove this",
            )
        self._set_aside(
            ["headers"] if url is None else ["args", "env", "envFile", "cwd"], is_http=url is not None
        )
        words = self._texts("command", command) if isinstance(command, list) and not self._strict else None
        server = ServerConfig(
            name,
            self._transport(url),
            command=words[0] if words else self._text("command", "" if command is None else command),
            args=[*(words or [])[1:], *self._texts("args", self._one("args", []))],
            cwd=self._text("cwd", self._one("cwd", "")) or None,
            url=self._text("url", "" if url is None else url),
            env=self._pairs("env"),
            env_file=self._text("envFile", self._one("envFile", ""), Severity.ERROR) or None,
            headers=self._pairs("headers"),
            include_tools=self._included(),
            exclude_tools=[name for given in self._given.get("excludeTools", []) for name in _tools(*given)],
            prefix=self._prefix(),
            is_stateless=self._switch("stateless"),
            is_personal=self._is_personal(),
            unused=self._unused,
            place=place,
        )
        server = self._with_oauth(server)
        check_values(server, Severity.MALFORMED)
        self._report_unused()
        return server

    def _one(self, meaning: str, default: Any = None) -> Any:
        given = self._given.get(meaning, [(meaning, default)])
        (key, value), others = given[0], given[1:]
        if value is REPEATED:
            raise EntryError(key, "appears twice; keep one", Severity.MALFORMED)
        for other, other_value in others:
            if other_value != value and meaning != "type":
                raise EntryError(other, f"means the same as {key}, and differs from it; keep one")
        return value

    def _switch(self, meaning: str) -> bool | None:
        value = self._one(meaning)
        word = str(value).strip().lower()
        if value is not None and word not in ("true", "false"):
            raise EntryError(self._given[meaning][0][0], "must be true or false")
        return None if value is None else word == "true"

    def _set_aside(self, meanings: list[str], *, is_http: bool) -> None:
        remedy = (
            "goes with command; give a url its secrets in headers"
            if is_http
            else "goes with url; give a command its secrets in env"
        )
        for meaning in meanings:
            for key, value in self._given.pop(meaning, []):
                if value and self._strict and key in ("args", "env", "headers"):
                    raise EntryError(key, remedy, Severity.MALFORMED)
                if value:
                    self.warnings.append(EntryError(key, f"is not used, as it {remedy}", Severity.WARNING))

    def _transport(self, url: Any) -> str:
        if (given := self._one("type")) is None:
            return "stdio" if url is None else "http"
        transport = _TRANSPORTS.get(fold_key(str(given)))
        if transport is None or (transport == "stdio") != (url is None):
            raise EntryError(
                self._given["type"][0][0], "must be stdio with a command, or http or sse with a url"
            )
        return transport

    def _text(self, key: str, value: Any, severity: Severity = Severity.MALFORMED) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, int | float) and not self._strict:
            return str(value).lower()
        remedy = "appears twice; keep one" if value is REPEATED else "must be text; put it in quotes"
        raise EntryError(key, remedy, severity)

    def _texts(self, key: str, value: Any) -> list[str]:
        if not isinstance(value, list):
            raise EntryError(key, 'must be a list, such as ["-y", "package"]', Severity.MALFORMED)
        return [self._text(f"{key}[{index}]", item) for index, item in enumerate(value)]

    def _pairs(self, meaning: str) -> dict[str, str]:
        pairs = self._one(meaning, {})
        if not isinstance(pairs, dict):
            raise EntryError(meaning, 'must be an object, such as {"NAME": "value"}', Severity.MALFORMED)
        return {
            name: self._text(f"{meaning}.{name}", value)
            for name, value in pairs.items()
            if value is not None or self._strict
        }

    def _included(self) -> list[str] | None:
        value = self._one("includeTools")
        return None if value is None else _tools(self._given["includeTools"][0][0], value)

    def _prefix(self) -> str:
        prefix = self._one("prefix", "")
        if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{0,64}", prefix):
            raise EntryError("prefix", 'must be up to 64 letters, digits and _ . -, such as "docs_"')
        return prefix

    def _is_personal(self) -> bool:
        """An unknown word stops the server, as sharing it might give away what was meant to be private."""
        scope = str(self._one("scope", "shared")).strip().lower()
        if scope not in ("person", "shared", *_PLACES_OF_A_FILE):
            raise EntryError(
                self._given["scope"][0][0], 'must be "person" for a server of each owner\'s own, or "shared"'
            )
        return scope == "person"

    def _with_oauth(self, server: ServerConfig) -> ServerConfig:
        given = [*self._given.get("oauth", []), *self._given.get("scopes", [])]
        has_token = any(name.lower() == "authorization" for name in server.headers)
        if has_token or not server.url:
            cause = "its headers have a token" if has_token else "it goes with url"
            unused = {key: value for key, value in given if value is not False}
            self.warnings += [
                EntryError(key, f"is not used, as {cause}; remove it", Severity.WARNING) for key in unused
            ]
            return replace(server, unused=server.unused | unused)
        if not given:
            return replace(server, may_ask_for_oauth=True)
        client: OAuthClient | None = OAuthClient()
        if "oauth" in self._given:
            client = read_oauth(self._given["oauth"][0][0], self._one("oauth"), self.warnings)
        if client is not None and "scopes" in self._given:
            client = client._replace(scopes=(*client.scopes, *read_scopes("scopes", self._one("scopes"))))
        return replace(server, oauth=client, is_personal=server.is_personal or client is not None)

    def _report_unused(self) -> None:
        for key in self._unused:
            nearest = difflib.get_close_matches(fold_key(key), _MEANINGS, n=1, cutoff=0.8)
            meaning = _MEANINGS[nearest[0]] if nearest else ""
            if meaning in _RESTRICTIONS:  # running the server would offer what its owner meant to hide
                raise EntryError(key, f"unknown key, so the server is not started; did you mean {meaning}?")
            if fold_key(key) in _SIGN_IN:
                message = (
                    "is not used; put a token in headers, or leave a server that asks for OAuth to do so"
                )
            else:
                message = f"is not used; did you mean {meaning}?" if meaning else "is not used; remove it"
            self.warnings.append(EntryError(key, message, Severity.WARNING))


def _means_oauth(auth: Any) -> bool:
    """Cursor has its OAuth client under `auth`, and FastMCP the word `oauth` or a token."""
    if isinstance(auth, dict):
        return "clientid" in map(fold_key, auth)
    return auth is False or str(auth).lower() == "oauth"


def _flattened(entry: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Moves nested keys to the top.

    Zed nests the program under `command`, and other clients nest under `transport` or `requestInit`.
    """
    pairs = []
    for key, value in entry.items():
        if fold_key(key) in ("command", "transport", "requestinit") and isinstance(value, dict):
            pairs += [("command" if inner == "path" else inner, item) for inner, item in value.items()]
        else:
            pairs.append((key, value))
    return pairs


def _tools(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise EntryError(key, 'must be one list of tool names, such as ["delete_note"]')
    return [name.strip() for name in value]
