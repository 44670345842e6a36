"""A client's config file as a toolset, and the models that share it."""

import json

import pytest

from tests.support.fleet import tool, toolset
from tests.support.processes import is_alive, until

USES_DEV = {"router_toolsets": ["dev"], "router_gpus": 0}


def whoami(master, *models, **options):
    answers = [master.call_json(model, "whoami", **options) for model in models]
    return [(answer["node"], answer["calls"]) for answer in answers]


@pytest.fixture(scope="module")
def master(shared_fleet):
    fleet, notes = shared_fleet, list(map(tool, ["read_note", "delete_note", "echo"]))
    models = {
        "notes.mcp.json": toolset(
            fleet.server("work", tools=notes, prefix="work_", excludeTools=["delete_note", "delete_nots"]),
            fleet.server("home", tools=notes, includeTools=["read_*"]),
            fleet.server("off", tools=[tool("off")], disabled=True),
            {"name": "odd", "definition": {"args": []}},
            {"name": "typo", "definition": {"command": "npxx"}},
        ),
        "twice.mcp.json": toolset(fleet.server("left", tools=notes), fleet.server("right", tools=notes)),
        "env.mcp.json": toolset(fleet.server(env={"TOKEN": "${SHOP_KEY}"})),
        "own": fleet.with_tools(fleet.server("own", tools=[tool("whoami")]), router_toolsets=["notes"]),
        "llama": fleet.with_tools(host="llama", router_toolsets=["notes"], router_gpus=0),
        "clash": fleet.with_tools(fleet.server("mine", tools=[tool("read_note")]), router_toolsets=["notes"]),
        "lost": {"router_toolsets": ["Notes"], "router_gpus": 0, "router_env": {"HF_TOKEN": "${SHOP_KEY}"}},
    }
    master = fleet.master()
    env = {"SHOP_KEY": "sunshine", "PIP_INDEX_URL": "http://index.invalid", "DOCKER_HOST": "unix:///none"}
    fleet.node("a", models, env=env, mcp={"pass_env": ["PIP_INDEX_URL"]})
    return master


def test_filters_and_prefixes_decide_what_is_listed_and_what_can_be_called(master, shared_fleet):
    assert master.tool_names("notes") == ["read_note", "work_echo", "work_read_note"]
    assert master.call_json("notes", "work_echo", {"tag": "prefixed"}) == {"tag": "prefixed"}
    assert shared_fleet.wait_for("tool", tag="prefixed")["name"] == "echo"
    for hidden in ("delete_note", "work_delete_note", "echo", "off"):
        assert master.try_call("notes", hidden).json()["error"]["code"] == -32602
        assert "error" in master.try_call("notes", "call_tool", {"name": hidden}, mode="search").json()
    assert not shared_fleet.events("tool", name="delete_note")
    errors = until(lambda: (row := master.row(public_id="notes")["tool_errors"]).get("work filters") and row)
    assert errors.keys() == {"odd", "typo", "work filters"} and "delete_nots" in errors["work filters"]


@pytest.mark.parametrize(
    ("model", "servers"), [("twice", "left and right"), ("clash", "mine and notes/home")]
)
def test_a_duplicate_name_is_refused_with_the_remedy(master, model, servers):
    for reply in (master.mcp(model, "tools/list"), master.try_call(model, "read_note")):
        assert reply.status_code == 502 and servers in reply.text and "prefix" in reply.text


def test_a_toolset_adds_to_a_models_own_tools_under_either_host(master, shared_fleet):
    assert (
        master.call_json("llama", "work_echo", {"a": 1}) == {"a": 1} and "llama" not in shared_fleet.loads()
    )
    assert master.call_json("llama", "S_echo", {"a": 2}) == {"a": 2}
    assert {"S_echo", "work_echo"} < set(master.tool_names("llama"))
    assert master.tool_names("own") == ["read_note", "whoami", "work_echo", "work_read_note"]


def test_children_get_the_variables_that_are_asked_for_and_no_others(master, shared_fleet):
    environment = master.call_json("env", "environment")
    assert (environment["TOKEN"], environment["PIP_INDEX_URL"]) == ("sunshine", "http://index.invalid")
    assert not {"SHOP_KEY", "DOCKER_HOST"} & environment.keys()
    assert "sunshine" not in master.try_call("env", "fail").text
    assert master.chat("lost").is_success
    assert shared_fleet.wait_for("start", model="lost")["env"]["HF_TOKEN"] == "sunshine"


def test_a_missing_toolset_is_named_in_status_and_in_the_listing(master):
    assert "Notes.mcp.json" in master.row(public_id="lost")["tool_errors"]["toolset Notes"]
    assert "Notes.mcp.json" in master.mcp("lost", "tools/list").json()["error"]["message"]


def test_models_share_one_run_of_a_toolset_on_a_node_that_has_them_all(fleet):
    files = {"dev.mcp.json": toolset(fleet.server()), "A": USES_DEV, "B": USES_DEV}
    master = fleet.master()
    fleet.node("partial", {name: files[name] for name in ("dev.mcp.json", "A")})
    for name in "xy":
        fleet.node(name, files)
    (home, _), *rest = whoami(master, "A", "B", "dev", "A")
    assert (
        home != "partial" and rest == [(home, 2), (home, 3), (home, 4)] and len(fleet.events("server")) == 1
    )
    assert [row["node_id"] for row in master.rows(tool_home=True)] == [home] * 3
    master.stop()
    master.start()
    assert whoami(master, "B", "dev") == [(home, 5), (home, 6)]
    for key in "1234":
        nodes = {node for node, _ in whoami(master, "A", "B", "dev", affinity=key)}
        assert len(nodes) == 1 and "partial" not in nodes
    master.admin("drain", node_id=home)
    assert {node for node, _ in whoami(master, "dev", "A", "B")} == {"x", "y"} - {home}


