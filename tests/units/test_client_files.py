"""MCP servers as clients' files and `.kcpps` files define them. Each key is obeyed, harmless or reported."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.config.file import read_config
from hostler_mcp.client_file import parse_client_file
from hostler_mcp.definition import Severity
from hostler_node.check import check_models
from hostler_node.readers.folder import ModelFolder
from mcp_tool_router._client_config import load_servers
from tests.units.test_bodies import documents

ADMIN_KEY = "admin-key-in-yaml"
RUN = {"command": "sh", "args": ["a"], "env": {"K": "v"}}
WEB = {"url": "http://h/mcp", "headers": {"A": "b"}}


class Node:
    def __init__(self, home):
        self.folder = home / "kcpps"
        self.folder.mkdir()
        (home / "config.yaml").write_text(
            f"mcp: {{enabled: true, host: node}}\nauth: {{admin_keys: [{ADMIN_KEY}]}}"
        )
        self.config = read_config(home / "config.yaml").require_config()
        self.models = ModelFolder(self.config, sleep=lambda _: None)

    def read(self, filename, content):
        """The servers, and each finding's key and message."""
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (self.folder / filename).write_bytes(data)
        self.scan, name = self.models.scan(), filename.partition(".")[0]
        if name in self.scan.broken:
            return None, self.scan.error(name)
        self.model = self.scan.models[name]
        return self.model.tools.servers, "\n".join(f"{f.key}: {f.message}" for f in self.scan.findings(name))

    def toolset(self, entry, **top):
        return self.read("dev.mcp.json", {"mcpServers": {"S": entry, "other": RUN}, **top})

    def kcpps(self, entry):
        entries = [{"name": "S", "definition": entry}, {"name": "other", "definition": RUN}]
        return self.read("M.kcpps", {"mcp_enabled": True, "mcp_servers": entries})


@pytest.fixture
def node(tmp_path, monkeypatch):
    for name, value in {
        "X": "set",
        "LATIN": "pass\udce9word",
        "COPY": f"Bearer {ADMIN_KEY}",
        "HOSTLER_OTHER": "x",
        "MCP_INPUT_API_KEY": "k",
    }.items():
        monkeypatch.setenv(name, value)
    return Node(tmp_path)


