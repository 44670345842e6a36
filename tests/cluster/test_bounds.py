"""What callers and children can make a router hold."""

import json
import os
import signal
import socket
import struct
import time
from contextlib import ExitStack

import pytest

from tests.support import wire
from tests.support.fleet import tool, toolset
from tests.support.processes import Forked, until
from tests.support.router import bearer, chat_body, content, rpc_request

ONE_SLOT = {"parallelrequests": 1}
MB = 2**20


@pytest.mark.parametrize("model", [ONE_SLOT, {"backend_mode": "kobold"}, {"router_extra_args": ["-np", "1"]}])
def test_requests_beyond_the_slots_wait_on_the_node_within_its_limits(fleet, model):
    router = fleet.standalone({"M": model}, limits={"max_queue": 2})
    content(router.chat("M"))
    replies = [fleet.later(router.chat, "M", {"gate": "end"}) for _ in range(40)]
    until(lambda: sum(reply.done() for reply in replies) == 37)
    router.row(queued=2)
    fleet.wait_for("request", 2)
    assert len(fleet.events("request")) == 1 + 1
    fleet.open("end")
    assert sorted(reply.result().status_code for reply in replies) == [200] * 3 + [503] * 37


def test_koboldcpp_is_never_sent_more_than_it_can_queue(fleet):
    router = fleet.standalone({"M": {"backend_mode": "kobold"}})
    replies = [fleet.later(router.chat, "M", {"gate": "end"}, "done") for _ in range(40)]
    router.row(leases=40, loaded=True)
    fleet.open("end")
    assert {content(reply.result()) for reply in replies} == {"done"}


def test_where_slots_are_unknown_there_is_no_limit(fleet):
    router = fleet.standalone({"M": {}})
    replies = [fleet.later(router.chat, "M", {"gate": "end"}) for _ in range(20)]
    fleet.wait_for("request", 20)
    fleet.open("end")
    assert all(reply.result().is_success for reply in replies)


@pytest.mark.processes
def test_tool_calls_and_token_counts_take_no_slot_and_waiters_follow_a_lost_node(fleet):
    model = fleet.with_tools(host="llama", **ONE_SLOT)
    master, first = fleet.cluster({"M": model})
    replies = [fleet.later(master.chat, "M", {"gate": "end"}, "done") for _ in range(5)]
    master.row(queued=4)
    assert master.call_json("M", "S_whoami")["node"] == "a"
    assert master.post("/v1/messages/count_tokens", chat_body("M")).is_success
    fleet.node("b", {"M": model})
    first.stop(signal.SIGKILL)
    fleet.open("end")
    assert {content(reply.result()) for reply in replies} == {"done"}


@pytest.mark.processes
@pytest.mark.parametrize("refusal", ["queue full", "cannot load", "cannot fit", "hung up"])
def test_refused_requests_leave_no_bodies_behind(fleet, refusal):
    models = {
        "M": {"parallelrequests": 2, "router_pinned": True},
        "bad": {"router_extra_args": ["--no-flash-attn"], "router_gpus": 0},
        "big": {},
    }
    master, node = fleet.cluster(models, limits={"memory_budget_mb": 64, "max_queue": 2})
    master.admin("load", model="M").raise_for_status()
    held = [
        fleet.later(master.chat, "M", {"gate": "end"}) for _ in range(4 if refusal == "queue full" else 2)
    ]
    fleet.wait_for("request", 2)
    master.row(public_id="M", leases=len(held))
    before = [router.memory()[0] for router in (master, node)]
    name, padding = {"cannot load": "bad", "cannot fit": "big"}.get(refusal, "M"), "x" * 4 * MB
    body = json.dumps(chat_body(name, padding=padding)).encode()
    for count in range(1, 41 if refusal != "hung up" else 16):
        if refusal == "hung up":
            with wire.send(master, chat_body(name, padding=padding)):
                master.row(public_id="M", leases=3)
            until(lambda count=count: node.log.count("status=499") == count)
        else:
            reply = master.http.post("/v1/chat/completions", content=body, headers=bearer("inference"))
            assert reply.status_code in (502, 503)
    growth = [router.memory()[0] - earlier for router, earlier in zip((master, node), before, strict=True)]
    fleet.open("end")
    assert max(growth) < 24


@pytest.mark.processes
def test_connections_that_their_clients_reset_are_not_kept(fleet):
    master, _ = fleet.cluster({})
    head = wire.head("/v1/chat/completions", "wrong key", "Content-Length: 0", "Padding: " + "x" * 50_000)
    before, _ = master.memory()
    for _ in range(500):
        with wire.connect(master) as connection:
            connection.sendall(head)
            while not connection.recv(4096).endswith(b"}"):
                pass
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert master.memory()[0] - before < 8  # Their headers come to 25 MB.


