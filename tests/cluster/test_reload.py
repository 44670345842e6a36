"""Changing a running cluster: its config, its token, its certificates and its nodes."""

import signal
import socket
import ssl

import pytest
import trustme

from tests.support.fleet import tool
from tests.support.load import steady
from tests.support.processes import hostler, until
from tests.support.router import KEYS, content


def hang_up(router):
    """Sends SIGHUP, and waits for its outcome."""

    def outcomes():
        return router.log.count("action=reload") + router.log.count("the reload changed nothing")

    before = outcomes()
    router.send_signal(signal.SIGHUP)
    until(lambda: outcomes() > before)


@pytest.mark.processes
def test_sighup_applies_keys_limits_and_origins_and_drops_only_a_removed_keys_requests(fleet):
    secret = fleet.home / "inference.key"
    secret.write_text(KEYS["inference"])
    router = fleet.standalone({"M": fleet.with_tools()}, env={"HOSTLER_INFERENCE_TOKEN_FILE": str(secret)})
    running = fleet.later(router.chat, "M", {"gate": "end"}, "done", key=router.add_key("ann"))
    of_the_old_key = fleet.later(router.chat, "M", {"gate": "end"})
    fleet.wait_for("request", 2)
    assert router.call_json("M", "whoami")["calls"] == 1
    secret.write_text("new-inference-key\r\n")
    origin = {"Origin": "https://app.example"}
    router.edit(
        limits={"max_inference_body_mb": 0.01, "tool_timeout": 1},
        server={"allowed_origins": [origin["Origin"]], "bind": "127.0.0.1:1"},
        logging={"level": "warning"},
    )
    hang_up(router)
    until(lambda: "need a restart: server.bind, limits.tool_timeout" in router.log)
    assert "caller=SIGHUP changed=server.allowed_origins,auth.inference_keys" in router.log
    assert router.chat("M").status_code == 401 and router.chat("M", key="new-inference-key").is_success
    assert router.chat("M", key="new-inference-key", padding="x" * 20_000).status_code == 413
    assert router.mcp("M", "ping", headers=origin).headers["access-control-allow-origin"] == origin["Origin"]
    assert of_the_old_key.result().json()["error"]["code"] == "key_revoked"
    fleet.open("end")
    assert content(running.result()) == "done" and fleet.loads() == ["M"]
    assert router.call_json("M", "whoami")["calls"] == 2
    router.stop()
    assert "status=413" not in router.log and "new-inference-key" not in router.log


@pytest.mark.processes
def test_a_bad_file_changes_nothing_and_says_why(fleet):
    router = fleet.standalone({"M": {}}, mcp={"enabled": False})
    good = router.config.read_text()
    with_new_key = good.replace(KEYS["inference"], "new-key")
    for text, cause in (
        (with_new_key + "\n  : [", "not valid YAML"),
        (with_new_key + "colour: red", "colour: unknown key"),
        (with_new_key.replace(KEYS["admin"], "new-key"), "repeats a value"),
        ("", "routes would be open"),
        (good.replace(f"- {KEYS['inference']}", "  []"), "auth.inference_keys: has lost its last key"),
    ):
        router.config.write_text(text)
        reply = router.admin("reload")
        assert reply.status_code == 400 and cause in reply.text and str(router.config) in reply.text
        assert router.chat("M").is_success and router.chat("M", key="new-key").status_code == 401
    router.config.unlink()
    # The log is written in batches, and a line of those reloads must not be taken for the next one's.
    until(lambda: router.log.count("POST /router/v1/reload") == 5)
    hang_up(router)
    assert "cannot be read" in router.log and router.chat("M").is_success


@pytest.mark.processes
def test_the_command_reloads_a_master_and_its_nodes_or_one_node_on_its_own_host(fleet):
    master, a = fleet.cluster({"M": fleet.with_tools()})
    b = fleet.node("b")
    a.edit(ranking={"max_tools": 1}, backend={"gpus": [0, 1]})
    b.edit(limits={"max_queue": "many"})
    master.edit(auth={"admin_keys": ["new-admin-key", KEYS["admin"]]})
    result = hostler("reload", "--config", master.config)
    assert result.returncode == 1 and result.stdout.splitlines() == [
        "master: reloaded; changed: auth.admin_keys",
        "node a: reloaded; changed: ranking.max_tools",
        "node a: these need a restart: backend.gpus",
        f"node b: nothing was changed: {b.config}: limits.max_queue: must be a whole number, "
        "with no separator or unit",
    ]
    assert len(master.admin("tools/select", model="M", query="echo crash wait").json()["tools"]) == 1
    until(lambda: "action=reload caller=admin" in a.log)
    b.edit(limits={"max_queue": 5})
    assert hostler("reload", "--config", b.config).stdout == "node b: reloaded; changed: limits.max_queue\n"


