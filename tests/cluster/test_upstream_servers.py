"""MCP servers that the node hosts, in each era and over each transport."""

import pytest

from tests.support.fleet import tool


@pytest.mark.parametrize("transport", ["server", "http_server"])
def test_a_server_that_speaks_only_the_2026_protocol_serves_clients_of_both_eras(fleet, transport):
    server = getattr(fleet, transport)(tools=[tool("echo")], mode="modern")
    router = fleet.standalone({"M": fleet.with_tools(server)})
    assert router.tools("M") == [tool("echo")]
    legacy, modern = (router.call("M", "echo", {"a": 1}, modern=modern) for modern in (False, True))
    assert legacy["structuredContent"] == modern["structuredContent"] == {"a": 1}
    assert "resultType" not in legacy and modern["resultType"] == "complete"


def test_a_call_that_meets_an_expired_session_runs_once_in_a_new_one(fleet):
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server(mode="sessions"))})
    assert router.call_json("M", "environment")["mcp-session-id"] == "1"
    fleet.open("expire")
    assert router.call_json("M", "environment", {"tag": "late"})["mcp-session-id"] == "2"
    assert len(fleet.events("session_refused", method="tools/call")) == 1
    assert len(fleet.events("tool", tag="late")) == 1


def test_an_http_result_is_refused_at_the_limit_and_not_read_to_its_end(fleet):
    limits = {"max_control_body_mb": 1, "tool_timeout": 15}
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server())}, limits=limits)
    reply = router.try_call("M", "big", {"size": 1_100_000, "body_ends_at": "never"})
    assert reply.status_code == 502 and "limits.max_control_body_mb" in reply.text
    assert len(router.call("M", "big", {"size": 900_000})["content"][0]["text"]) == 900_000