@pytest.mark.processes
@pytest.mark.parametrize(
    ("role", "size"), [("cluster", MB // 4), ("cluster", 4 * MB), ("standalone", MB // 2)]
)
def test_real_growth_stays_within_one_and_a_half_budgets(fleet, role, size):
    limits, budget = {"memory_budget_mb": 64}, 64
    routers = (
        fleet.cluster({"M": {}}, limits=limits)
        if role == "cluster"
        else [fleet.standalone({"M": {}}, limits=limits)]
    )
    master = routers[0]
    routers[-1].behave(load_gate="loaded")
    master.row(public_id="M")
    before = [router.memory()[0] for router in routers]
    body = chat_body("M", padding='a "quoted" line\n' * (size // 19))
    connections = [wire.send(master, body) for _ in range(2 * budget * MB // size)]
    until(lambda: "status=503" in master.log)
    fleet.open("loaded")
    assert {wire.status(connection) for connection in connections} == {200, 503}
    for connection in connections:
        connection.close()
    growth = [router.memory()[1] - earlier for router, earlier in zip(routers, before, strict=True)]
    assert max(growth) <= 1.5 * budget


@pytest.mark.processes
@pytest.mark.parametrize(
    "arguments", [[0.5] * (6 * MB // 5), [{"a": 1}] * (6 * MB // 10)], ids=["numbers", "objects"]
)
def test_calls_to_an_http_server_stay_within_the_budget_whatever_their_shape(fleet, arguments):
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server())}, limits={"memory_budget_mb": 64})
    router.call("M", "echo")
    before, _ = router.memory()
    call = rpc_request("tools/call", {"name": "wait", "arguments": {"gate": "never", "data": arguments}})[0]
    with ExitStack() as calls:
        for _ in range(3):
            calls.enter_context(wire.send(router, call, "/router/mcp?model=M", "admin"))
        fleet.wait_for("tool", 3, name="wait")
    assert router.memory()[1] - before <= 1.5 * 64


@pytest.mark.processes
@pytest.mark.parametrize(
    ("path", "text", "count", "status"),
    [
        ("/api/chat", "🐴" + "word\n" * (14 * MB // 6), 1, 200),
        ("/v1/chat/completions", "🐴" + "word\n" * (14 * MB // 6), 1, 200),
        ("/api/chat", "word " * 200, 14_000, 200),
        ("/api/chat", "a", 300_000, 413),
    ],
    ids=["one message", "passed on", "many messages", "too many values"],
)
def test_a_large_chat_stays_within_the_budget_whatever_its_shape(fleet, path, text, count, status):
    router = fleet.standalone({"M": {"mmproj": fleet.weights("eyes")}}, limits={"memory_budget_mb": 64})
    content(router.chat("M"))
    before, _ = router.memory()
    messages = [{"role": "user", "content": text}] * count + [{"role": "user", "images": ["AAAA"]}]
    assert router.post(path, {"model": "M", "messages": messages}).status_code == status
    assert router.memory()[1] - before <= 1.5 * 64


def test_json_that_would_be_built_is_refused_past_half_a_million_values(fleet):
    router, many = fleet.standalone({"M": fleet.with_tools()}), [0] * 600_000
    for reply in (
        router.mcp("M", "tools/call", {"name": "echo", "_meta": {"a": many}}),
        router.mcp("M", "prompts/get", {"name": "a", "arguments": {"a": many}}),
        router.post("/router/mcp?model=M", many, headers=bearer("admin")),
        router.admin("tools/select", model="M", query="a", history=many),
        router.http.request("GET", "/ping", json=many),
    ):
        assert reply.status_code == 413
    assert (
        router.call("M", "whoami", {"a": many})
        and router.post("/v1/completions", {"model": "M", "prompt": many}).is_success
    )


@pytest.mark.processes
def test_an_edit_frees_the_server_that_it_replaces(fleet):
    tools = [tool(f"tool{number}", "words " * 100) for number in range(4000)]
    server, router = fleet.server(tools=[*tools, tool("environment")]), fleet.standalone()
    sizes = []
    for edit in map(str, range(12)):
        server["definition"]["env"] = {"EDIT": edit}
        router.write_model("dev.mcp.json", toolset(server))
        until(lambda edit=edit: f'EDIT\\": \\"{edit}\\"' in router.try_call("dev", "environment").text)
        sizes.append(router.memory()[0])
    assert min(sizes[-3:]) - max(sizes[2:4]) < 15, sizes


def test_a_node_keeps_to_its_own_budget(fleet):
    master = fleet.master()
    fleet.node("a", {"M": {}}, limits={"memory_budget_mb": 1})
    assert "the node is holding" in master.chat("M", padding="x" * 2 * MB).text
    assert content(master.chat("M", padding="x" * (MB // 2))) == "a"


@pytest.fixture(scope="module")
def quiet(shared_fleet):
    master, node = shared_fleet.cluster({"quiet": {}}, launch=Forked, limits={"tool_timeout": 1})
    content(master.chat("quiet"))
    return master, node


@pytest.mark.parametrize(
    "kind", ["text", "stderr", "no newline", "logs", "changes", "replies", "pings", "logs over HTTP"]
)
def test_a_flood_of_output_gets_a_bounded_share_of_memory_and_of_the_node(shared_fleet, quiet, kind):
    fleet, (master, node), model = shared_fleet, quiet, kind.replace(" ", "-")
    flood, is_http, _ = kind.partition(" over HTTP")
    node.write_model(model, fleet.with_tools(fleet.http_server(mode="events") if is_http else fleet.server()))
    until(lambda: master.try_call(model, "echo").is_success)
    before, floods = node.memory()[0], len(fleet.events("flooding"))
    call = fleet.later(master.try_call, model, "echo", {"flood": flood, "seconds": 60})
    server = fleet.wait_for("flooding", floods + 1)["pid"]
    began, cpu = time.monotonic(), node.cpu_seconds()
    assert content(master.chat("quiet")) == "a"
    assert call.result().status_code == 504
    share, growth = (node.cpu_seconds() - cpu) / (time.monotonic() - began), node.memory()[1] - before
    (node.models / f"{model}.kcpps").unlink()
    os.kill(server, signal.SIGKILL)
    assert share < 0.6 and growth < 40 and "left" not in master.log


@pytest.mark.parametrize("kind", ["text", "logs"])
def test_a_result_behind_a_flood_arrives(fleet, kind):
    router = fleet.standalone({"M": fleet.with_tools()})
    assert router.call("M", "echo", {"flood": kind, "seconds": 0.1})["content"][0]["text"] == "flooded"