def test_an_edit_restarts_only_what_it_changes_and_moves_no_id(fleet):
    def dev(token, **steady):
        rotated = fleet.server("rotated", tools=[tool("environment")], env={"TOKEN": token})
        return toolset(fleet.server("steady", tools=[tool("whoami"), tool("echo")], **steady), rotated)

    master = fleet.master()
    nodes = {name: fleet.node(name, {"dev.mcp.json": dev("old-token"), "A": USES_DEV}) for name in "ab"}
    [(home, _)], ids = whoami(master, "A"), master.ids()
    assert master.chat("A").is_success
    nodes[home].write_model("dev.mcp.json", dev("new-token", excludeTools=["echo"]))
    until(lambda: master.call_json("A", "environment")["TOKEN"] == "new-token")
    until(
        lambda: any("differs" in row["tool_errors"].get("file", "") for row in master.rows(public_id="dev"))
    )
    assert whoami(master, "A") == [(home, 2)] and "echo" not in master.tool_names("A")
    assert (
        not is_alive(fleet.wait_for("server", token="old-token")["pid"]) and len(fleet.events("server")) == 3
    )
    (nodes[home].models / "dev.mcp.json").write_text('{"mcpServers": {')
    until(lambda: "last good settings" in (master.row(public_id="dev", node_id=home)["error"] or ""))
    assert whoami(master, "dev") == [(home, 3)] and master.ids() == ids and fleet.loads() == ["A"]


def test_a_slow_start_is_waited_for_on_one_node(fleet):
    master, files = fleet.master(), {"dev.mcp.json": toolset(fleet.server(mode="slow"))}
    for name in "ab":
        fleet.node(name, files, limits={"tool_start_timeout": 0.2})
    reply = master.mcp("dev", "tools/list")
    assert (
        reply.status_code == 503 and "still starting (S)" in reply.text and "hostler load dev" in reply.text
    )
    loading = fleet.later(master.admin, "load", model="dev")
    master.row(public_id="dev", leases=1)
    fleet.open("server")
    assert loading.result().json()["node_id"] == fleet.wait_for("server")["node"]
    assert "echo" in master.tool_names("dev") and len(fleet.events("server")) == 1


def test_npx_installs_a_package_once_and_a_server_that_then_hangs_holds_up_no_other(fleet):
    router = fleet.standalone({"one.mcp.json": toolset(fleet.npx_server("hung", "slow", mode="slow"))})
    fleet.later(router.admin, "load", model="one")
    fleet.wait_for("install")
    packages = {"code": "slow", "docs": "slow", "y": "other", "z": "other"}
    servers = [fleet.npx_server(name, package) for name, package in packages.items()]
    router.write_model("two.mcp.json", toolset(*servers))
    router.row(public_id="two")
    listing = fleet.later(router.tool_names, "two")
    fleet.wait_for("server", 2)  # y and z run, so code and docs have had time to start
    fleet.open("install")
    assert listing.result() == list(packages)
    assert [event["package"] for event in fleet.events("install")] == ["slow", "other"]
    fleet.open("server")


def test_a_handshake_does_not_wait_out_a_slow_start_and_rules_out_nothing(fleet):
    files = {"dev.mcp.json": toolset(fleet.server(mode="slow"))}
    router = fleet.standalone(files, limits={"tool_start_timeout": 100})
    assert list(router.ask("dev", "initialize")["capabilities"]) == [
        "tools",
        "prompts",
        "resources",
        "completions",
    ]
    fleet.open("server")
    assert router.tools("dev") and list(router.ask("dev", "initialize")["capabilities"]) == ["tools"]


def test_servers_start_ahead_of_any_call_and_a_mistyped_command_needs_no_start(fleet):
    typo = {"name": "typo", "definition": {"command": "npxx"}}
    router = fleet.standalone({"dev.mcp.json": toolset(fleet.server(), typo), "A": USES_DEV})
    assert "npxx is not an executable" in router.row(public_id="dev")["tool_errors"]["typo"]
    assert not fleet.events("server")
    router.admin("load", model="A").raise_for_status()
    assert len(fleet.events("server")) == 1
    router.stop()
    router.start(mcp={"prestart": True})
    fleet.wait_for("server", 2)


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_a_backend_gets_variables_and_no_server_whose_keys_it_would_ignore(fleet, host):
    (fleet.home / "work").mkdir()
    servers = (
        fleet.server(env={"TOKEN": "${SHOP_KEY}"}, cwd=str(fleet.home / "work")),
        fleet.server("off", tools=[tool("off")], disabled=True),
        fleet.server("guarded", tools=[tool("delete_note")], disabledTools=["delete_note"]),
    )
    router = fleet.standalone({"M": fleet.with_tools(*servers, host=host)}, env={"SHOP_KEY": "sunshine"})
    assert "router_mcp_host" in router.row(public_id="M")["tool_errors"]["guarded"]
    environment = router.call_json("M", "S_environment" if host == "llama" else "environment")
    assert environment["TOKEN"] == "sunshine" and all(event["token"] for event in fleet.events("server"))
    assert host == "llama" or environment["PWD"] == str(fleet.home / "work")
    assert list(json.loads((router.folder / "mcp/M/servers.json").read_text())["mcpServers"]) == ["S"]
