"""Secrets and broken characters in what tool servers write."""

import pytest

from tests.support.fleet import TOOL_HOSTS, tool
from tests.support.processes import until

HALF, MENDED = "cut \ud83d, whole \U0001f600, \\ud83d", "cut \ufffd, whole \U0001f600, \\ud83d"


def test_a_secret_in_a_servers_arguments_reaches_no_log_and_no_listing(fleet):
    arguments = ["postgresql://app:hunter2%21@db/x", "--api-key", "plainword", "--token=tok-4471"]
    failing = {"command": "sh", "args": ["-c", 'echo "error: $*" >&2; exit 1', "sh", *arguments]}
    master, node = fleet.cluster({"M": fleet.with_tools({"name": "S", "definition": failing})})
    seen = [master.mcp("M", "tools/list").text, str(until(lambda: master.rows()[0]["tool_errors"]))]
    seen += [
        master.get("/router/v1/logs", model="M").text,
        until(lambda: "postgresql" in node.log and node.log),
    ]
    for text in seen:
        assert "postgresql://app:[redacted]@db/x --api-key [redacted] --token=[redacted]" in text


def test_ordinary_values_of_variables_stay_in_a_tools_error(fleet):
    env = {"LOG_LEVEL": "error", "NODE_ENV": "production", "DB_PASSWORD": "sunshine"}
    failure = {
        "content": [{"type": "text", "text": "error: sunshine cannot write to production"}],
        "isError": True,
    }
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(tools=[tool("t", gives=failure)], env=env))}
    )
    assert router.call("M", "t")["content"][0]["text"] == "error: [redacted] cannot write to production"


@pytest.mark.parametrize("way", ["node", "kobold", "llama", "http", "events"])
def test_half_an_emoji_fails_neither_a_listing_nor_a_call(fleet, way):
    result = {"content": [{"type": "text", "text": HALF}]}
    tools = [
        tool("a", HALF, gives=result),
        tool("b", gives={**result, "isError": True}),
        tool("c", raises={"code": -32000, "message": HALF}),
    ]
    host = way if way in TOOL_HOSTS else "node"
    server = (
        fleet.server(tools=tools)
        if way == host
        else fleet.http_server(tools=tools, mode="events" if way == "events" else None)
    )
    router, prefix = fleet.standalone({"M": fleet.with_tools(server, host=host)}), TOOL_HOSTS[host][1]
    assert [listed["description"] for listed in router.tools("M")] == [MENDED, "b", "c"]
    assert [router.call("M", prefix + name)["content"][0]["text"] for name in "ab"] == [MENDED] * 2
    assert "cut \ufffd" in router.try_call("M", prefix + "c").text
