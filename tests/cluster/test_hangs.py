"""Backends, tool servers and clients that stop without ending."""

import os
import signal
import socket
import time

import pytest

from tests.support import wire
from tests.support.processes import is_alive, suspend, until
from tests.support.router import chat_body, content, tokens

QUICK = {"probe_timeout": 1.5}


def freeze(event):
    suspend(event["pid"])
    return event["pid"]


def test_a_frozen_backend_is_out_within_ten_seconds_its_requests_move_and_it_returns(fleet):
    master, _ = fleet.replicas("ab", {"M": {"parallelrequests": 1}}, load="M")
    master.admin("drain", node_id="b")
    with master.stream("M", "one", {"gate": "end"}, "two") as begun:
        frozen = freeze(fleet.wait_for("start", node="a"))
        unanswered = [fleet.later(master.chat, "M") for _ in range(3)]  # one in the backend, two on the node
        master.row(node_id="a", leases=4)
        master.admin("resume", node_id="b")
        row = until(lambda: master.rows(state="unresponsive"), 10)[0]
        assert row["node_id"] == "a" and "stopped answering" in row["error"]
        assert [content(reply.result()) for reply in unanswered] == ["b"] * 3
        assert {content(master.chat("M", messages=[{"content": str(number)}])) for number in range(6)} == {
            "b"
        }
        os.kill(frozen, signal.SIGCONT)
        fleet.open("end")
        assert list(tokens(begun.iter_lines())) == ["one", "two"]
    master.row(node_id="a", state="ready", error=None)
    until(lambda: content(master.chat("M", messages=[{"content": str(time.time())}])) == "a")
    assert fleet.loads() == ["M", "M"]


@pytest.mark.parametrize("backend", ["llama_sdcpp", "kobold"])
def test_a_backend_that_stays_frozen_gives_its_callers_the_cause_and_is_restarted(fleet, backend):
    router = fleet.standalone({"M": {"backend_mode": backend}}, limits={**QUICK, "hang_timeout": 4.5})
    content(router.chat("M"))
    frozen = freeze(fleet.wait_for("start"))
    replies = [router.chat("M"), router.chat("M")]
    assert [(reply.status_code, "stopped answering" in reply.text) for reply in replies] == [
        (502, True),
        (503, True),
    ]
    fleet.wait_for("start", 2)  # though nobody has asked for it
    assert not is_alive(frozen) and content(router.chat("M")) == "solo"


@pytest.mark.processes
def test_a_slow_prompt_is_no_hang_and_nor_is_a_pause_of_the_node(fleet):
    master, node = fleet.cluster({"M": {}}, limits=QUICK)
    reply = fleet.later(master.chat, "M", {"pause": 7}, "done")
    backend = freeze(fleet.wait_for("request"))
    suspend(node.process.pid)
    time.sleep(3)  # the pause itself, as when the whole host is suspended
    node.send_signal(signal.SIGCONT)
    os.kill(backend, signal.SIGCONT)
    assert content(reply.result()) == "done" and "stopped answering" not in node.log


def test_a_tool_call_on_a_frozen_backend_runs_once_and_later_calls_move(fleet):
    model = fleet.with_tools(fleet.server(stateless=True), host="llama")
    master, _ = fleet.replicas("ab", {"M": model}, load="M", limits=QUICK)
    call = fleet.later(master.call_json, "M", "S_wait", {"gate": "end"})
    home = fleet.wait_for("tool")["node"]
    frozen = freeze(fleet.wait_for("start", node=home))
    master.row(state="unresponsive")
    assert master.call_json("M", "S_whoami")["node"] != home
    os.kill(frozen, signal.SIGCONT)
    fleet.open("end")
    assert call.result() == {"gate": "end"} and len(fleet.events("tool", name="wait")) == 1


@pytest.mark.processes
def test_a_server_that_stops_reading_gets_a_bounded_buffer_is_reported_and_is_restarted(fleet):
    limits = {"tool_timeout": 0.1, "probe_timeout": 2, "max_control_body_mb": 2}
    master, node = fleet.cluster({"M": fleet.with_tools()}, limits=limits)
    until(lambda: master.try_call("M", "echo").is_success)
    before, _ = node.memory()
    frozen = freeze(fleet.wait_for("server"))
    # The report lasts only until the restart, which may come before the last of these calls.
    reported = fleet.later(until, lambda: master.rows()[0]["tool_errors"])
    replies = [master.try_call("M", "echo", {"padding": "x" * 1_900_000}) for _ in range(40)]
    assert [reply.status_code for reply in replies[:4]] == [504] * 3 + [503]
    assert "yet to read" in replies[3].text
    assert node.memory()[1] - before < 30
    assert "stopped answering" in reported.result()["S"]
    until(lambda: master.try_call("M", "echo").is_success)
    assert not is_alive(frozen) and len(fleet.events("server")) == 2 and not master.rows()[0]["tool_errors"]


def test_a_frozen_http_server_is_reported_and_used_again_when_it_wakes(fleet):
    model = fleet.with_tools(fleet.http_server(mode="sessions"))
    router = fleet.standalone({"M": model}, limits={"tool_timeout": 1, "probe_timeout": 0.5})
    until(lambda: router.try_call("M", "echo").is_success)
    frozen = freeze(fleet.wait_for("server"))
    assert not router.try_call("M", "echo").is_success
    until(lambda: "is being restarted" in router.rows()[0]["tool_errors"].get("H", ""))
    os.kill(frozen, signal.SIGCONT)
    until(lambda: router.try_call("M", "echo").is_success)


def test_a_server_with_one_thread_is_not_restarted_during_a_long_call(fleet):
    model = fleet.with_tools(fleet.server(mode="serial"))
    router = fleet.standalone({"M": model}, limits={"probe_timeout": 0.25, "hang_timeout": 1})
    assert router.call_json("M", "echo", {"seconds": 4}) == {"seconds": 4}
    router.row(tool_errors={})
    assert len(fleet.events("server")) == 1 and "stopped answering" in router.log


def test_a_server_that_the_backend_hosts_is_restarted_after_two_timeouts_in_a_row(fleet):
    router = fleet.standalone({"M": fleet.with_tools(host="llama")}, limits={"tool_timeout": 1})
    for _ in range(2):
        slow = [fleet.later(router.try_call, "M", "S_wait", {"gate": "never"}) for _ in range(2)]
        assert [call.result().status_code for call in slow] == [504] * 2
        assert "S_wait did not answer" in until(lambda: router.rows()[0]["tool_errors"])["last call"]
        frozen = router.call_json("M", "S_whoami")["pid"]
        router.row(tool_errors={})
    assert fleet.loads() == ["M"]
    suspend(frozen)
    assert [router.try_call("M", "S_echo").status_code for _ in range(2)] == [504] * 2
    assert router.call_json("M", "S_whoami")["calls"] == 1 and not is_alive(frozen)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_loses_its_socket_and_does_not_hold_up_a_stop(fleet, stream):
    router = fleet.standalone({"M": {}}, limits={"stall_timeout": 0.5, "drain_timeout": 600})
    with wire.send(router, chat_body("M", {"flood": 400}, stream=stream)) as connection:
        connection.recv(1, socket.MSG_PEEK)
        router.stop()
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 20):
                pass


def test_a_client_that_reads_slowly_keeps_its_socket(fleet):
    router = fleet.standalone({"M": {}}, limits={"stall_timeout": 1})
    with router.stream("M", {"flood": 300}) as reply:
        count = 0
        for _ in tokens(reply.iter_lines()):
            count += 1
            time.sleep(0.01)  # the slow reading itself
    assert count == 300
