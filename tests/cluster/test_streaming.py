import time

import psutil
import pytest

from tests.support import wire
from tests.support.processes import until
from tests.support.router import chat_body, content, rpc_request, tokens


def test_tokens_reach_the_client_as_they_are_made_and_no_proxy_may_buffer_them(fleet):
    master, _ = fleet.cluster({"M": {}})
    with master.stream("M", "one", {"gate": "second"}, "two") as reply:
        stream = tokens(reply.iter_lines())
        assert next(stream) == "one"
        fleet.open("second")
        assert list(stream) == ["two"]
    assert reply.headers["x-accel-buffering"] == "no" and "content-encoding" not in reply.headers


@pytest.mark.parametrize("backend", ["llama_sdcpp", "kobold"])
@pytest.mark.parametrize(
    ("stream", "before"),
    [(True, []), (True, ["one"]), (False, [])],
    ids=["before the first token", "mid-stream", "not streaming"],
)
def test_a_hang_up_stops_the_backend_within_a_second_and_frees_the_lease(fleet, backend, stream, before):
    master, _ = fleet.cluster({"M": {"backend_mode": backend}})
    with wire.send(master, chat_body("M", *before, {"gate": "never"}, stream=stream)) as connection:
        fleet.wait_for("request")
        if before:
            assert wire.status(connection) == 200
    fleet.wait_for("hang_up", seconds=1)
    assert master.row(public_id="M", leases=0)
    assert master.admin("unload", model="M").status_code == 200  # which waits for the node's own lease


def test_a_request_abandoned_in_the_queue_loads_nothing(fleet):
    master, node = fleet.cluster({"A": {}, "B": {}})
    running = fleet.later(master.chat, "A", {"gate": "end"}, "done")
    fleet.wait_for("request")
    with wire.send(master, chat_body("B")):
        master.row(public_id="B", leases=1)
    until(lambda: "model=B status=499" in node.log)
    fleet.open("end")
    assert content(running.result()) == "done"
    assert content(master.chat("A")) == "a"
    assert fleet.loads() == ["A"]


@pytest.mark.parametrize(("host", "tool"), [("node", "wait"), ("llama", "S_wait")])
def test_a_hang_up_cancels_a_tool_call(fleet, host, tool):
    master, _ = fleet.cluster({"M": fleet.with_tools(host=host)})
    body, _ = rpc_request("tools/call", {"name": tool, "arguments": {"gate": "never"}})
    with wire.send(master, body, "/router/mcp?model=M", "admin"):
        fleet.wait_for("tool")
    fleet.wait_for("tool_cancelled", seconds=1)


@pytest.mark.processes
def test_a_client_that_stops_reading_holds_a_bounded_buffer_and_delays_nobody(fleet):
    master, node = fleet.cluster({"M": {}})
    content(master.chat("M"))

    def memory():
        return sum(psutil.Process(router.process.pid).memory_info().rss for router in (master, node))

    before = memory()
    with wire.send(master, chat_body("M", {"flood": 16_000}, stream=True)):  # a gigabyte
        fleet.wait_for("flooded")
        sent = None
        while sent != (sent := len(fleet.events("flooded"))):
            assert [content(master.chat("M")) for _ in range(20)] == ["a"] * 20
        assert sent < 500 and memory() - before < 30e6
    fleet.wait_for("hang_up")


def test_a_client_that_stalls_for_too_long_loses_its_lease(fleet):
    router = fleet.standalone({"M": {}}, limits={"stall_timeout": 0.3})
    with wire.send(router, chat_body("M", {"flood": 16_000}, stream=True)):
        fleet.wait_for("hang_up")
        assert router.row(public_id="M", leases=0)


def test_a_long_wait_gets_comments_and_no_text_in_the_answer(fleet):
    master, node = fleet.cluster({"M": {}}, limits={"keepalive": 0.3})
    node.behave(load_gate="loaded")
    began = time.monotonic()
    with master.stream("M", "answer") as reply:
        lines = reply.iter_lines()
        assert next(lines) == ": keepalive" and time.monotonic() - began >= 0.3
        fleet.open("loaded")
        assert list(tokens(lines)) == ["answer"]


def test_a_quick_failure_keeps_its_status_and_a_late_one_is_an_error_event(fleet):
    master, node = fleet.cluster({"M": {}, "late": {}}, limits={"keepalive": 3})
    with master.stream("M", status=400) as reply:
        assert reply.status_code == 400
    node.behave(load_gate="loaded")
    with master.stream("late", status=400) as reply:
        fleet.open("loaded")
        assert reply.status_code == 200
        assert [error["code"] for error in tokens(reply.iter_lines())] == [400]


@pytest.mark.parametrize("backend", ["llama_sdcpp", "kobold"])
def test_a_stream_cut_midway_ends_with_an_error_event(fleet, backend):
    master, _ = fleet.cluster({"M": {"backend_mode": backend}})
    with master.stream("M", "one", {"gate": "read"}, {"die": True}) as reply:
        lines = reply.iter_lines()
        assert next(tokens(lines)) == "one"
        fleet.open("read")
        rest = list(lines)
    assert [error["code"] for error in tokens(rest)] == ["backend_error"] and "data: [DONE]" not in rest


def test_inference_has_a_deadline(fleet):
    router = fleet.standalone({"M": {}}, limits={"inference_timeout": 0.5})
    router.admin("load", model="M")
    assert router.chat("M", {"gate": "never"}).status_code == 504
    fleet.wait_for("hang_up")