@pytest.mark.processes
def test_the_token_rotates_with_no_failed_request_and_a_node_left_behind_is_put_out(fleet):
    fleet.shorten(reauth_grace=2)
    old, new = KEYS["cluster"], "new-cluster-token-51c0"
    leak = tool("leak", gives={"content": [], "isError": True, "read from its disk": new})
    master, a = fleet.cluster({"M": fleet.with_tools(fleet.server(tools=[tool("echo"), leak]))})
    behind = fleet.node("behind", {"B": {}})
    last = fleet.later(master.chat, "B", {"gate": "end"}, "done")
    fleet.wait_for("request")
    with steady(
        lambda _: master.chat("M").status_code, lambda _: master.try_call("M", "echo").status_code
    ) as seen:
        for router, tokens in ((master, [new, old]), (a, new), (master, new)):
            router.edit(cluster={"token": tokens})
            hang_up(router)
            seen.await_more(10)
        until(lambda: master.nodes(node_id="behind", state="stopping"))
    assert set(seen) == {200} and a.log.count("joined the master") == 1
    fleet.open("end")
    assert content(last.result()) == "done"
    until(lambda: "cluster.token differs" in behind.log)
    behind.edit(cluster={"token": ["a-token-from-before", new]})
    hang_up(behind)
    until(lambda: master.chat("B").is_success)
    assert fleet.loads() == ["B", "M"]
    assert "[redacted]" in master.try_call("M", "leak").text  # by a server that began before the rotation
    for router in (a, master):
        router.stop()
    assert new not in master.log + a.log


def certificate_at(address):
    host, _, port = address.rpartition(":")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    with context.wrap_socket(socket.create_connection((host, int(port)))) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))


@pytest.mark.processes
def test_https_is_trusted_when_told_and_certificates_are_renewed_while_it_serves(fleet):
    cert_file, key_file, ca_file = (fleet.home / name for name in ("cert.pem", "key.pem", "ca.pem"))

    def renew(*, with_key=True):
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(ca_file)
        issued.cert_chain_pems[0].write_to_path(cert_file)
        if with_key:
            issued.private_key_pem.write_to_path(key_file)
        return cert_file.read_text()

    def served():
        return {certificate_at(master.settings[section]["bind"]) for section in ("server", "cluster")}

    first, tls = renew(), {"tls": {"cert_file": str(cert_file), "key_file": str(key_file)}}
    master = fleet.master(server=tls, cluster=tls)
    fleet.node("a", {"M": {}}, cluster={"tls": {"ca_file": str(ca_file)}})
    assert "--ca-file" in hostler("status", "--config", master.config).stderr
    assert hostler("status", "--config", master.config, "--ca-file", ca_file).returncode == 0
    assert hostler("health", "--config", master.config).returncode == 0
    running = fleet.later(master.chat, "M", {"gate": "end"}, "done")
    fleet.wait_for("request")

    renew(with_key=False)
    assert "not the key of cert_file" in master.admin("reload").text and served() == {first}
    second = renew()
    outcome = master.admin("reload").json()
    assert outcome["changed"] == outcome["nodes"][0]["changed"] == ["certificates"] and served() == {second}
    fleet.open("end")
    assert content(running.result()) == "done"
    master.send_signal(signal.SIGTERM)
    until(lambda: master.process.poll() == 0, 15)  # although its clients keep their connections open
    assert master.start().chat("M").is_success


def test_a_drain_waits_for_a_tool_call_that_another_master_has_sent(fleet):
    master, other = fleet.master(limits={"drain_timeout": 1}), fleet.master("other")
    fleet.node("a", {"M": fleet.with_tools()})
    running = fleet.later(other.try_call, "M", "wait", {"gate": "end"})
    until(lambda: other.nodes(leases=1))
    assert master.admin("drain", node_id="a", wait=True).status_code == 504
    fleet.open("end")
    assert running.result().is_success and master.admin("drain", node_id="a", wait=True).is_success


def test_draining_a_tool_home_warns_first_waits_unloads_and_logs_the_move(fleet):
    master, _ = fleet.cluster({"M": fleet.with_tools()})
    master.call("M", "whoami")
    running = fleet.later(master.chat, "M", {"gate": "end"}, "done")
    fleet.wait_for("request")
    fleet.node("b", {"M": fleet.with_tools()})
    key = master.add_key("ops", "admin")
    draining = fleet.later(
        hostler, "drain", "a", "--wait", "--unload", "--url", master.url, env={"HOSTLER_ADMIN_TOKEN": key}
    )
    until(lambda: master.nodes(state="drained"))
    assert master.call_json("M", "whoami")["node"] == "b" and not draining.done()
    fleet.open("end")
    lines = draining.result().stdout.splitlines()
    assert "state will be left behind" in lines[0] and lines[-1] == "a is idle, and its models are unloaded"
    assert content(running.result()) == "done" and master.nodes(node_id="a", loaded=[])
    until(lambda: "the tools of M moved from node a to node b" in master.log)
    assert master.log.count("action=drain caller=ops node=a") == 1
