"""Nodes and masters that stop, die, pause and come back."""

import signal
import time
from collections import Counter

import psutil
import pytest

from hostler_common.rpc.multiplexer import WINDOW
from tests.support.load import steady
from tests.support.processes import suspend, until
from tests.support.relay import Relay
from tests.support.router import content, tokens

SILENCE = 3  # In most tests, a node is down after this many seconds.


def three_nodes(fleet):
    master = fleet.master()
    nodes = [fleet.node(name, {"M": fleet.with_tools(fleet.server(stateless=True))}) for name in "abc"]
    for node in nodes:
        master.admin("load", model="M", node_id=node.name)
    return master, nodes


def mixed_work(master):
    def chat(number):
        return content(
            master.chat("M", {"pause": 0.02}, str(number), messages=[{"content": str(number)}])
        ) == str(number)

    def stream(number):
        with master.stream(
            "M", "x", {"pause": 0.02}, str(number), messages=[{"content": str(number)}]
        ) as reply:
            return list(tokens(reply.iter_lines())) == ["x", str(number)] or "a stream was cut"

    def call(number):
        reply = master.try_call("M", "echo", {"tag": number, "seconds": 0.02})
        return (
            reply.json()["result"]["structuredContent"]["tag"] == number if reply.is_success else reply.text
        )

    return chat, chat, stream, stream, call, call


def test_restarting_each_node_in_turn_loses_no_request(fleet):
    master, nodes = three_nodes(fleet)
    with steady(*mixed_work(master)) as outcomes:
        for node in nodes:
            node.stop()
            outcomes.await_more()
            node.start()
            outcomes.await_more()
    assert set(outcomes) == {True}


@pytest.mark.processes
def test_killing_a_node_loses_only_what_ran_on_it_and_no_tool_call_runs_twice(fleet):
    master, nodes = three_nodes(fleet)
    home = next(node for node in nodes if node.name == master.call_json("M", "whoami")["node"])
    doomed = fleet.later(master.try_call, "M", "wait", {"gate": "never", "tag": "doomed"})
    fleet.wait_for("tool", tag="doomed")
    with steady(*mixed_work(master)) as outcomes:
        home.stop(signal.SIGKILL)
        outcomes.await_more()
    lost = [outcome for outcome in outcomes if outcome is not True]
    assert len(lost) <= 4 and all("was cut" in text or "was lost" in text for text in lost)
    assert doomed.result().status_code == 502
    assert max(Counter(event["tag"] for event in fleet.events("tool")).values()) == 1


def test_inference_moves_when_its_backend_dies_before_the_first_token(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"M": {}})
    reply = fleet.later(master.chat, "M", {"gate": "end"}, "answer")
    psutil.Process(fleet.wait_for("request")["pid"]).kill()
    fleet.wait_for("request", 2)
    fleet.open("end")
    assert content(reply.result()) == "answer"


@pytest.mark.processes
def test_a_silent_node_is_out_within_ten_seconds_and_its_requests_move(fleet):
    master, silent = fleet.cluster({"M": {}})
    content(master.chat("M"))
    fleet.node("b", {"M": {}})
    suspend(silent.process.pid)
    reply = fleet.later(master.chat, "M")
    until(lambda: master.nodes(node_id="a", state="down"), 10)
    assert content(reply.result()) == "b"
    silent.send_signal(signal.SIGCONT)
    until(lambda: master.nodes(node_id="a", state="up"))


def test_a_node_that_answers_is_kept_while_its_reports_are_delayed(fleet):
    fleet.shorten(node_silence=SILENCE)
    master = fleet.master()
    with Relay(master.settings["cluster"]["bind"]) as relay:
        fleet.node("a", {"M": {}}, cluster={"master": relay.address})
        content(master.chat("M"))
        # Reports use a node's first connection. The stream outlasts the time that a node may be silent.
        with relay.stalled(0), master.stream("M", *["token", {"pause": 0.5}] * (2 * SILENCE + 3)) as reply:
            assert list(tokens(reply.iter_lines())) == ["token"] * (2 * SILENCE + 3)
        assert "node a left" not in master.log


@pytest.mark.processes
def test_a_saturated_route_a_slow_load_and_a_paused_master_make_no_node_flap(fleet):
    fleet.shorten(node_silence=SILENCE)
    master, node = fleet.cluster({"M": {"router_gpus": 0}, "slow": {}})
    content(master.chat("M"))
    node.behave(load_gate="loaded")
    loading = fleet.later(master.chat, "slow")
    with steady(*[lambda _: master.chat("M", padding="x" * 2_000_000).status_code] * 3) as outcomes:
        suspend(master.process.pid)
        time.sleep(SILENCE + 1)  # This is the pause itself.
        master.send_signal(signal.SIGCONT)
    fleet.open("loaded")
    assert content(loading.result()) == "a" and fleet.loads() == ["M", "slow"]
    assert "left" not in master.log and outcomes[-3:] == [200] * 3


