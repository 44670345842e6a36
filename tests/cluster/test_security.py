"""Who may connect, what they can reach, and what never leaks."""

import json
import sys

import psutil
import pytest

from tests.support import wire
from tests.support.fleet import TOOL_HOSTS, tool
from tests.support.processes import until
from tests.support.router import KEYS, bearer, chat_body, content, rpc_request


@pytest.fixture(scope="module")
def master(shared_fleet):
    models = {"M": shared_fleet.with_tools(host="llama"), "plain": {}}
    limits = {"max_control_body_mb": 1, "max_inference_body_mb": 2, "read_timeout": 1}
    return shared_fleet.cluster(models, limits=limits, server={"allowed_origins": ["https://app.example"]})[0]


def test_mcp_accepts_only_post(master):
    for method in ("GET", "DELETE", "PUT"):
        reply = master.http.request(method, "/router/mcp?model=M", headers=bearer("admin"))
        assert (reply.status_code, reply.headers["allow"], reply.json()["id"]) == (405, "POST", None)


def test_mcp_is_stateless(master):
    reply = master.mcp("M", "initialize", {"protocolVersion": "2025-06-18"}, headers={"Mcp-Session-Id": "x"})
    assert reply.json()["result"]["protocolVersion"] == "2025-06-18" and "mcp-session-id" not in reply.headers


@pytest.mark.parametrize("model", ["missing", "m", "plain"])
def test_a_missing_model_and_one_without_mcp_are_404_as_json_rpc(master, model):
    for method in ("initialize", "tools/list"):
        reply = master.mcp(model, method, id=0)
        assert (reply.status_code, reply.json()["id"], reply.json()["error"]["code"]) == (404, 0, 404)


def test_a_key_in_the_query_is_no_key(master):
    reply = master.post(f"/router/mcp?model=M&access_token={KEYS['admin']}", {}, headers={})
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    until(lambda: "status=401" in master.log)
    assert KEYS["admin"] not in master.log


