"""Who may use the gRPC port, and what a node that breaks its rules can do."""

import math
import queue
from contextlib import contextmanager

import grpc
import pytest
import trustme

from hostler_common import route_pb2 as route
from hostler_common.pipes import ROUTE_VERSION, SERVICE
from tests.support.processes import until
from tests.support.router import KEYS, content


@contextmanager
def opened(master, method, token=KEYS["cluster"], options=(), **metadata):
    """A function that sends bytes, and an iterator over the answers."""
    outbox = queue.Queue()
    with grpc.insecure_channel(
        master.settings["cluster"]["bind"], [("grpc.enable_http_proxy", 0), *options]
    ) as channel:
        pairs = [("authorization", f"Bearer {token}"), *metadata.items()]
        try:
            yield (
                outbox.put,
                channel.stream_stream(f"/{SERVICE}/{method}")(iter(outbox.get, None), metadata=pairs),
            )
        finally:
            outbox.put(None)


def hello(version=ROUTE_VERSION):
    snapshot = route.Snapshot(models=[route.Model(local_id="rogue", identity="i", weights="w")])
    return route.NodeMessage(
        hello=route.Hello(route_version=version, node_id="rogue", snapshot=snapshot)
    ).SerializeToString()


@pytest.fixture(scope="module")
def master(shared_fleet):
    return shared_fleet.cluster({"M": {}})[0]


@pytest.mark.parametrize("method", ["Control", "Route"])
@pytest.mark.parametrize("token", [KEYS["admin"], KEYS["inference"], "", KEYS["cluster"].upper()])
def test_only_the_cluster_token_opens_the_node_route(master, method, token):
    with opened(master, method, token) as (_, answers), pytest.raises(grpc.RpcError) as refusal:
        next(answers)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_another_route_version_is_refused_with_a_message(master):
    with opened(master, "Control") as (send, answers):
        send(hello(ROUTE_VERSION + 1))
        assert "upgrade the older one" in route.MasterMessage.FromString(next(answers)).refusal


OK = route.Reply(status=200, content_type="application/json")
MALFORMED = {
    "not a batch": None,
    "a body with no head": {"data": b"x"},
    "more than its credit": {"reply": OK, "data": b"x" * 300_000},
    "a request of its own": {"request": route.Request()},
    "an impossible status": {"reply": route.Reply(status=7), "end": True},
    "a forged header": {"reply": route.Reply(status=200, content_type="a\r\nSet-Cookie: b"), "end": True},
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_node_that_sends_malformed_frames_harms_only_itself(master, shared_fleet, fault):
    with opened(master, "Control") as (report, messages):
        report(hello())
        session = route.MasterMessage.FromString(next(messages)).welcome.session
        with opened(master, "Route", session=session) as (send, batches):
            master.row(public_id="rogue", available=True)
            reply = shared_fleet.later(master.chat, "rogue")
            stream = route.Batch.FromString(next(batches)).frames[0].stream
            frame = MALFORMED[fault]
            send(
                route.Batch(frames=[{"stream": stream, **frame}]).SerializeToString()
                if frame
                else b"\xff" * 9
            )
            assert reply.result().status_code == 502
    assert content(master.chat("M")) == "a"
    until(lambda: master.nodes(node_id="rogue", state="down", leases=0))


def test_a_route_that_ends_during_its_first_write_is_closed_cleanly(master, shared_fleet):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with opened(master, "Control") as (report, messages):
        report(hello())
        session = route.MasterMessage.FromString(next(messages)).welcome.session
        with opened(master, "Route", options=small_window, session=session) as (send, batches):
            master.row(public_id="rogue", available=True)
            reply = shared_fleet.later(master.chat, "rogue", padding="x" * 200_000)
            until(lambda: master.nodes(node_id="rogue", leases=1))
            send(b"\xff" * 9)
            assert reply.result().status_code == 502
            shared_fleet.later(list, batches).result(10)
            assert batches.code() == grpc.StatusCode.OK
    until(lambda: master.nodes(node_id="rogue", state="down", leases=0))


def test_impossible_times_in_a_trailer_are_dropped(master, shared_fleet):
    with opened(master, "Control") as (report, messages):
        report(hello())
        welcome = route.MasterMessage.FromString(next(messages)).welcome
        with opened(master, "Route", session=welcome.session) as (send, batches):
            master.row(public_id="rogue", available=True)
            reply = shared_fleet.later(master.chat, "rogue")
            stream = route.Batch.FromString(next(batches)).frames[0].stream
            trailer = {"queue_seconds": math.nan, "load_seconds": math.inf, "ranking_seconds": -1}
            frame = {"stream": stream, "reply": OK, "data": b"{}", "end": True, "trailer": trailer}
            send(route.Batch(frames=[frame]).SerializeToString())
            request_id = reply.result().headers["x-request-id"]
    until(lambda: f"request_id={request_id} model=rogue node=rogue status=200" in master.log)
    assert master.metric("ranking_seconds_sum") == 0
    until(lambda: master.nodes(node_id="rogue", state="down"))


def test_allowed_cidrs_hold_on_both_ports_whatever_a_header_claims(fleet):
    master = fleet.master(server={"allowed_cidrs": ["10.0.0.0/8"]})
    assert master.http.get("/ping", headers={"X-Forwarded-For": "10.0.0.1"}).status_code == 403
    assert master.chat("M").status_code == 403
    node = fleet.router("a", "node").launch()
    until(lambda: "127.0.0.1 is outside the master's server.allowed_cidrs" in node.log)


def test_the_node_route_can_use_tls_and_a_node_checks_the_certificate(fleet):
    authority, pem, files = trustme.CA(), fleet.home / "master.pem", {}
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    for name, issuer in (("right", authority), ("wrong", trustme.CA())):
        files[name] = {"tls": {"ca_file": str(fleet.home / f"{name}.pem")}}
        issuer.cert_pem.write_to_path(fleet.home / f"{name}.pem")
    master = fleet.master(cluster={"tls": {"cert_file": str(pem), "key_file": str(pem)}})
    refused = [
        fleet.router("wrong", "node", cluster=files["wrong"]).launch(),
        fleet.router("plain", "node").launch(),
    ]
    fleet.node("a", {"M": {}}, cluster=files["right"])
    until(lambda: all("will keep trying" in node.log for node in refused))
    assert content(master.chat("M")) == "a" and len(master.nodes()) == 1


@pytest.mark.parametrize("section", ["server", "cluster"])
def test_a_second_master_on_a_taken_port_says_so(master, fleet, section):
    second = fleet.router(
        "second", "master", **{section: {"bind": master.settings[section]["bind"]}}
    ).launch()
    assert second.wait() == 1 and f"{section}.bind: cannot listen on" in second.log


def test_a_node_that_dials_the_http_port_is_told_to_check_it(master, fleet):
    node = fleet.router("lost", "node", cluster={"master": master.settings["server"]["bind"]}).launch()
    until(lambda: "it did not answer in gRPC; check the port" in node.log)
