"""A toolset stays with its data, and its calls never move to a copy that differs."""

import json
from functools import partial

import pytest

from tests.support.fleet import toolset
from tests.support.processes import spawned, until

AGENT = {"model_param": "", "router_toolsets": ["dev"]}


def notes(master, model="dev", **options):
    """The notes, or the message of a 503."""
    reply = master.try_call(model, "read_notes", **options)
    if reply.status_code == 503:
        return reply.json()["error"]["message"]
    return json.loads(reply.json()["result"]["content"][0]["text"])


def warnings(master):
    return " ".join(warning for row in master.rows() for warning in row["warnings"])


def stop(master, node):
    node.stop()
    until(lambda: master.nodes(node_id=node.name, state="down"))


@pytest.mark.parametrize("kind", ["a toolset", "a model's own", "on the backend", "an affinity key"])
def test_restarts_do_not_part_tools_from_their_data(fleet, kind):
    fleet.shorten(rejoin=0.5)
    server, options = fleet.notes_server(), {"affinity": "ann"} if kind == "an affinity key" else {}
    models = {
        "a model's own": {"dev": fleet.with_tools(server)},
        "on the backend": {"dev": fleet.with_tools(server, host="kobold")},
    }.get(kind, {"dev.mcp.json": toolset(server)})
    master, home = fleet.cluster(models)
    master.call("dev", "save_note", {"note": "kept"}, **options)
    for name in "bcd":
        fleet.node(name, models)
    stop(master, home)
    assert "stay on node a, which is down" in notes(master, **options)
    assert options or "tool_home_timeout (600 s)" in warnings(master)
    master.stop()
    master.start()
    until(lambda: len(master.nodes(state="up")) == 3)
    assert "stay on node a" in notes(master, **options)
    home.start()
    until(lambda: master.nodes(node_id="a", state="up"))
    assert notes(master, **options) == ["kept"] and not warnings(master)


@pytest.mark.parametrize("way", ["drain", "timeout", "command"])
def test_stateful_tools_move_by_a_drain_a_timeout_or_a_command_and_status_says_so(fleet, way):
    models = {"dev.mcp.json": toolset(fleet.notes_server()), "agent": AGENT}
    master, home = fleet.cluster(models, limits={"tool_home_timeout": 1 if way == "timeout" else 600})
    master.call("agent", "save_note", {"note": "left"})
    fleet.node("b", models)
    stop(master, home)
    if way == "drain":
        master.admin("drain", node_id="a").raise_for_status()
    if way == "command":
        assert master.admin("move-tools", model="dev", node_id="a").status_code == 404
        assert master.command("move-tools", "dev", "b") == (0, "the tool home of dev is now b\n")
    until(lambda: notes(master) == notes(master, "agent") == [])
    assert "moved from node a to b" in warnings(master) and "moved from node a" in master.command("status")[1]


@pytest.mark.parametrize("differs_in", ["the file", "a variable"])
def test_calls_never_move_to_a_copy_that_differs(fleet, differs_in):
    def start(name, database):
        value = database if differs_in == "the file" else "${DATABASE}"
        models = {"dev.mcp.json": toolset(fleet.notes_server(env={"DB": value}, stateless=True))}
        return fleet.node(name, models, env={"DATABASE": database})

    master = fleet.master(limits={"tool_home_timeout": "1ms"})
    home = start("a", "staging")
    master.call("dev", "save_note", {"note": "staging"})
    start("b", "production")
    stop(master, home)
    master.admin("drain", node_id="a").raise_for_status()
    assert "copy of them differs" in notes(master) and "copy of them differs" in warnings(master)
    start("c", "staging")
    assert notes(master) == [] and fleet.events("tool")[-1]["node"] == "c"


@pytest.mark.netns
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_url_on_loopback_is_another_server_on_another_host_unless_it_is_marked(fleet, is_marked):
    models = {"dev.mcp.json": toolset(fleet.http_server(**{"stateless": True} if is_marked else {}))}
    master, home = fleet.cluster(models)
    master.call("dev", "echo")
    renamed = ["unshare", "--uts", "sh", "-c", 'hostname elsewhere && exec "$@"', "-"]
    fleet.node("b", models, launch=partial(spawned, prefix=renamed))
    stop(master, home)
    if not is_marked:
        assert "may have data there" in master.try_call("dev", "echo").json()["error"]["message"]
        master.admin("drain", node_id="a").raise_for_status()
    assert master.try_call("dev", "echo").headers["x-hostler-node"] == "b"
    assert ("without any data" in warnings(master)) != is_marked


def test_a_url_that_cannot_be_read_harms_no_other_toolset(fleet):
    bad = {"mcpServers": {"bad": {"url": "http://[oops/mcp"}, "worse": {"url": "http://a\u2100b/"}}}
    router = fleet.standalone({"bad.mcp.json": bad, "dev.mcp.json": toolset(fleet.server())})
    assert router.try_call("dev", "echo").is_success


@pytest.mark.parametrize("server", ["url", "stateless", "with each host's own secret"])
def test_stateless_tools_move_at_once(fleet, server):
    secret = {"TOKEN": "${API_TOKEN}"} if "secret" in server else {}
    entry = fleet.http_server() if server == "url" else fleet.server(stateless=True, env=secret)
    models, master = {"dev.mcp.json": toolset(entry)}, fleet.master()
    home = fleet.node("a", models, env=secret and {"API_TOKEN": "secret-of-a"})
    master.call("dev", "echo")
    fleet.node("b", models, env=secret and {"API_TOKEN": "secret-of-b"})
    stop(master, home)
    assert master.try_call("dev", "echo").headers["x-hostler-node"] == "b" and not warnings(master)


def test_a_new_model_neither_draws_a_toolset_from_its_data_nor_gets_round_its_absence(fleet):
    dev = {"dev.mcp.json": toolset(fleet.notes_server()), "agent": AGENT}
    master, home = fleet.cluster(dev)
    master.call("dev", "save_note", {"note": "kept"})
    fleet.node("b", {**dev, "newcomer": AGENT})
    stop(master, home)
    assert "stay on node a" in notes(master, "agent")
    home.start()
    until(lambda: master.nodes(node_id="a", state="up"))
    master.call("newcomer", "read_notes")
    assert notes(master) == notes(master, "agent") == ["kept"]
