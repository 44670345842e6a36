"""Who may use the gRPC port, and what a node that breaks its rules can do."""

import math
import queue
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
import trustme

from hostler_common.rpc import route_pb2 as route
from hostler_common.rpc.grpc_pipe import SERVICE
from hostler_common.rpc.pipes import ROUTE_VERSION
from hostler_common.rpc.token_authority import NO_TOKEN, authority_of
from hostler_common.sizes import MB
from hostler_node.snapshot import within_limit
from tests.support.processes import until
from tests.support.relay import Relay
from tests.support.router import KEYS, content, tokens


@contextmanager
def opened(master, method, token=KEYS["cluster"], options=(), **metadata):
    """A function that sends bytes, and an iterator over the answers."""
    outbox = queue.Queue()
    name, authority = authority_of(KEYS["cluster"])
    options = [("grpc.enable_http_proxy", 0), ("grpc.default_authority", name), *options]
    credentials = grpc.ssl_channel_credentials(authority.pem)
    with grpc.secure_channel(master.settings["cluster"]["bind"], credentials, options) as channel:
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


@pytest.mark.parametrize(("difference", "older"), [(1, "master"), (-1, "node")])
def test_another_route_version_is_refused_and_told_which_side_to_upgrade(master, difference, older):
    with opened(master, "Control") as (send, answers):
        send(hello(ROUTE_VERSION + difference))
        assert route.MasterMessage.FromString(next(answers)).refusal.endswith(f"upgrade the {older}")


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
    refused = fleet.router("wrong", "node", cluster=files["wrong"]).launch()
    fleet.node("a", {"M": {}}, cluster=files["right"])
    fleet.node("by-token")
    until(lambda: "its certificate is not trusted" in refused.log)
    assert content(master.chat("M")) == "a" and len(master.nodes()) == 2


def test_a_master_refuses_a_ca_file_that_it_would_not_enforce(fleet):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(fleet.home / "m.pem")
    tls = dict.fromkeys(("cert_file", "key_file", "ca_file"), str(fleet.home / "m.pem"))
    master = fleet.router("master", "master", cluster={"tls": tls}).launch()
    assert master.wait() == 1 and "cluster.tls.ca_file: a master knows nodes by cluster.token" in master.log


def test_a_relay_sees_no_token_prompt_or_reply(fleet):
    master = fleet.master()
    with Relay(master.settings["cluster"]["bind"]) as relay:
        fleet.node("a", {"private-model": {}}, cluster={"master": relay.address})
        assert content(master.chat("private-model", "words-of-a-prompt")) == "words-of-a-prompt"
    assert len(relay.carried) > 1000
    for secret in (KEYS["cluster"], "words-of-a-prompt", "private-model", "NodeRoute"):
        assert secret.encode() not in relay.carried


def test_a_server_without_the_token_is_never_sent_it(fleet):
    heard = []

    def listen(requests, context):
        heard.append(dict(context.invocation_metadata()))
        yield route.MasterMessage(welcome=route.Welcome(session="s")).SerializeToString()
        heard.extend(requests)

    server = grpc.server(ThreadPoolExecutor(4))
    handlers = {name: grpc.stream_stream_rpc_method_handler(listen) for name in ("Control", "Route")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    # It has the name that the node asks for, which anyone on the path can see.
    name = authority_of(KEYS["cluster"]).server_name
    forged = trustme.CA().issue_cert(name)
    pairs = [
        authority_of(NO_TOKEN).issue(),
        (forged.private_key_pem.bytes(), forged.cert_chain_pems[0].bytes()),
    ]
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials(pairs))
    server.start()
    try:
        node = fleet.router("a", "node", {"M": {}}, cluster={"master": f"127.0.0.1:{port}"}).launch()
        until(lambda: len(heard) >= 2 and "its certificate does not come from cluster.token" in node.log)
    finally:
        server.stop(0).wait()
    assert all(call.keys() == {"node-id-bin", "user-agent"} for call in heard)


def test_a_stranger_is_shown_no_certificate_that_comes_from_the_token(master):
    host, _, port = master.settings["cluster"]["bind"].rpartition(":")
    context = ssl.create_default_context(cadata=authority_of(NO_TOKEN).authority.pem.decode())
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((host, port))) as connection:
        assert connection.getpeercert()["subjectAltName"] == (("DNS", authority_of(NO_TOKEN).server_name),)


def test_a_node_with_several_addresses_for_one_master_joins_once_and_has_the_others_to_spare(fleet):
    master = fleet.master()
    address = master.settings["cluster"]["bind"]
    with Relay(address) as first, Relay(address) as second, Relay(address) as third:
        relays = {relay.address: relay for relay in (first, second, third)}
        node = fleet.node("a", {"M": {}}, cluster={"master": list(relays)})
        with master.stream("M", "one", {"pause": 1}, "two") as reply:
            assert list(tokens(reply.iter_lines())) == ["one", "two"]
        (used,) = re.findall(r"joined the master at (\S+)", node.log)
        relays[used].close()
        until(lambda: node.log.count("joined the master") == 2 and master.chat("M").is_success)


def test_a_snapshot_far_over_grpcs_usual_limit_is_taken(master):
    models = [route.Model(local_id=f"m{number}", error="x" * 10_000) for number in range(1000)]
    large = route.Hello(route_version=ROUTE_VERSION, node_id="large", snapshot=route.Snapshot(models=models))
    with opened(master, "Control") as (report, messages):
        report(route.NodeMessage(hello=large).SerializeToString())
        assert route.MasterMessage.FromString(next(messages)).HasField("welcome")


def test_a_snapshot_past_the_limit_keeps_its_models_and_says_what_it_left_out():
    models = [route.Model(local_id=f"m{number}", warnings=["x" * 10_000]) for number in range(200)]
    snapshot = within_limit(route.Snapshot(models=models), MB)
    assert snapshot.ByteSize() < MB and len(snapshot.models) == 200 and "hostler check" in snapshot.error


@pytest.mark.parametrize("section", ["server", "cluster"])
def test_a_second_master_on_a_taken_port_says_so(master, fleet, section):
    second = fleet.router(
        "second", "master", **{section: {"bind": master.settings[section]["bind"]}}
    ).launch()
    assert second.wait() == 1 and f"{section}.bind: cannot listen on" in second.log


def test_a_node_that_dials_the_http_port_is_told_to_check_it(master, fleet):
    node = fleet.router("lost", "node", cluster={"master": master.settings["server"]["bind"]}).launch()
    until(lambda: "it did not answer in TLS; check the port" in node.log)
