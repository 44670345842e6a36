"""The two promises, against each release: its programs and nodes keep working, and its store opens whole."""

import subprocess
import sys

import pytest
import trustme

from tests.support.fleet import tool, toolset
from tests.support.ollama import objects
from tests.support.processes import Forked, until
from tests.support.release import CHECKOUT
from tests.support.router import bearer, content, tokens


def models(fleet):
    """Between them, they use every part of an identity, each tool host, and both backends."""
    servers = fleet.server("Z", env={"TOKEN": "secret"}), fleet.server("A", tools=[tool("weather")])
    rich = {"contextsize": 512, "jinja_kwargs": {"a": 1}, "lora": [fleet.weights("lora")], "router_gpus": 0}
    return {
        "plain": {"router_gpus": 0},
        "node": fleet.with_tools(*servers, **rich),
        "llama": fleet.with_tools(*servers, host="llama", jinjatemplate=fleet.weights("template"), **rich),
        "kobold": fleet.with_tools(*servers, host="kobold", chatcompletionsadapter="Alpaca", **rich),
        "named": {"router_identity": "one"},
        "tools": fleet.with_tools(model_param=None),
    }


def assert_serves_everything(master, node):
    assert content(master.chat("plain")) == content(master.chat("kobold")) == node
    with master.stream("llama", "one", "two") as reply:
        assert list(tokens(reply.iter_lines())) == ["one", "two"]
    for model, name in (("node", "whoami"), ("llama", "Z_whoami"), ("kobold", "whoami"), ("tools", "whoami")):
        assert master.call_json(model, name)["node"] == node
    assert master.admin("tools/select", model="node", query="weather").json() == {"tools": [tool("weather")]}
    assert master.metric("ranking_seconds_count", node=node) == 1
    assert master.chat("tools").json()["error"]["code"] == "route_not_supported"
    assert master.get("/router/v1/logs", model="kobold", node_id=node).json()["data"][0]["lines"]
    assert master.admin("unload", node_id=node).is_success


@pytest.mark.parametrize("master_is", ["released", "new"])
def test_released_and_new_nodes_serve_as_the_same_models_under_either_master(fleet, release, master_is):
    master = fleet.master(launch=release.launch if master_is == "released" else None)
    # A release waits in vain for the log of a frozen KoboldCpp.
    fleet.node("released", models(fleet), launch=release.launch).behave(from_source=True)
    new = fleet.node("new", models(fleet))
    assert master.ids() == {f"{node}/{name}": name for node in ("released", "new") for name in models(fleet)}
    new.write_model(
        "dev.mcp.json", toolset(fleet.server("ask", tools=[tool("ask", asks={"a": {}})], mode="modern"))
    )
    asked = until(lambda: master.try_call("dev", "ask", modern=True).json().get("result"))
    assert asked["isError"] if master_is == "released" else asked["resultType"] == "input_required"
    features = {row["node_id"]: row.get("features") for row in master.nodes()}
    assert features == (
        {
            "released": [],
            "new": [
                "declarations",
                "learning",
                "mcp_methods",
                "ollama",
                "reload",
                "tool_patterns",
                "toolsets",
                "trailer",
            ],
        }
        if master_is == "new"
        else dict.fromkeys(features)
    )
    if master_is == "new":
        sites = master.declare("declared", weights=fleet.weights("w")).json()["nodes"]
        assert "its release takes no declarations" in sites[1]["error"]
    for serving, drained in (("released", "new"), ("new", "released")):
        master.admin("resume", node_id=serving)
        master.admin("drain", node_id=drained)
        assert_serves_everything(master, serving)


@pytest.mark.parametrize("released", ["master", "node"])
def test_failures_move_requests_between_a_release_and_this_one(fleet, release, released):
    master = fleet.master(launch=release.launch if released == "master" else None)
    failing = fleet.node("a", {"M": {}}, launch=release.launch if released == "node" else None)
    fleet.node("b", {"M": {}})
    for behaviour in ({"fail_start": True}, {"status": 503}):
        failing.behave(**behaviour)
        master.admin("unload", node_id="b")
        until(lambda: content(master.chat("M")) == "b" and fleet.events("start", node="a"))
    failing.behave()
    assert master.chat("M", {"die": True}).status_code == 502
    assert master.chat("M").is_success