@pytest.mark.processes
def test_a_node_returns_after_every_outage_and_leaks_no_descriptor(fleet):
    master = fleet.master()
    with Relay(master.settings["cluster"]["bind"]) as relay:
        node = fleet.node("a", {"M": {}}, cluster={"master": relay.address})

        def descriptors():
            return sum(psutil.Process(router.process.pid).num_fds() for router in (master, node))

        content(master.chat("M"))
        before = descriptors()
        for cuts in range(1, 21):
            relay.cut()
            until(lambda cuts=cuts: master.log.count("node a joined") > cuts)
        until(lambda: descriptors() <= before)
        master.stop(signal.SIGKILL)
        master.start()
        assert content(master.chat("M")) == "a"
        assert [row["state"] for row in master.nodes()] == ["up"] and fleet.loads() == ["M"]


def test_a_node_may_start_before_its_master(fleet):
    master = fleet.router("master", "master")
    node = fleet.router("a", "node", {"M": {}}).launch()
    until(lambda: "will keep trying" in node.log)
    master.start()
    master.row(public_id="M")
    assert content(master.chat("M")) == "a"


@pytest.mark.processes
def test_a_duplicate_gets_a_node_id_only_after_the_limit_on_silence(fleet):
    fleet.shorten(node_silence=SILENCE)
    master = fleet.master()
    with Relay(master.settings["cluster"]["bind"]) as relay:
        first = fleet.node("a", {"M": {}}, cluster={"master": relay.address})
        other_weights = {"M": {"model_param": fleet.weights("other")}}
        duplicate = fleet.router("duplicate", "node", other_weights, cluster={"node_id": "a"}).launch()
        until(lambda: "the node ID a belongs to a live node" in duplicate.log)
        assert content(master.chat("M")) == "a"
        suspend(first.process.pid)
        paused_at = time.monotonic()
        relay.cut()  # so the master sees at once that it has left, and not that it will be back
        until(lambda: "joined the master" in duplicate.log)
        assert time.monotonic() - paused_at >= SILENCE
        until(lambda: master.ids() and content(master.chat("M")) == "duplicate")


@pytest.mark.processes
def test_a_shorter_pause_does_not_hand_a_node_id_to_a_duplicate(fleet):
    fleet.shorten(node_silence=SILENCE)
    master, first = fleet.cluster({"M": {}})
    other_weights = {"M": {"model_param": fleet.weights("other")}}
    duplicate = fleet.router("duplicate", "node", other_weights, cluster={"node_id": "a"}).launch()
    until(lambda: "belongs to a live node" in duplicate.log)
    suspend(first.process.pid)
    time.sleep(SILENCE / 2)  # This is the pause itself.
    first.send_signal(signal.SIGCONT)
    assert content(master.chat("M", {"weights": True})) == "weights.gguf"
    assert "joined the master" not in duplicate.log


@pytest.mark.processes
def test_the_connections_of_a_node_that_fell_silent_are_closed_once_it_is_back(fleet):
    fleet.shorten(node_silence=SILENCE)
    master, node = fleet.cluster({"M": {}})
    process = psutil.Process(node.process.pid)
    suspend(node.process.pid)
    until(lambda: master.nodes(state="down"))
    node.send_signal(signal.SIGCONT)
    until(lambda: master.nodes(state="up") and len(process.net_connections()) == 2)


@pytest.mark.processes
@pytest.mark.parametrize("is_stateless", [True, False])
def test_a_tool_call_whose_node_dies_before_all_of_it_was_sent_moves_or_gets_503(fleet, is_stateless):
    models = {"M": fleet.with_tools(fleet.server(stateless=is_stateless))}
    master, home = fleet.cluster(models)
    master.call("M", "echo")
    fleet.node("b", models)
    suspend(home.process.pid)
    # Larger than a stream's credit, so its end cannot leave the master while the node is paused.
    call = fleet.later(master.try_call, "M", "whoami", {"tag": "unsent", "padding": "x" * 2 * WINDOW})
    until(lambda: master.rows(node_id="a", leases=1) or call.done())
    home.stop(signal.SIGKILL)
    assert call.result().status_code == (200 if is_stateless else 503)
    assert [event["node"] for event in fleet.events("tool", tag="unsent")] == ["b"] * is_stateless


def test_a_tool_call_moves_when_the_backend_at_its_home_cannot_start(fleet):
    model = fleet.with_tools(fleet.server(stateless=True), host="llama")
    master, home = fleet.cluster({"M": model})
    master.call("M", "S_echo")
    fleet.node("b", {"M": model})
    master.admin("unload", model="M")
    home.behave(fail_start=True)
    assert master.call_json("M", "S_whoami")["node"] == "b"
    assert [row["node_id"] for row in master.rows(tool_home=True)] == ["b"]


def test_tools_whose_only_node_is_down_are_503_even_beside_a_replica_without_mcp(fleet):
    model = fleet.with_tools()
    master, with_tools = fleet.cluster({"M": model})
    fleet.node("off", {"M": {**model, "mcp_enabled": False}})
    master.call("M", "echo")
    with_tools.stop()
    until(lambda: master.nodes(node_id="a", state="down"))
    for reply in (master.mcp("M", "ping"), master.try_call("M", "echo")):
        assert reply.status_code == 503 and "node a, which is down" in reply.text