CLIENTS = {
    "Claude Desktop": {"mcpServers": {"run": RUN, "web": WEB}, "globalShortcut": "", "preferences": {}},
    "Claude Code": {
        "mcpServers": {"run": {"type": "stdio", **RUN}, "web": {"type": "http", **WEB}, "off": RUN},
        "disabledMcpServers": ["off"],
    },
    "Cursor": {"mcpServers": {"run": {"command": "sh 'a'", "env": {"K": "v"}}, "web": {**WEB, "env": {}}}},
    "VS Code": {
        "servers": {"run": {**RUN, "gallery": True, "version": "1", "dev": {"watch": "*"}}, "web": WEB},
        "inputs": [],
    },
    "VS Code's settings": {"mcp": {"servers": {"run": RUN, "web": WEB}, "inputs": []}},
    "Cline": {
        "mcpServers": {
            "run": {**RUN, "transportType": "stdio", "disabled": False, "timeout": 60, "autoApprove": []},
            "web": {**WEB, "type": "streamableHttp", "alwaysAllow": ["x"], "disabledTools": []},
            "off": {"command": "${UNSET}", "disabled": "True"},
        }
    },
    "Gemini CLI": {
        "mcp": {"allowed": ["run", "web", "off"], "excluded": ["off"]},
        "mcpServers": {
            "run": {**RUN, "trust": True},
            "web": {"httpUrl": WEB["url"], "headers": {"A": "b"}},
            "off": RUN,
            "new": RUN,
        },
        "theme": "dark",
    },
    "JetBrains": {
        "servers": {"run": RUN, "web": {"url": WEB["url"], "requestInit": {"headers": {"A": "b"}}}}
    },
    "Windsurf": {"mcpServers": {"run": RUN, "web": {"serverUrl": WEB["url"], "headers": {"A": "b"}}}},
    "Zed": {
        "context_servers": {
            "run": {"source": "custom", "command": {"path": "sh", "args": ["a"], "env": {"K": "v"}}},
            "web": WEB,
        }
    },
    "OpenCode": {
        "$schema": "https://example.com/config.json",
        "mcp": {
            "run": {"type": "local", "command": ["sh", "a"], "environment": {"K": "{env:UNSET:-v}"}},
            "web": {"type": "remote", **WEB, "enabled": True},
            "off": {"type": "local", "command": ["sh"], "enabled": False},
        },
    },
    "typed by hand": {
        "MCP_Servers": {"run": {"Command": "sh", "ARGS": ["a"], "Env": {"K": "v"}}, "web": WEB}
    },
    "servers alone": {"run": RUN, "web": WEB},
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_file_gives_the_same_servers_to_the_node_and_to_serve(node, capsys, client):
    clean, _ = node.read("dev.mcp.json", {"mcpServers": {"run": RUN, "web": WEB}})
    assert (clean["run"].args, clean["run"].env, clean["web"].headers) == (["a"], {"K": "v"}, {"A": "b"})
    assert node.read("dev.mcp.json", CLIENTS[client]) == (clean, "")
    assert (
        load_servers(node.folder / "dev.mcp.json", {}) == list(clean.values()) and not capsys.readouterr().err
    )


def test_opencodes_file_reference_gets_a_remedy_that_works_in_its_file(node):
    def read(value):
        server = {"type": "local", "command": ["sh"], "environment": {"K": value}}
        return node.read("dev.mcp.json", {"mcp": {"run": server}})

    servers, findings = read("{file:~/x}")
    assert not servers and "write {env:NAME}" in findings and "${" not in findings
    assert read("{env:PATH}")[0]["run"].env["K"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_comments_trailing_commas_and_encodings(node, encoding):
    text = '// C:\\notes\r\n{"servers": {/* "x" */ "web": {"url": "http://h/mcp", "_note": 1,},},}\r\n'
    servers, findings = node.read("dev.MCP.json", text.encode(encoding))
    assert servers["web"].url == "http://h/mcp" and not findings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"mcpServers": {\n"a": {"command": "sh", "args": ["\\d+"]},}}', "line 2 has a single backslash"),
        (b'{"mcpServers": {}, "mcpServers": {}}', "mcpServers appears twice"),
        (b'{"mcpServers": [{"command": "sh"}]}', 'must be {"NAME"'),
        (b'{"command": "sh"}', 'has no "mcpServers"'),
        (b'"mcpServers": {}', "not valid JSON"),
        (b'{"a": "\xe9"}', "save it as UTF-8"),
        (b'{"servers": {"\\ud83d": {"command": "sh"}}}', "half of a character"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"servers": {"a": {"command": "sh", "x": ' + b"[" * 600 + b"]" * 600 + b"}}}", "too deeply"),
        (b'{"mcpServers": {"a": {}}}', "mcpServers.a: needs exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_named_with_its_fault(node, text, message):
    servers, error = node.read("dev.mcp.json", text)
    assert servers is None and "dev.mcp.json" in error and message in error


both_files = pytest.mark.parametrize("kind", ["toolset", "kcpps"])


@both_files
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({**RUN, **WEB}, "exactly one of command and url"),
        ({**RUN, "disabled": "maybe"}, "disabled: must be true or false"),
        ({**RUN, "exludeTools": ["x"]}, "did you mean excludeTools"),
        ({**RUN, "disabledTools": "x"}, "disabledTools: must be one list"),
        ({**RUN, "prefix": "my docs"}, "prefix: must be"),
        ({**RUN, "sandboxEnabled": True}, "is not applied here"),
        ({**WEB, "type": "ws"}, "type: must be stdio"),
        ({**RUN, "env": {"K": "${UNSET}"}}, "env.K: the variable UNSET is not set"),
        ({**RUN, "env": {"K": "${input:token}"}}, "set the variable MCP_INPUT_TOKEN"),
        ({**RUN, "env": {"K": "${HOSTLER_OTHER}"}}, "router's own"),
        ({**RUN, "env": {"K": "${HOSTLER_UNSET}"}}, "router's own"),
        ({**WEB, "headers": {"A": "${env:COPY:-d}"}}, "router's own"),
        ({"url": "${X}/mcp"}, "url must start with"),
        ({**RUN, "envFile": "nowhere"}, "nowhere is not a file"),
        ({**RUN, "envFile": "~\0"}, "holds a NUL"),
        ({**RUN, "env": {"K": "${LATIN}"}}, "LATIN is not UTF-8"),
    ],
)
def test_an_odd_entry_is_reported_and_not_run_and_stops_no_other(node, kind, entry, message):
    servers, findings = getattr(node, kind)(entry)
    assert list(servers) == ["other"] and message in findings and ADMIN_KEY not in findings
    assert message in "\n".join(map(str, check_models(node.config).problems))


def test_a_repeated_name_or_key_stops_that_server_alone(node):
    text = b'{"servers": {"a": {"url": "http://h"}, "a": {"url": "http://i"}, "c": {"url": "http://h"},'
    servers, findings = node.read("dev.mcp.json", text + b'"b": {"url": "http://h", "url": "http://i"}}}')
    assert list(servers) == ["c"] and "two servers have this name" in findings and "appears twice" in findings


@both_files
@pytest.mark.parametrize("key", ["frobnicate", "oauth", "timeout_ms", "evn"])
def test_a_key_with_no_effect_is_a_warning(node, kind, key):
    servers, _ = getattr(node, kind)({**RUN, key: {"a": "b"}})
    report = check_models(node.config)
    problems, [warning] = report.problems, report.warnings
    assert "S" in servers and not problems and f"{key}: is not used" in warning


def test_keys_and_files_in_the_wrong_place_are_warnings(node):
    node.toolset(RUN, excludeTools=["x"])
    node.read("M.kcpps", {"router_toolsets": "dev", "mcpServers": {"S": RUN}, "servers": {}})
    assert node.model.tools.toolsets == ("dev",) and not node.model.tools.servers
    for name in ("mcp.json", "M.mcp.json"):
        (node.folder / name).write_text("{}")
    assert "M" in node.models.scan().models and "M.kcpps has that ID" in node.models.scan().warnings()[-1]
    warnings = "\n".join(check_models(node.config).warnings)
    for expected in (
        "excludeTools: not used",
        'add "mcp_enabled"',
        "mean mcp_servers",
        "name it NAME.mcp.json",
    ):
        assert expected in warnings


@both_files
@pytest.mark.parametrize(
    ("keys", "offered"),
    [
        ({"excludeTools": ["delete"], "disabledTools": ["write"]}, ["read"]),
        ({"exclude_tools": ["p_delete", "w*"], "prefix": "p_"}, ["read"]),
        ({"includeTools": ["read", "delete"], "excludeTools": ["delete"]}, ["read"]),
        ({"includeTools": []}, []),
        ({"tools": ["*"]}, ["read", "write", "delete"]),
        ({"includeTools": ["Read"]}, []),
    ],
)
def test_filters(node, kind, keys, offered):
    server = getattr(node, kind)({**RUN, **keys})[0]["S"]
    assert list(filter(server.offers, ["read", "write", "delete"])) == offered


def test_variables_in_each_kind_of_file(node):
    forms = ["${env:X}", "${X}", "$X", "${UNSET:-d}", "$${env:X}", "pa$UNSET", "${input:api-key}"]
    entry = {
        "command": "sh",
        "args": [*forms, "Key:${A0}"],
        "env": {f"A{n}": text for n, text in enumerate(forms)},
    }
    pasted, own = node.toolset(entry)[0]["S"], node.kcpps(entry)[0]["S"]
    assert pasted.args == [*pasted.env.values(), "Key:${A0}"]
    assert list(pasted.env.values()) == ["set", "set", "set", "d", "${env:X}", "pa$UNSET", "k"]
    assert list(own.env.values()) == ["set", "set", "$X", "d", "${env:X}", "pa$UNSET", "k"]
    assert own.args == [
        "set",
        "${X}",
        "$X",
        "${UNSET:-d}",
        "${env:X}",
        "pa$UNSET",
        "${input:api-key}",
        "Key:${A0}",
    ]


def test_identity_goes_by_a_variables_text_and_not_by_the_shape_of_the_list(node, monkeypatch):
    entry = {**RUN, "env": {"K": "${X}"}}
    node.kcpps(entry)
    listed = node.model
    monkeypatch.setenv("X", "another host's")
    servers = {"S": entry, "other": RUN}
    for pasted in (
        {"mcp_servers": servers},
        {"mcpServers": servers},
        {"mcp_servers": {"mcpServers": servers}},
    ):
        assert node.read("M.kcpps", {"mcp_enabled": True, **pasted})[0]["S"].env == {"K": "another host's"}
        assert node.model.identity == listed.identity


def test_a_key_beside_a_definition_is_obeyed(node):
    entries = [{"name": "S", "definition": RUN, "disabled": True}]
    assert node.read("M.kcpps", {"mcp_enabled": True, "mcp_servers": entries}) == ({}, "")


def test_a_workspaces_file_starts_there_and_follows_its_env_file(node, tmp_path):
    (file := tmp_path / "project/.vscode/mcp.json").parent.mkdir(parents=True)
    entry = {"command": sys.executable, "args": ["${input:to}"], "envFile": "${workspaceFolder}/.env"}
    file.write_text(json.dumps({"servers": {"S": entry}, "inputs": [{"id": "to", "default": "out"}]}))
    (node.folder / "dev.mcp.json").symlink_to(file)
    for token in ("one", "other"):
        (tmp_path / "project/.env").write_text(f'# keys\nexport TOKEN="{token}"\nADMIN={ADMIN_KEY}\n')
        scan = node.models.scan()
        server = scan.models["dev"].tools.servers["S"]
        assert (server.cwd, server.args, server.env) == (str(tmp_path / "project"), ["out"], {"TOKEN": token})
        assert [finding.severity for finding in scan.findings("dev")] == [Severity.WARNING]
    assert load_servers(file, {})[0].cwd == str(tmp_path / "project")


KEYS = ["command", "args", "env", "url", "headers", "type", "transport", "disabled", "tools", "prefix", "cwd"]


@given(st.dictionaries(st.sampled_from(KEYS), documents, max_size=2), st.sampled_from([RUN, WEB]))
def test_any_damage_to_an_entry_leaves_it_usable_disabled_or_reported(damage, entry):
    servers = parse_client_file(json.dumps({"servers": {"S": entry | damage, "other": RUN}}).encode()).servers
    is_disabled = str(damage.get("disabled")).strip().lower() == "true"
    assert "other" in servers.usable and ("S" in servers.usable or is_disabled or servers.findings)


@pytest.mark.parametrize(
    "entry",
    [
        {**RUN, "scope": "person"},
        {**RUN, "Scope": " PERSON "},
        {**RUN, "env": {"K": "${secret:A}"}},
        {**RUN, "env": {"K": "${Secret: A}"}},
        {**RUN, "args": ["${personFolder}/notes"]},
        {**RUN, "env": {"K": "${personfolder}"}},
        {**RUN, "cwd": "${personFolder}"},
        {**WEB, "headers": {"Authorization": "Bearer ${secret:A}"}},
        {**WEB, "oauth": {}},
        {**WEB, "auth": "oauth"},
        {**WEB, "auth": {"CLIENT_ID": "a", "CLIENT_SECRET": "b", "scopes": ["c"]}},
    ],
    ids=str,
)
def test_each_way_to_ask_for_a_personal_server_gives_one(node, entry):
    for servers, findings in (
        node.toolset(entry),
        node.read("M.kcpps", {"mcp_enabled": True, "mcp_servers": {"S": entry}}),
    ):
        assert servers["S"].is_personal and not findings


@pytest.mark.parametrize(
    ("entry", "remedy"),
    [
        ({**RUN, "scope": "user"}, 'must be "person"'),
        ({**RUN, "scoep": "person"}, "did you mean scope?"),
        ({**RUN, "args": ["--token=${secret:A}"]}, "works only in the env and headers"),
        ({"url": "http://h/?key=${secret:A}"}, "works only in the env and headers"),
        ({**WEB, "headers": {"A": "${personFolder}"}}, "works only in the env, args and cwd"),
        ({**RUN, "env": {"K": "${secrets.A}"}}, "as ${secret:NAME}"),
        ({**RUN, "env": {"K": "${secret:}"}}, "as ${secret:NAME}"),
        ({**WEB, "oauth": {"clientSecret": "b"}}, "no clientId"),
    ],
    ids=str,
)
def test_a_personal_server_that_is_mistyped_is_never_shared(node, entry, remedy):
    model = {"mcp_enabled": True, "mcp_servers": {"S": entry, "other": RUN}}
    for servers, findings in (node.toolset(entry), node.read("M.kcpps", model)):
        assert "S" not in servers and remedy in findings


def test_text_that_only_looks_like_a_secret_stays_text(node, monkeypatch):
    monkeypatch.setenv("OUTER", "${secret:A}")
    servers, _ = node.toolset({**RUN, "env": {"K": "$${secret:A}", "L": "${OUTER}", "M": "${SECRET:-none}"}})
    assert (
        servers["S"].env == {"K": "${secret:A}", "L": "${secret:A}", "M": "none"}
        and not servers["S"].is_personal
    )