def test_a_releases_store_opens_whole_and_the_release_still_opens_it_afterwards(fleet, release):
    def decisions():
        until(lambda: len(master.nodes(available=True)) == 2 and master.nodes(state="drained"))
        keys = ("node_id", "local_id", "public_id", "aliases", "disabled", "tool_home")
        return [{key: row[key] for key in keys} for row in master.rows()]

    def restart_as(launcher):
        master.stop()
        master.launcher = launcher
        master.start()

    master = fleet.master(launch=release.launch)
    b = fleet.node("b", {"edited": {}, "twin": {}, "T": fleet.with_tools(), "off": {}})
    master.call("T", "whoami")
    a = fleet.node("a", {"edited": {}, "twin": {"contextsize": 1}, "T": fleet.with_tools()})
    fleet.node("drained")
    for node, public_id in ((a, "edited-2"), (b, "edited")):
        node.write_model("edited", {"contextsize": 2})
        master.row(node_id="a", local_id="edited", public_id=public_id)
    master.admin("disable", model="off")
    master.admin("drain", node_id="drained")
    before = decisions()
    assert master.rows(aliases=["edited-2"]) and master.rows(public_id="twin-2", node_id="a")
    assert master.rows(disabled=True) and master.rows(tool_home=True, node_id="b")

    restart_as(Forked)
    assert decisions() == before and master.call_json("T", "whoami")["calls"] == 2
    master.admin("disable", model="twin")
    after = decisions()
    restart_as(release.launch)
    assert decisions() == after != before


def test_a_released_master_and_a_new_one_share_a_postgresql_store(release, postgres, fleet):
    store = {"store_url": postgres.url}
    released = fleet.master("released", launch=release.launch, cluster=store)
    fleet.node("a", {"M": fleet.with_tools(), "off": {}})
    released.admin("disable", model="off")
    new = fleet.master("new", cluster=store)
    fleet.node("b", {"M": {"contextsize": 1}, "T": fleet.with_tools()})
    until(lambda: new.ids() == {"b/M": "M-2", "b/T": "T"})
    assert new.chat("off").status_code == 404
    assert [master.call_json("T", "whoami")["calls"] for master in (new, released)] == [1, 2]
    new.admin("enable", model="off")
    until(lambda: released.chat("off").is_success)


def test_a_store_opens_whole_although_the_release_ignored_the_schema_in_its_url(release, postgres, fleet):
    postgres.query("CREATE SCHEMA ours")
    store = {"store_url": f"{postgres.url}?options=-c+search_path%3Dours"}
    master = fleet.master(launch=release.launch, cluster=store)
    fleet.node("a", {"M": {}})
    master.admin("disable", model="M").raise_for_status()
    master.stop()
    master.launcher = Forked
    master.start().row(public_id="M", disabled=True)
    master.admin("enable", model="M").raise_for_status()
    master.stop()
    master.start().row(public_id="M", available=True)


def test_a_released_master_damages_no_key_and_no_usage(release, postgres, fleet):
    store = {"store_url": postgres.url}
    first, second = (fleet.master(name, cluster=store) for name in ("first", "second"))
    key, revoked = first.add_key("ann", models=["M"]), first.add_key("bob")
    first.revoke("bob")
    released = fleet.master("released", launch=release.launch, cluster=store)
    fleet.node("a", {"M": {}, "other": {}})
    until(lambda: second.get("/v1/models", key).is_success)
    assert [master.chat("M", key=key).status_code for master in (first, second, released)] == [200, 200, 401]
    for verb in ("disable", "enable"):
        assert released.admin(verb, model="other").is_success and released.chat("M").is_success
    for master in (released, first, second):
        master.stop()
    first.start()
    assert (
        first.used("ann") == (2, 14, 2, 0)
        and first.chat("M", key=revoked).json()["error"]["code"] == "key_revoked"
    )
    assert [first.chat(model, key=key).status_code for model in ("M", "other")] == [200, 404]


def test_a_released_node_is_metered_and_never_serves_tools_to_a_restricted_key(fleet, release):
    master, model = fleet.master(), {"M": fleet.with_tools()}
    fleet.node("released", model, launch=release.launch)
    key = master.add_key("ann", models=["M"], tools=["echo"])
    assert master.chat("M", "a", "b", key=key, stream=True).is_success
    until(lambda: master.used("ann") == (1, 7, 2, 0))

    def attempts():
        return [
            master.mcp("M", "tools/list", key=key),
            master.try_call("M", "whoami", key=key),
            master.try_call("M", "whoami", key=key, affinity="x"),
            master.post("/router/v1/tools/select", {"model": "M", "query": "x"}, headers=bearer(key)),
        ]

    assert all(reply.status_code == 503 and "upgrade" in reply.text for reply in attempts())
    assert master.call_json("M", "whoami")["calls"] == 1
    assert master.admin("reload").json()["nodes"][0]["skipped"]
    fleet.node("new", model)
    master.admin("drain", node_id="released", wait=True).raise_for_status()
    assert master.tool_names("M", key=key) == ["echo"]


