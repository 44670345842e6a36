"""An edit restarts only the part of a model that it touches."""

from itertools import count

import pytest

from tests.support.fleet import TOOL_HOSTS, tool
from tests.support.processes import is_alive, until
from tests.support.router import content, tokens

markers = count()


def edit(master, node, settings):
    """Writes the model M, and returns once the node serves that revision."""
    node.write_model("M", settings)
    marker = f"after-edit-{next(markers)}"
    node.write_model(marker)
    master.row(local_id=marker)  # a scan that lists this file reads the other after it was written


def two_servers(fleet, token, **second):
    """`whoami` is on a server that never changes, and the rest on one that has this token."""
    return fleet.with_tools(
        fleet.server("Steady", tools=[tool("whoami")]),
        fleet.server(
            "Rotated", tools=list(map(tool, ["environment", "fail", "wait"])), env={"TOKEN": token}, **second
        ),
    )


@pytest.mark.parametrize("host", TOOL_HOSTS)
def test_a_policy_edit_keeps_the_backend_and_the_tool_servers(fleet, host):
    model, whoami = fleet.with_tools(host=host), TOOL_HOSTS[host][1] + "whoami"
    master, node = fleet.cluster({"M": model})
    content(master.chat("M"))
    master.call("M", whoami)
    policy = {"router_ttl": "1h", "router_pinned": True, "router_jinja_kwargs_precedence": "client"}
    edit(master, node, {**policy, "router_identity": "named", **model})
    assert content(master.chat("M")) == "a" and master.call_json("M", whoami)["calls"] == 2
    assert len(fleet.loads()) == 1


def test_a_new_pin_and_a_new_ttl_apply_to_the_loaded_backend(fleet):
    router = fleet.standalone({"M": {}, "other": {}})
    content(router.chat("M"))
    edit(router, router, {"router_pinned": True})
    assert "beside the pinned M" in router.chat("other").text
    edit(router, router, {"router_ttl": 0.1})
    router.row(public_id="M", state="stopped")
    assert fleet.loads() == ["M"]


@pytest.mark.parametrize(
    ("before", "change", "loads"),
    [
        ({}, {"jinja_kwargs": {"enable_thinking": False}, "comment": "read by nobody", "threads": 0}, 1),
        ({}, {"threads": 3}, 2),
        ({}, {"router_gpus": 0.5}, 2),
        ({}, {"router_extra_args": ["--mlock"]}, 2),
        # KoboldCpp is started with the whole file.
        ({"backend_mode": "kobold"}, {"jinja_kwargs": {"enable_thinking": False}}, 2),
        ({"backend_mode": "kobold"}, {"unknown_to_us": 7}, 2),
    ],
)
def test_the_backend_restarts_only_for_an_edit_to_what_it_is_started_with(fleet, before, change, loads):
    model = fleet.with_tools(**before)
    router = fleet.standalone({"M": model})
    content(router.chat("M"))
    router.call("M", "whoami")
    edit(router, router, model | change)
    content(router.chat("M", tag="after"))
    assert len(fleet.loads()) == loads and router.call_json("M", "whoami")["calls"] == 2
    assert ("enable_thinking" in fleet.wait_for("request", tag="after")["raw"]) == ("jinja_kwargs" in change)


def test_replacing_the_weights_under_the_same_path_restarts_the_backend(fleet):
    router = fleet.standalone({"M": {}})
    content(router.chat("M"))
    (fleet.home / "weights.gguf").write_text("GGUF retrained")
    edit(router, router, {})
    assert content(router.chat("M")) == "solo" and fleet.loads() == ["M", "M"]


def test_rotating_a_tools_token_restarts_that_server_alone(fleet):
    master, node = fleet.cluster({"M": two_servers(fleet, "old-token")})
    assert master.call_json("M", "whoami")["calls"] == 1
    running = fleet.later(master.call_json, "M", "wait", {"gate": "end"})
    old = fleet.wait_for("tool", name="wait")["pid"]
    with master.stream("M", "one", {"gate": "end"}, "two") as reply:
        edit(master, node, two_servers(fleet, "new-token"))
        assert master.call_json("M", "environment")["TOKEN"] == "new-token"
        assert content(master.chat("M")) == "a" and is_alive(old)
        fleet.open("end")
        assert list(tokens(reply.iter_lines())) == ["one", "two"] and running.result() == {"gate": "end"}
    until(lambda: not is_alive(old))
    assert "[redacted]" in master.call("M", "fail")["content"][0]["text"]
    assert master.call_json("M", "whoami")["calls"] == 2
    assert fleet.loads() == ["M"] and len(fleet.events("server")) == 3 and master.ids()["a/M"] == "M"


def test_an_idle_server_is_gone_before_its_replacement_starts_and_holds_up_no_other(fleet):
    router = fleet.standalone({"M": two_servers(fleet, "old-token")}, limits={"tool_start_timeout": 100})
    router.call("M", "whoami")
    edit(router, router, two_servers(fleet, "new-token", mode="slow"))
    fleet.wait_for("server", token="new-token")
    assert not is_alive(fleet.wait_for("server", token="old-token")["pid"])
    waiting = fleet.later(router.call_json, "M", "environment")
    router.row(public_id="M", leases=1)
    assert router.call_json("M", "whoami")["calls"] == 2 and not waiting.done()
    fleet.open("server")
    assert waiting.result()["TOKEN"] == "new-token"


def test_servers_come_and_go_and_mcp_turns_off_while_the_backend_stays(fleet):
    first, second = (fleet.server(name, tools=[tool(name)]) for name in ("first", "second"))
    router = fleet.standalone({"M": {**fleet.with_tools(), "mcp_servers": []}})
    assert content(router.chat("M")) == "solo" and router.tools("M") == []
    for servers in ([first], [second, first], [second]):
        edit(router, router, fleet.with_tools(*servers))
        assert router.tool_names("M") == sorted(server["name"] for server in servers)
    assert len(fleet.events("server")) == 2
    edit(router, router, fleet.with_tools(second, mcp_enabled=False))
    until(lambda: fleet.survivors() == [fleet.wait_for("start")["pid"]])
    assert content(router.chat("M")) == "solo" and fleet.loads() == ["M"]


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_editing_a_server_that_the_backend_hosts_restarts_the_backend(fleet, host):
    def model(token):
        return fleet.with_tools(fleet.server(env={"TOKEN": token}), host=host)

    router, name = fleet.standalone({"M": model("old-token")}), TOOL_HOSTS[host][1] + "environment"
    assert router.call_json("M", name)["TOKEN"] == "old-token"
    edit(router, router, model("new-token"))
    assert router.call_json("M", name)["TOKEN"] == "new-token" and len(fleet.loads()) == 2


def test_a_load_goes_on_through_a_tool_edit_and_serves_those_who_waited(fleet):
    router = fleet.standalone({"M": two_servers(fleet, "old-token")})
    router.behave(load_gate="loaded")
    waiting = fleet.later(router.chat, "M")
    fleet.wait_for("start")
    edit(router, router, two_servers(fleet, "new-token"))
    fleet.open("loaded")
    assert content(waiting.result()) == "solo" and fleet.loads() == ["M"]
    assert not fleet.events("server")  # they still start at first use
