"""Finds the MCP servers in the config file of a desktop client or an editor. No I/O."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hostler_common.text import fold_key, join_surrogates
from hostler_mcp.definition import Finding, Severity
from hostler_mcp.entries import REPEATED, Servers, is_comment

MAX_FILE_BYTES = 8 * 1024 * 1024
MAX_JSON5_CHARACTERS = 256 * 1024  # its parser reads about 40 kB a second
MAX_SERVERS = 1000
MAX_DEPTH = 64

_GROUPS = ("mcpservers", "servers", "contextservers")
_SWITCHED_OFF = ("disabledmcpservers", "disabledmcpjsonservers")
_HARMLESS = {
    *("inputs", "version", "name", "description"),
    *("globalshortcut", "preferences", "theme", "ui"),  # a client's own looks
}
_EDITOR_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".kilocode", ".amazonq", ".zed", ".windsurf")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*"', re.DOTALL)


@dataclass
class ClientFile:
    servers: Servers  # with their variables not yet filled in
    input_defaults: dict[str, str]


def parse_client_file(data: bytes) -> ClientFile:
    """Raises ValueError if the file as a whole is unusable. A fault in one entry is a finding."""
    document = _decode(data)
    top = _by_folded_key(document)
    nested = _by_folded_key(top.get("mcp"))
    servers, seen = Servers(), set()
    entries = list(_entries(document, servers.findings))
    if len(entries) > MAX_SERVERS:
        raise ValueError(f"defines more than {MAX_SERVERS} servers; split it")
    # Gemini CLI and Claude Code switch servers off from outside their entries.
    switched_off = {name for key in _SWITCHED_OFF for name in _names(top, key) or []}
    switched_off.update(_names(nested, "excluded") or [])
    allowed = _names(nested, "allowed")
    for name, entry, place in entries:
        if name in seen:
            servers.usable.pop(name, None)
            servers.read(name, REPEATED, place)
        elif name not in switched_off and (allowed is None or name in allowed):
            seen.add(name)
            servers.read(name, entry, place)
    inputs = top.get("inputs") or nested.get("inputs")
    defaults = {
        str(asked.get("id")): asked["default"]
        for asked in (inputs if isinstance(inputs, list) else [])
        if isinstance(asked, dict) and isinstance(asked.get("default"), str)
    }
    return ClientFile(servers, defaults)


def project_of(file: Path) -> Path | None:
    """Returns the workspace whose settings hold this file, if its path shows one."""
    if file.parent.name in _EDITOR_FOLDERS:
        return file.parent.parent
    if file.parts[-3:-1] == (".kiro", "settings"):
        return file.parents[2]
    return file.parent if file.name in (".mcp.json", "opencode.json") else None


def _decode(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError("is larger than 8 MiB; keep only its servers")
    try:
        text = data.decode(json.detect_encoding(data))
        try:
            document = json.loads(text, object_pairs_hook=_marking_repeats)
        except json.JSONDecodeError:
            document = _decode_json5(text)
        document = _in_whole_characters(document, MAX_DEPTH)
    except UnicodeError:
        raise ValueError("is not UTF-8 text, or holds half of a character; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("is nested too deeply; is this an MCP client's config?") from None
    if not isinstance(document, dict):
        raise ValueError('must be one JSON object, such as {"mcpServers": {...}}')
    return document


def _decode_json5(text: str) -> Any:
    """Parses JSON with the comments and trailing commas that editors allow."""
    import json5

    if len(text) > MAX_JSON5_CHARACTERS:
        raise ValueError("is not plain JSON, which a file over 256 KiB must be; keep only its servers")
    for token in _COMMENT_OR_STRING.finditer(text):
        # JSON5 would drop the backslash of "C:\data" or "\d+" in silence.
        if token[0].startswith('"') and "\\" in re.sub(r"""\\["'\\/bfnrtu\r\n]""", "", token[0]):
            line = text.count("\n", 0, token.start()) + 1
            raise ValueError(f"not valid JSON: line {line} has a single backslash; double it")
    try:
        return json5.loads(text, object_pairs_hook=_marking_repeats)
    except ValueError as error:
        remedy = "check its commas, quotes and braces"
        raise ValueError(f"not valid JSON: {str(error).replace('<string>:', 'line ')}; {remedy}") from None


def _in_whole_characters(value: Any, depth: int) -> Any:
    """Joins the halves of each escaped emoji, which json5 leaves apart, and refuses a lone half."""
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {_in_whole_characters(k, depth): _in_whole_characters(v, depth - 1) for k, v in value.items()}
    if isinstance(value, list):
        return [_in_whole_characters(item, depth - 1) for item in value]
    return join_surrogates(value) if isinstance(value, str) else value


def _marking_repeats(pairs: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        found[key] = REPEATED if key in found else value
    return found


def _by_folded_key(holder: Any) -> dict[str, Any]:
    return {fold_key(key): value for key, value in holder.items()} if isinstance(holder, dict) else {}


def _names(holder: dict[str, Any], key: str) -> list[str] | None:
    names = holder.get(key)
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"{key} must be one list of server names")
    return names


def _looks_like_entry(value: Any) -> bool:
    return not {"command", "url", "httpurl", "serverurl"}.isdisjoint(_by_folded_key(value))


def _entries(document: dict[str, Any], findings: list[Finding]) -> Iterator[tuple[str, Any, str]]:
    """Yields each server's name, its entry, and its path in the file."""
    settings = list(document.items())
    for key, value in document.items():  # VS Code's settings, Gemini CLI and OpenCode
        if fold_key(key) == "mcp" and isinstance(value, dict) and not _looks_like_entry(value):
            settings.remove((key, value))
            settings += [(f"{key}.{inner}", item) for inner, item in value.items()]
    has_groups = any(fold_key(path.removeprefix("mcp.")) in _GROUPS for path, _ in settings)
    unused, has_entries = [], False
    for path, value in settings:
        key = path[4:] if path.lower().startswith("mcp.") else path
        if fold_key(key) in _GROUPS and not isinstance(value, dict):
            fault = (
                "appears twice; merge the two" if value is REPEATED else 'must be {"NAME": {"command": ...}}'
            )
            raise ValueError(f"{path} {fault}")
        if fold_key(key) in _GROUPS:
            has_entries = True
            named = {
                name: entry
                for name, entry in value.items()
                if isinstance(entry, dict) or not is_comment(name)
            }
            yield from ((name, entry, f"{path}.{name}") for name, entry in named.items())
        elif _looks_like_entry(value) and (key != path or not has_groups):
            has_entries = True
            yield key, value if key == path else _from_opencode(value), path
        elif not (fold_key(key) in (*_HARMLESS, *_SWITCHED_OFF) or is_comment(key) or _is_filter(path)):
            unused.append(path)
    if not has_entries:
        raise ValueError('has no "mcpServers" or "servers"; write {"mcpServers": {"NAME": {"command": ...}}}')
    if unused:
        listed = ", ".join(path[:60] for path in unused[:20]) + (", ..." if len(unused) > 20 else "")
        message = "not used; a server's own keys go in its entry, and the entry inside mcpServers"
        findings.append(Finding("", listed, message, Severity.WARNING))


def _is_filter(path: str) -> bool:
    return fold_key(path) in ("mcp.allowed", "mcp.excluded")


def _from_opencode(value: Any) -> Any:
    """Rewrites OpenCode's {env:NAME} and {file:PATH} in our own form."""
    if isinstance(value, dict):
        return {key: _from_opencode(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_from_opencode, value))
    return re.sub(r"(?<!\$)\{(env|file):", r"${\1:", value) if isinstance(value, str) else value