def test_only_a_named_origin_may_call_even_with_a_key(master):
    assert master.mcp("M", "ping", headers={"Origin": "https://evil.example"}).status_code == 403
    reply = master.mcp("M", "ping", headers={"Origin": "https://app.example"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "https://app.example")


def test_a_web_page_cannot_use_a_keyless_loopback_router(fleet):
    router = fleet.standalone(
        {"M": {}}, mcp={"enabled": False}, auth={"inference_keys": [], "admin_keys": []}
    )
    for headers in (
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://evil.example", "Host": "evil.example"},
        {"Host": "evil.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert router.post("/v1/chat/completions", chat_body("M"), headers=headers).status_code == 403
        assert router.http.get("/router/v1/models", headers=headers).status_code == 403
    assert not fleet.loads()
    assert (
        content(router.post("/v1/chat/completions", chat_body("M"), headers={"Origin": router.url})) == "solo"
    )


def test_no_client_credential_cookie_origin_or_tool_header_reaches_a_backend(master, shared_fleet):
    sent = {
        "x-api-key": "k-1",
        "Cookie": "a=b",
        "Origin": "https://app.example",
        "x-tool-cwd": "/etc",
        "Host": "h.example",
    }
    content(
        master.post("/v1/chat/completions", chat_body("M", tag="headers"), headers=bearer("inference") | sent)
    )
    seen = str(shared_fleet.wait_for("request", tag="headers")["headers"])
    assert not [value for value in (*sent.values(), *KEYS.values()) if value in seen]
    assert master.call_json("M", "S_echo", headers={"x-tool-cwd": "/etc"}) == {}


@pytest.mark.parametrize(
    "path",
    [
        *("/tools", "/mcp", "/props", "/slots", "/api/admin/reload_config", "/v1/tools", "//tools"),
        *(
            "/v1/../tools",
            "/v1/%2e%2e/tools",
            "/v1/chat/completions/../../../tools",
            "/v1/models/..%2f..%2ftools",
        ),
        *(
            "/v1/chat/completions%00/tools",
            "/v1/chat/completions;/../tools",
            "/V1/chat/completions",
            "/v1\\..\\tools",
        ),
    ],
)
def test_an_inference_key_reaches_no_other_backend_route_however_it_is_spelled(master, path):
    with wire.send(master, {"model": "M", "tool": "S_echo", "params": {}}, path) as connection:
        assert wire.status(connection) in (400, 404, 405)


@pytest.mark.parametrize(
    ("path", "role"), [("/router/mcp?model=M", "admin"), ("/v1/completions", "inference")]
)
def test_oversized_deep_and_slow_requests_get_a_quick_refusal(master, path, role):
    for lines, body, status in (
        (["Content-Length: 999999999999"], b"", 413),
        (["Transfer-Encoding: chunked"], b"ffffff\r\n" + b" " * 2_200_000, 413),  # and it never ends
        (["Content-Length: 100000"], b"[" * 100_000, 400),
        (["Content-Length: 100"], b"{", 408),
        ([f"X-Padding: {'x' * 70_000}"], b"", 400),
    ):
        with wire.connect(master) as connection:
            connection.sendall(wire.head(path, role, *lines) + body)
            assert wire.status(connection) == status


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
def test_the_largest_requests_are_refused_under_a_memory_cap(fleet):
    router = fleet.master()
    process = psutil.Process(router.process.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 300 * 2**20,) * 2)
    endless = [b"100000\r\n" + b" " * 2**20 + b"\r\n"] * 500
    for line, pieces, status in (
        ("Transfer-Encoding: chunked", endless, 413),
        ("Content-Length: 60000000", [b"[" * 1_000_000] * 60, 400),
    ):
        with wire.connect(router) as connection:
            for piece in (wire.head("/v1/chat/completions", "inference", line), *pieces):
                connection.sendall(piece)
            assert wire.status(connection) == status


def test_headers_that_never_end_lose_their_connection(master):
    with wire.connect(master) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: ")
        assert connection.recv(1) == b""


def test_the_bodies_held_at_once_have_a_budget(fleet):
    router = fleet.standalone({"M": {}}, limits={"memory_budget_mb": 1})
    holding = fleet.later(router.chat, "M", {"gate": "end"}, padding="x" * 700_000)
    fleet.wait_for("request")
    assert router.chat("M", padding="x" * 700_000).status_code == 503
    fleet.open("end")
    assert holding.result().is_success and router.chat("M", padding="x" * 700_000).is_success


def test_a_legacy_batch_is_answered_in_order(master):
    batch = [
        rpc_request("ping", id=1)[0],
        {"jsonrpc": "2.0", "method": "notifications/x"},
        rpc_request("nope", id=2)[0],
    ]
    answers = master.post("/router/mcp?model=M", batch, headers=bearer("admin")).json()
    assert [(answer["id"], "result" in answer) for answer in answers] == [(1, True), (2, False)]


def test_planted_secrets_reach_no_reply_log_or_snapshot(fleet):
    secrets = ["env-secret-31d7", "header-secret-8c55", "kobold-secret-0b9a", *KEYS.values()]
    env, headers = {"TOKEN": secrets[0]}, {"Authorization": f"Bearer {secrets[1]}"}
    stdio = [fleet.server(env=env), fleet.server("Exits", mode="exit", env=env)]
    remote = fleet.http_server(
        tools=[tool("remote", gives={"content": [], "isError": True, "why": secrets[1]})], headers=headers
    )
    models = {
        "llama": fleet.with_tools(*stdio, host="llama"),
        "kobold": fleet.with_tools(*stdio, remote, host="kobold", password=secrets[2]),
        "node": fleet.with_tools(*stdio, remote, host="node"),
        "invalid": fleet.with_tools(
            {"name": "S", "definition": {"command": "x", "env": env, "headers": headers}}
        ),
    }
    master, node = fleet.cluster(models, logging={"level": "debug"})
    replies = [master.chat("invalid")]
    for host, (_, prefix) in TOOL_HOSTS.items():
        replies += [master.mcp(host, "tools/list"), master.chat(host, status=500)]
        replies += [master.try_call(host, prefix + name) for name in ("fail", "refuse", "remote", "crash")]
        replies += [master.chat(host, {"die": True}), master.get("/router/v1/logs", model=host)]
        master.admin("unload", model=host)
    node.behave(fail_start=True)
    replies += [master.chat(host) for host in TOOL_HOSTS]
    replies += [master.get(path) for path in ("/router/v1/models", "/router/v1/nodes", "/metrics")]
    for router in (node, master):
        router.stop()
    stored = (master.folder / "router-store/hostler.db").read_bytes().decode("latin-1")
    everything = "\n".join([*(reply.text for reply in replies), master.log, node.log, stored])
    secrets += [e["env"].get("LLAMA_API_KEY") or e["env"]["KCPP_PASSWORD"] for e in fleet.events("start")]
    assert everything.count("[redacted]") > 10
    assert [secret for secret in secrets if secret in everything] == []


def test_a_node_hosted_server_gets_its_own_env_and_no_router_credential(fleet):
    model = fleet.with_tools(fleet.server(env={"OWN": "value"}))
    router = fleet.standalone({"M": model}, env={"HOSTLER_CLUSTER_TOKEN": KEYS["cluster"], "AWS_SECRET": "x"})
    environment = router.call_json("M", "environment")
    assert environment["OWN"] == "value" and "AWS_SECRET" not in environment
    assert KEYS["cluster"] not in json.dumps(environment)


def test_a_clients_text_cannot_forge_a_log_line(master):
    master.post("/nowhere%0A2026-01-01 ERROR forged", {})
    until(lambda: "forged" in master.log)
    assert "\n2026-01-01 ERROR forged" not in master.log