def test_a_released_node_ranks_under_a_master_that_learns_and_feedback_names_it(fleet, release):
    master = fleet.master(ranking={"learn": True})
    fleet.node("old", {"M": fleet.with_tools()}, launch=release.launch)
    assert master.search("M", "echo") == ["echo"] and not master.call("M", "echo").get("isError")
    reply = master.admin("tools/feedback", model="M", query="parrot", tools=["echo"])
    assert reply.status_code == 503 and "upgrade that node" in reply.text and master.listed("learning") == []


def test_a_released_node_relays_ollamas_api_to_kobold_until_a_node_can_translate(fleet, release):
    def chat(model, *script):
        return master.post("/api/chat", {"model": model, "messages": [{"role": "user"}], "script": script})

    master, models = fleet.master(limits={"keepalive": 0.1}), {"K": {"backend_mode": "kobold"}, "L": {}}
    fleet.node("released", models, launch=release.launch)
    assert [line["done"] for line in objects(chat("K:latest", {"pause": 0.3}, "a"))] == [False, True]
    assert "upgrade that node" in chat("L").json()["error"]
    assert master.post("/api/show", {"model": "L"}).json()["capabilities"] == ["completion"]
    fleet.node("new", models)
    assert [objects(chat(model, "new"))[0]["message"]["content"] for model in models] == ["new", "new"]


def test_a_released_node_never_runs_a_tool_that_its_file_hides(fleet, release):
    asking = fleet.server(tools=[tool("ask", asks={"a": {}})], mode="modern")
    master, hiding = fleet.master(), {"M": fleet.with_tools(fleet.server(excludeTools=["echo"]))}
    fleet.node("released", {**hiding, "old": fleet.with_tools(asking)}, launch=release.launch)
    assert master.call_json("M", "whoami")["node"] == "released"
    assert list(master.ask("old", "initialize")["capabilities"]) == ["tools"]
    assert master.mcp("old", "prompts/list").json()["error"]["code"] == -32601
    assert "upgrade that node" in master.call("old", "ask", modern=True)["content"][0]["text"]
    fleet.node("new", hiding)
    assert master.ids()["new/M"] == "M" and "error" in master.try_call("M", "echo").json()
    master.admin("drain", node_id="new")
    assert "upgrade" in master.try_call("M", "echo").text and not fleet.events("tool", name="echo")


def test_every_route_and_field_of_a_release_is_still_there(fleet, release):
    def described(master):
        schema = master.get("/openapi.json").json()
        routes = {(path, method) for path, methods in schema["paths"].items() for method in methods}
        kinds = schema["components"]["schemas"].items()
        return routes | {(name, field) for name, kind in kinds for field in kind.get("properties", ())}

    released = described(fleet.master("released", launch=release.launch))
    assert len(released) > 70 and released - described(fleet.master("new")) == set()


def test_every_function_flag_key_and_code_of_a_release_is_still_there(release):
    script = CHECKOUT / "tests/support/surface.py"
    released = set(release.python(script).splitlines())
    present = set(subprocess.check_output([sys.executable, script], text=True).splitlines())
    assert {line.split()[0] for line in released} == {
        "library",
        "command",
        "config",
        "grpc",
        "error",
        "logger",
    }
    assert released - present == set()


@pytest.mark.parametrize("master_is", ["released", "new"])
def test_large_bodies_cross_a_tls_route_between_releases(fleet, release, master_is):
    authority, pem, ca_file = trustme.CA(), str(fleet.home / "master.pem"), str(fleet.home / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca_file)
    of_master, of_node = (release.launch, None) if master_is == "released" else (None, release.launch)
    master = fleet.master(launch=of_master, cluster={"tls": {"cert_file": pem, "key_file": pem}})
    fleet.node("a", {"M": {}}, launch=of_node, cluster={"tls": {"ca_file": ca_file}})
    assert len(content(master.chat("M", {"flood": 150}, padding="x" * 10_000_000))) == 150 * 65536
