"""Fills in the variables of a server's definition, and its `envFile`. It blocks."""

import io
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler_common.apis.mcp import SECRET_NAME
from hostler_mcp import personal
from hostler_mcp.definition import EntryError, Finding, OAuthClient, ServerConfig, Severity, check_values
from hostler_mcp.entries import Servers

MAX_ENV_FILE_BYTES = 64 * 1024

_NAME = r"[A-Za-z_]\w*"
_PERSONAL = r"(?i:personFolder|secrets?[:.](?![-=+?])[^{}]*)"  # A near miss is refused, and not left as text.
_ANY_FORM = re.compile(rf"(?P<escape>\$)?\$\{{(?P<braced>[^{{}}]*)\}}|\$(?P<bare>{_NAME})")
_BRACED_NAME = re.compile(
    rf"(?P<escape>\$)?\$\{{(?P<braced>(?:env:|input:)[^{{}}]*|{_PERSONAL}|{_NAME}(?::-[^{{}}]*)?)\}}"
)
_ENV_FORM = re.compile(rf"(?P<escape>\$)?\$\{{(?P<braced>env:[^{{}}]*|{_PERSONAL})\}}")


@dataclass
class Variables:
    """What one file's variables stand for."""

    environ: Mapping[str, str]
    workspace: Path
    is_withheld: Callable[[str, str], bool]  # given a name and its value
    passed: Sequence[str] = ()  # names that every command is given, if they are set
    starts_in_workspace: bool = False
    # A model's file is not a client's: its `$NAME` is plain text, and its `args` may be meant for a shell.
    is_clients_file: bool = True
    has_owners: bool = False  # A node has, and `mcp-tool-router serve` has only its one user.
    input_defaults: Mapping[str, str] = field(default_factory=dict)
    files_read: set[Path] = field(default_factory=set)

    def fill_all(self, servers: Servers) -> Servers:
        filled = Servers({}, list(servers.findings))
        for name, server in servers.usable.items():
            try:
                filled.usable[name] = self._fill(server, filled.findings)
            except EntryError as error:
                filled.findings.append(error.finding(name, server.place))
            if server.oauth is not None and not self.has_owners:
                unused = EntryError(
                    "oauth",
                    "is not used, as nobody can sign in here; put a token in headers",
                    Severity.WARNING,
                )
                filled.findings.append(unused.finding(name, server.place))
        return filled

    def fill_text(
        self,
        text: str,
        key: str,
        used: dict[str, str],
        own_env: Mapping[str, str] = {},
        *,
        of_server: bool = False,
    ) -> str:
        """Notes in `used` each variable that it fills in, and marks those of an owner. Raises EntryError."""

        def value(found: re.Match[str]) -> str:
            if found["escape"]:
                return found[0][1:]
            if re.fullmatch(_PERSONAL, word := found["braced"] or found.groupdict().get("bare") or ""):
                return _mark_for(word, key, may_be_personal=of_server and self.has_owners)
            if found["braced"] is None:  # a bare $NAME that is not set may be part of a password
                known = self._look_up(found["bare"], key, used)
                return found[0] if known is None else known
            if found["braced"].startswith("input:"):
                return self._input(found["braced"].removeprefix("input:"), key, used)
            if found["braced"].startswith("file:"):
                remedy = "put the value in a variable of the node, and write {env:NAME} as OpenCode does"
                raise EntryError(key, f"has a {{file:...}}, and no file is read for a value; {remedy}")
            name, has_default, default = found["braced"].removeprefix("env:").partition(":-")
            known = self._look_up(name, key, used)
            if known is not None or has_default:
                return known or default
            if found["braced"] in own_env:  # the program fills it in, as mcp-remote does in a header
                return found[0]
            if not re.fullmatch(_NAME, name):
                raise EntryError(
                    key, "holds a ${...} that is not a variable's name; write $${ to keep it as text"
                )
            self._refuse_if_withheld(name, "", key)  # as setting it would not help
            raise EntryError(
                key, f"the variable {name} is not set; set it, or write ${{env:{name}:-default}}"
            )

        forms = _ANY_FORM if self.is_clients_file else _ENV_FORM if key == "args" else _BRACED_NAME
        return forms.sub(value, text)

    def _fill(self, server: ServerConfig, findings: list[Finding]) -> ServerConfig:
        used: dict[str, str] = {}

        def each(pairs: Mapping[str, str], key: str) -> dict[str, str]:
            return {
                name: self.fill_text(text, f"{key}.{name}", used, of_server=True)
                for name, text in pairs.items()
            }

        if server.transport != "stdio":
            url, headers = self.fill_text(server.url, "url", used), each(server.headers, "headers")
            trimmed = {name: value.strip() for name, value in headers.items()}
            filled = replace(
                server, url=url, headers=trimmed, oauth=self._oauth(server, used), variables=used
            )
        else:
            env_file = server.env_file and self.workspace / os.path.expanduser(
                self.fill_text(server.env_file, "envFile", used)
            )
            env = {
                **{name: value for name in self.passed if (value := self._look_up(name, "env", {}))},
                **(self._env_file(server, Path(env_file), findings) if env_file else {}),
                **each(server.env, "env"),
            }
            command, *args = self._command_line(server)
            filled = replace(
                server,
                command=self.fill_text(command, "command", used),
                args=[self.fill_text(argument, "args", used, env, of_server=True) for argument in args],
                cwd=self._cwd(server, used),
                env=env,
                env_file=str(env_file) if env_file else None,
                variables=used,
            )
        check_values(personal.for_owner(filled, {}, "folder"), Severity.ERROR)
        if not personal.has_marks(filled):
            return filled
        return replace(filled, is_personal=True, may_ask_for_oauth=False)

    def _oauth(self, server: ServerConfig, used: dict[str, str]) -> OAuthClient | None:
        if (client := server.oauth) is None:
            return None
        client_id, secret = (self.fill_text(text, "oauth", used) for text in client[:2])
        return OAuthClient(client_id, secret, client.scopes)

    def _command_line(self, server: ServerConfig) -> list[str]:
        """Splits a `command` that is a whole command line, as Cursor allows.

        A path with a space in it stays whole.
        """
        first, *others = server.command.split()
        is_program = not re.search(r"[/\\$]", first) or os.path.isfile(first)
        if (
            others
            and is_program
            and self.is_clients_file
            and not os.path.exists(self.workspace / server.command)
        ):
            try:
                return [*shlex.split(server.command, posix=os.name != "nt"), *server.args]
            except ValueError:
                raise EntryError("command", "has an unclosed quote; put its arguments in args") from None
        return [server.command, *server.args]

    def _cwd(self, server: ServerConfig, used: dict[str, str]) -> str | None:
        if server.cwd is None:
            return str(self.workspace) if self.starts_in_workspace else None
        cwd = self.fill_text(server.cwd, "cwd", used, of_server=True)
        if cwd.startswith(personal.FOLDER_MARK):
            return cwd
        return str(self.workspace / os.path.expanduser(cwd)) if self.is_clients_file else cwd

    def _env_file(self, server: ServerConfig, file: Path, findings: list[Finding]) -> dict[str, str]:
        from dotenv.parser import parse_stream

        self.files_read.add(file)
        try:
            if not file.is_file() or file.stat().st_size > MAX_ENV_FILE_BYTES:
                raise EntryError(
                    "envFile", f"{file} is not a file of up to 64 KiB; create it or correct the path"
                )
            lines = list(parse_stream(io.StringIO(file.read_text("utf-8-sig"))))
        except (OSError, UnicodeError):
            raise EntryError(
                "envFile", f"cannot read {file}; make it readable, and save it as UTF-8"
            ) from None
        env = {}
        for line in lines:
            if line.error or (line.key is not None and line.value is None):
                raise EntryError(
                    "envFile", f"{file}, near line {line.original.line}: write each as NAME=value"
                )
            if line.key is not None and line.value is not None:
                env[line.key] = line.value
        for name in [name for name, value in env.items() if self.is_withheld(name, value)]:
            del env[name]
            message = f"{name} is the router's own, and is not passed on; give the server a file of its own"
            findings.append(
                EntryError("envFile", message, Severity.WARNING).finding(server.name, server.place)
            )
        return env

    def _look_up(self, name: str, key: str, used: dict[str, str]) -> str | None:
        if name in ("workspaceFolder", "workspaceRoot", "workspaceFolderBasename"):
            return self.workspace.name if name.endswith("Basename") else str(self.workspace)
        if name in ("userHome", "pathSeparator", "/"):
            return os.path.expanduser("~") if name == "userHome" else os.sep
        if (value := self.environ.get(name)) is not None:
            self._refuse_if_withheld(name, value, key)
            if re.search("[\ud800-\udfff]", value):
                raise EntryError(key, f"the variable {name} is not UTF-8 text; set it again")
            used[name] = value
        return value

    def _refuse_if_withheld(self, name: str, value: str, key: str) -> None:
        if self.is_withheld(name, value):
            remedy = "give the server a secret of its own, under another name"
            raise EntryError(key, f"{name} is one of the router's own settings or credentials; {remedy}")

    def _input(self, input_id: str, key: str, used: dict[str, str]) -> str:
        """Reads `${input:NAME}` from a variable, whose prefix keeps the input `path` from meaning PATH."""
        name = "MCP_INPUT_" + re.sub(r"[^A-Za-z0-9]", "_", input_id).upper()
        if (value := self._look_up(name, key, used)) is not None:
            return value
        if input_id in self.input_defaults:
            return self.input_defaults[input_id].replace("${workspaceFolder}", str(self.workspace))
        raise EntryError(
            key, f"nobody can be asked for ${{input:{input_id[:100]}}} here; set the variable {name}"
        )


def _mark_for(word: str, key: str, *, may_be_personal: bool) -> str:
    """`word` is what stands between the braces. Raises EntryError where it cannot be obeyed."""
    part = key.partition(".")[0] if may_be_personal else ""
    if word.lower() == "personfolder":
        if part not in ("env", "args", "cwd"):
            raise EntryError(
                key, "${personFolder} works only in the env, args and cwd of a server that a node runs"
            )
        return personal.FOLDER_MARK
    if not (found := re.fullmatch(rf"(?i:secret):\s*({SECRET_NAME})\s*", word)):
        raise EntryError(
            key, "write a person's secret as ${secret:NAME}, with letters, digits and _ . - in NAME"
        )
    if part not in ("env", "headers"):  # Any user of the host can read a command line, and logs hold URLs.
        raise EntryError(key, "${secret:NAME} works only in the env and headers of a server that a node runs")
    return personal.secret_mark(found[1])
