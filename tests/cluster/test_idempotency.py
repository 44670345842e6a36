"""A request with an Idempotency-Key runs once, and an MCP client can cancel its own call."""

import json
import signal

import pytest

from tests.support import wire
from tests.support.processes import until
from tests.support.router import bearer, rpc_request, write_atomically

WAIT = {"gate": "end", "tag": "order"}


def once(key="k1"):
    return {"Idempotency-Key": key}


@pytest.fixture(params=["one master", "two masters"])
def masters(request, fleet):
    if request.param == "one master":
        masters = [fleet.master()] * 2
    else:
        store = {"store_url": request.getfixturevalue("postgres").url}
        masters = [fleet.master(name, cluster=store) for name in ("m1", "m2")]
    fleet.node("a", {"M": fleet.with_tools()})
    return masters


def test_a_call_whose_connection_is_cut_runs_once_and_its_repeat_gets_the_result(fleet, masters):
    one, two = masters
    data = json.dumps(
        rpc_request("tools/call", {"name": "wait", "arguments": WAIT})[0], separators=",:"
    ).encode()
    with wire.connect(one) as cut:
        cut.sendall(
            wire.head("/router/mcp?model=M", "admin", "Idempotency-Key: k1", f"Content-Length: {len(data)}")
            + data
        )
        fleet.wait_for("tool", tag="order")
    repeat = fleet.later(two.try_call, "M", "wait", WAIT, id=7, headers=once())
    assert two.try_call("M", "wait", {"gate": "other"}, headers=once()).status_code == 422
    fleet.open("end")
    assert repeat.result().json()["id"] == 7 and repeat.result().json()["result"]["structuredContent"] == WAIT
    assert one.call_json("M", "wait", WAIT, headers=once('"k1"')) == WAIT
    assert len(fleet.events("tool", tag="order")) == 1 and not fleet.events("tool_cancelled")
    one.call("M", "wait", WAIT, headers=once(), key=one.add_key("ann"))
    one.call("M", "wait", WAIT, headers=once("k2"))
    assert len(fleet.events("tool", tag="order")) == 3


def test_a_new_keys_secret_is_repeated_and_is_not_in_the_store(fleet, masters):
    headers, body = bearer("admin") | once(), {"name": "ann", "allow": "inference"}
    adding = [fleet.later(master.post, "/router/v1/keys", body, headers=headers) for master in masters * 2]
    (secret,) = {reply.result().json()["key"] for reply in adding}
    assert {reply.result().headers["cache-control"] for reply in adding} == {"no-store"}
    until(lambda: masters[1].chat("M", key=secret).is_success)
    assert masters[0].post("/router/v1/keys", {**body, "name": "bob"}, headers=headers).status_code == 422
    assert not any(secret.encode() in file.read_bytes() for file in fleet.home.rglob("hostler.db"))


def test_a_call_is_run_again_only_if_it_cannot_have_run(fleet):
    master, _ = fleet.cluster({"M": fleet.with_tools()})
    master.admin("drain", node_id="a")
    assert master.try_call("M", "crash", headers=once()).status_code == 503
    master.admin("resume", node_id="a")
    assert [master.try_call("M", "crash", headers=once()).status_code for _ in range(2)] == [502, 409]
    assert len(fleet.events("tool")) == 1
    assert master.try_call("M", "echo", headers=once("x" * 256)).status_code == 400


def test_each_call_of_a_batch_runs_once(fleet):
    router = fleet.standalone({"M": fleet.with_tools()})
    batch = [rpc_request("tools/call", {"name": "whoami"})[0]] * 2
    replies = [
        router.post("/router/mcp?model=M", batch, headers=bearer("admin") | once()).text for _ in range(2)
    ]
    assert replies[0] == replies[1] and len(fleet.events("tool")) == 2


def test_without_the_store_a_call_with_a_key_does_not_run_and_an_admin_can_still_load(fleet):
    router = fleet.standalone({"M": fleet.with_tools()})
    router.call("M", "echo")
    write_atomically(router.folder / "router-store/hostler.db", "not a database" * 100)
    assert router.try_call("M", "echo", headers=once()).status_code == 503 and len(fleet.events("tool")) == 1
    assert router.post("/router/v1/load", {"model": "M"}, headers=bearer("admin") | once()).is_success


@pytest.mark.processes
def test_a_call_whose_master_was_killed_is_not_run_again(fleet):
    master, _ = fleet.cluster({"M": fleet.with_tools()})
    fleet.later(master.try_call, "M", "wait", WAIT, headers=once())
    fleet.wait_for("tool")
    master.stop(signal.SIGKILL)
    repeat = master.start().try_call("M", "wait", WAIT, headers=once())
    assert repeat.status_code == 409 and "may have run" in repeat.text and len(fleet.events("tool")) == 1


def cancel(master, request_id, key="admin", **query):
    message = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request_id}}
    reply = master.post("/router/mcp", message, params={"model": "M", **query}, headers=bearer(key))
    assert reply.status_code == 202


@pytest.mark.parametrize("query", [{}, {"affinity": "ann"}])
def test_a_legacy_client_cancels_its_own_call_through_any_master(fleet, masters, query):
    one, two = masters
    other = two.add_key("bob")
    call = fleet.later(one.try_call, "M", "wait", {"gate": "never"}, id=5, **query)
    fleet.wait_for("tool")
    until(lambda: query or two.rows(tool_home=True))
    for request_id, key in ((5, other), ("5", "admin"), (6, "admin")):
        cancel(two, request_id, key, **query)
    assert one.rows(leases=1)
    cancel(two, 5, **query)
    fleet.wait_for("tool_cancelled")
    assert (call.result().status_code, call.result().json()["error"]["code"]) == (200, -32800)


def test_of_two_calls_with_one_key_and_one_id_neither_is_cancelled(fleet):
    router = fleet.standalone({"M": fleet.with_tools()})
    calls = [fleet.later(router.call_json, "M", "wait", WAIT) for _ in range(2)]
    fleet.wait_for("tool", 2)
    cancel(router, 1)
    fleet.open("end")
    assert [call.result() for call in calls] == [WAIT] * 2
