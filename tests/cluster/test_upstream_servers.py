"""MCP servers that the node hosts, in each era and over each transport."""

import sys

import pytest
import trustme

from tests.support import wire
from tests.support.fleet import tool
from tests.support.processes import free_port, until
from tests.support.router import FAKES, rpc_request


@pytest.mark.parametrize("transport", ["server", "http_server"])
def test_a_server_that_speaks_only_the_2026_protocol_serves_clients_of_both_eras(fleet, transport):
    server = getattr(fleet, transport)(tools=[tool("echo")], mode="modern")
    router = fleet.standalone({"M": fleet.with_tools(server)})
    assert router.tools("M") == [tool("echo")]
    legacy, modern = (router.call("M", "echo", {"a": 1}, modern=modern) for modern in (False, True))
    assert legacy["structuredContent"] == modern["structuredContent"] == {"a": 1}
    assert "resultType" not in legacy and modern["resultType"] == "complete"


def test_old_servers_that_exit_or_stay_silent_when_asked_for_the_2026_protocol_are_served(fleet):
    servers = [fleet.server(mode, tools=[tool(mode)], mode=mode) for mode in ("strict", "deaf")]
    servers.append(fleet.http_server(tools=[tool("brittle")], mode="brittle"))
    router = fleet.standalone({"M": fleet.with_tools(*servers)})
    assert router.tool_names("M") == ["brittle", "deaf", "strict"] and "MCP server" not in router.log


@pytest.mark.parametrize(("status", "is_sent_again"), [(404, True), (400, True), (500, False), (200, False)])
def test_a_forgotten_session_is_replaced_and_only_a_refused_call_is_sent_again(fleet, status, is_sent_again):
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server(mode="sessions"))})
    assert "result" not in router.try_call("M", "echo", {"status": 400, "tag": "ran"}).json()
    assert router.call_json("M", "environment")["mcp-session-id"] == "2"  # the first lists the tools
    (fleet.home / "gates/expire").write_text(str(status))
    calls = [
        fleet.later(router.try_call, "M", "echo", {"tag": "late"}) for _ in range(4 if is_sent_again else 1)
    ]
    assert all(("result" in call.result().json()) == is_sent_again for call in calls)
    assert router.call_json("M", "environment")["mcp-session-id"] > "2"
    assert [len(fleet.events("tool", tag=tag)) for tag in ("ran", "late")] == [1, 4 * is_sent_again]


def test_a_refused_token_is_reported_with_its_status_and_a_remedy(fleet):
    server = fleet.http_server(mode="locked", headers={"Authorization": "Bearer wrong-token"})
    router = fleet.standalone({"M": fleet.with_tools(server)})
    for text in (router.mcp("M", "tools/list").text, until(lambda: router.row()["tool_errors"].get("H"))):
        assert "HTTP 401" in text and "headers" in text and "wrong-token" not in text


def test_an_http_result_is_refused_at_the_limit_and_not_read_to_its_end(fleet):
    limits = {"max_control_body_mb": 1, "tool_timeout": 15}
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server())}, limits=limits)
    reply = router.try_call("M", "big", {"size": 1_100_000, "body_ends_at": "never"})
    assert reply.status_code == 502 and "limits.max_control_body_mb" in reply.text
    assert len(router.call("M", "big", {"size": 900_000})["content"][0]["text"]) == 900_000


def test_a_reply_that_is_more_than_one_result_is_read_and_its_call_still_runs_once(fleet):
    authority, port, pem, ways = (
        trustme.CA(),
        free_port(),
        fleet.home / "server.pem",
        ["plain", "logs", "hangs up"],
    )
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(fleet.home / "ca.pem")
    fleet.helper([sys.executable, FAKES / "sdk_server.py", fleet.home, str(port), pem])
    server = {"name": "H", "definition": {"url": f"https://127.0.0.1:{port}/mcp"}}
    router = fleet.standalone(
        {"M": fleet.with_tools(server)}, env={"SSL_CERT_FILE": str(fleet.home / "ca.pem")}
    )
    until(lambda: router.mcp("M", "tools/list").is_success, 60)
    assert [router.call("M", "run", {"way": way})["content"][0]["text"] for way in ways] == ways
    assert [event["tag"] for event in fleet.events("tool")] == ways
    sent = {name for event in fleet.events("asked") for name in event["headers"]}
    assert "last-event-id" in sent and not any("hostler" in name for name in sent)


def router_of_sdk_server(fleet, port, url, env=None):
    fleet.helper([sys.executable, FAKES / "sdk_server.py", fleet.home, str(port)])
    router = fleet.standalone({"M": fleet.with_tools({"name": "H", "definition": {"url": url}})}, env=env)
    until(lambda: router.mcp("M", "tools/list").is_success, 60)
    return router


def test_each_call_carries_the_cookie_that_the_call_before_it_was_given(fleet):
    port = free_port()
    router = router_of_sdk_server(fleet, port, f"http://127.0.0.1:{port}/mcp?cookies")
    for _ in range(3):
        router.call("M", "run", {"way": "plain"})
    cookies = [event["cookie"] for event in fleet.events("asked") if event["method"] == "POST"]
    assert len(set(cookies[-3:])) == 3


def test_calls_go_through_the_nodes_proxy(fleet):
    port = free_port()
    # Nothing listens at the URL. The server stands in for the proxy, as it accepts a whole URL as a path.
    proxy = {"http_proxy": f"http://127.0.0.1:{port}", "no_proxy": ""}
    router = router_of_sdk_server(fleet, port, f"http://127.0.0.1:{free_port()}/mcp", proxy)
    assert router.call("M", "run", {"way": "plain"})["content"][0]["text"] == "plain"


@pytest.mark.parametrize("transport", ["server", "http_server"])
def test_a_server_is_told_when_its_caller_leaves(fleet, transport):
    router = fleet.standalone({"M": fleet.with_tools(getattr(fleet, transport)())})
    body, _ = rpc_request("tools/call", {"name": "wait", "arguments": {"gate": "never"}})
    with wire.send(router, body, "/router/mcp?model=M", "admin"):
        fleet.wait_for("tool", name="wait")
    fleet.wait_for("tool_cancelled")
