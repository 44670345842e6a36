"""A model's tools, under each program that can host them."""

import json
import sys

import pytest

from hostler_node.engines.llama_cpp.result_relay import MARK
from tests.support import wire
from tests.support.fleet import TOOL_HOSTS, tool
from tests.support.processes import until
from tests.support.router import bearer, content, rpc_request

every_host = pytest.mark.parametrize("host", TOOL_HOSTS)
lossless_hosts = pytest.mark.parametrize("host", ["kobold", "node"])


@pytest.fixture(scope="module")
def master(shared_fleet):
    models = {host: shared_fleet.with_tools(host=host, router_gpus=0) for host in TOOL_HOSTS}
    return shared_fleet.cluster(models, limits={"max_control_body_mb": 1})[0]


def named(host, name):
    return TOOL_HOSTS[host][1] + name


@every_host
@pytest.mark.parametrize("modern", [False, True])
def test_large_integers_survive_as_argument_result_and_id(master, host, modern):
    numbers = {"a": 9007199254740993, "b": 2**70}
    reply = master.try_call(host, named(host, "echo"), numbers, id=2**70, modern=modern).json()
    assert reply["id"] == 2**70 and json.loads(reply["result"]["content"][0]["text"]) == numbers
    assert reply["result"]["structuredContent"] == numbers


def test_a_stdio_server_of_the_node_gets_and_gives_every_digit(fleet):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(mode="verbatim"))})
    number = "0.12345678901234567890123456789"
    params = f'{{"name": "echo", "arguments": {{\r\n  "x": {number}\r\n}}}}'
    body = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'
    reply = router.http.post("/router/mcp?model=M", content=body, headers=bearer("admin"))
    assert f'"arguments":{{"x":{number}}}' in reply.text
    assert router.call("M", "echo", {"nan": True})["extra"] is None


@every_host
def test_images_are_kept(master, host):
    assert master.call(host, named(host, "image"))["content"][0]["mimeType"] == "image/png"


@pytest.mark.parametrize("sandbox", [True, False])
def test_llama_server_loses_no_part_of_a_result_and_no_text_can_pose_as_one(fleet, sandbox):
    parts = [{"type": "text", "text": "é"}, {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]
    results = {
        "mixed": {"content": parts, "structuredContent": {"a": 1}},
        "void": {"content": []},
        "posing": {"content": [{"type": "text", "text": MARK + '{"result": {"content": []}}'}]},
    }
    server = fleet.server(tools=[tool(name, gives=result) for name, result in results.items()])
    router = fleet.standalone({"M": fleet.with_tools(server, host="llama")}, mcp={"sandbox": sandbox})
    assert {name: router.call("M", f"S_{name}") for name in results} == results


def test_progress_from_a_real_fastmcp_server_arrives(fleet):
    script = """
import fastmcp
server = fastmcp.FastMCP()
@server.tool
async def work(context: fastmcp.Context) -> str:
    await context.report_progress(1.0, 2.5)
    return "done"
server.run(show_banner=False)
"""
    server = {"name": "S", "definition": {"command": sys.executable, "args": ["-c", script]}}
    router = fleet.standalone({"M": fleet.with_tools(server)}, limits={"tool_start_timeout": 60})
    reply = router.mcp("M", "tools/call", {"name": "work", "_meta": {"progressToken": 1}})
    assert '"progress":1,"total":2.5' in reply.text and "done" in reply.text


@lossless_hosts
def test_a_servers_own_errors_are_kept(master, host):
    assert master.try_call(host, "refuse").json()["error"]["code"] == -32602


@every_host
def test_a_tool_that_fails_is_a_result_with_the_error_flag(master, host):
    result = master.call(host, named(host, "fail"))
    assert result["isError"] and "it failed" in result["content"][0]["text"]


@every_host
def test_tool_names_are_case_sensitive_and_an_unknown_one_is_invalid_params(master, host):
    reply = master.try_call(host, named(host, "Echo"))
    assert (reply.status_code, reply.json()["error"]["code"]) == (200, -32602)


@every_host
def test_a_result_over_the_control_limit_is_refused_and_the_server_goes_on(master, host):
    reply = master.try_call(host, named(host, "big"), {"size": 1_100_000})
    assert reply.status_code == 502 and "limit" in reply.json()["error"]["message"]
    assert len(master.call(host, named(host, "big"), {"size": 900_000})["content"][0]["text"]) == 900_000


def test_arguments_that_llama_strips_reach_the_tool_or_give_an_error(master):
    assert master.call_json("llama", "S_echo", {"cwd": "/some dir"}) == {"cwd": "/some dir"}
    for arguments in ({"runtime": "x"}, {"resp_type": "x"}, {"cwd": 5}):
        result = master.call("llama", "S_echo", arguments)
        assert result["isError"] and "router_mcp_host" in result["content"][0]["text"]


@every_host
def test_a_crashed_server_costs_one_call_which_is_not_repeated(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(host=host)})
    reply = router.try_call("M", named(host, "crash"))
    assert reply.status_code == 502 or reply.json()["result"]["isError"]
    assert router.call_json("M", named(host, "echo"), {"back": True}) == {"back": True}
    assert len(fleet.events("tool", name="crash")) == 1


@every_host
def test_a_tool_call_has_a_deadline(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(host=host)}, limits={"tool_timeout": 2})
    reply = router.try_call("M", named(host, "wait"), {"gate": "end"})
    fleet.open("end")
    assert reply.status_code == 504 and "limits.tool_timeout" in reply.text


@every_host
def test_listings_are_sorted_by_exact_name(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=list(map(tool, "bBaA"))), host=host)})
    assert router.tool_names("M") == [named(host, name) for name in "ABab"]


@every_host
def test_schemas_keep_every_part(fleet, host):
    schema = {
        "type": "object",
        "$defs": {"n": {"maximum": 2**70}},
        "oneOf": [{"$ref": "#/$defs/n"}],
        "x-odd": 1,
    }
    extras = {
        "annotations": {"readOnlyHint": True},
        "outputSchema": {"type": "object"},
        "_meta": {"a": 1},
        "odd": [1],
    }
    rich, untyped = (
        tool("rich", inputSchema=schema, **extras),
        tool("untyped", inputSchema={"required": ["a"]}),
    )
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=[rich, untyped]), host=host)})
    listed = router.tools("M")
    assert listed[0] == (tool("S_rich", "rich", inputSchema=schema) if host == "llama" else rich)
    assert listed[1]["inputSchema"] == {"type": "object", "required": ["a"]}


def test_one_bad_tool_leaves_the_others_listed(fleet):
    tools = [tool("bad", inputSchema={"type": "array"}), tool("good", outputSchema={"type": "array"})]
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=tools))})
    assert router.tools("M") == [tool("good")] and router.tools("M", modern=True) == tools[1:]
    until(lambda: "tool bad" in router.row(public_id="M")["tool_errors"])


def test_pages_become_one_list_and_a_cursor_loop_is_an_error(fleet):
    paged, looping = fleet.server(tools=list(map(tool, "abcd")), mode="pages"), fleet.server(mode="loop")
    router = fleet.standalone({"paged": fleet.with_tools(paged), "looping": fleet.with_tools(looping)})
    assert router.mcp("paged", "tools/list").json()["result"] == {"tools": list(map(tool, "abcd"))}
    reply = router.mcp("looping", "tools/list")
    assert reply.status_code == 502 and "cursor" in reply.text


@lossless_hosts
def test_duplicate_tool_names_are_rejected_before_anything_runs(fleet, host):
    servers = [fleet.server(name, tools=[tool("search")]) for name in ("Left", "Right")]
    router = fleet.standalone({"M": fleet.with_tools(*servers, host=host), "fine": fleet.with_tools()})
    for reply in (router.mcp("M", "tools/list"), router.try_call("M", "search")):
        assert reply.status_code == 502 and "search" in reply.text
        assert host == "kobold" or "Left and Right" in reply.text
    assert not fleet.events("tool") and router.tools("fine")


@lossless_hosts
def test_stdio_and_http_servers_mix_and_headers_are_sent_but_not_listed(fleet, host):
    remote = fleet.http_server(tools=[tool("environment")], headers={"Authorization": "Bearer remote-key"})
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=[tool("echo")]), remote, host=host)})
    assert router.tools("M") == [tool("echo"), tool("environment")]
    assert router.call_json("M", "environment")["Authorization"] == "Bearer remote-key"
    assert router.call_json("M", "echo", {"a": 1}) == {"a": 1}


def test_a_server_built_on_the_sdk_works_under_the_node(fleet):
    sdk = {
        "name": "desk",
        "definition": {"command": sys.executable, "args": ["-m", "hostler_cli.demo_tools", "desk"]},
    }
    router = fleet.standalone({"M": fleet.with_tools(sdk)}, limits={"tool_start_timeout": 60})
    assert router.call("M", "add", {"a": 2, "b": 3})["structuredContent"] == {"result": 5}


def test_kobolds_partial_tool_list_is_never_served(fleet):
    servers = fleet.server("A", tools=[tool("quick")]), fleet.server("B", tools=[tool("slow")], mode="slow")
    router = fleet.standalone({"M": fleet.with_tools(*servers, host="kobold")})
    listing = fleet.later(router.tool_names, "M")
    fleet.wait_for("server", 2)
    assert content(router.chat("M")) == "solo" and not listing.done()
    fleet.open("server")
    assert listing.result() == ["quick", "slow"]


def test_an_abandoned_kobold_tool_keeps_its_model_loaded_until_it_returns(fleet):
    router = fleet.standalone({"K": fleet.with_tools(host="kobold"), "B": {}})
    body, _ = rpc_request("tools/call", {"name": "wait", "arguments": {"gate": "end"}})
    with wire.send(router, body, "/router/mcp?model=K", "admin"):
        fleet.wait_for("tool")
    router.row(public_id="K", leases=0)
    other = fleet.later(router.chat, "B")
    router.row(public_id="B", queued=1)
    assert len(fleet.loads()) == 1
    fleet.open("end")
    assert content(other.result()) == "solo"


def test_a_server_that_llama_drops_shows_in_the_models_status(fleet):
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(), fleet.server("Gone", mode="exit"), host="llama")}
    )
    assert "S_echo" in router.tool_names("M")
    until(lambda: list(router.row(public_id="M")["tool_errors"]) == ["Gone"])


def test_broken_servers_neither_hide_nor_hold_up_the_healthy_one(fleet):
    servers = (
        fleet.server(tools=[tool("fine")]),
        fleet.server("Exits", mode="exit"),
        fleet.server("Mute", mode="silent"),
    )
    router = fleet.standalone({"M": fleet.with_tools(*servers)}, limits={"tool_start_timeout": 2})
    assert router.tool_names("M") == ["fine"]
    until(lambda: router.row(public_id="M")["tool_errors"].keys() == {"Exits", "Mute"})
    until(
        lambda: (
            "server Exits: exited with code 1" in router.log and "server Mute: has not answered" in router.log
        )
    )


def test_node_hosted_tools_need_no_gpu_outlive_swaps_and_start_one_process(fleet):
    router = fleet.standalone({"A": fleet.with_tools(), "B": {}})
    calls = [fleet.later(router.call_json, "A", "whoami") for _ in range(100)]
    assert len({call.result()["pid"] for call in calls}) == 1 and not fleet.loads()
    for model in "AB":
        content(router.chat(model))
    assert router.call_json("A", "whoami")["calls"] == 101 and len(fleet.events("server")) == 1


def test_a_model_without_weights_serves_tools_only(fleet):
    router = fleet.standalone({"T": fleet.with_tools(model_param=None)})
    assert router.call_json("T", "echo", {"a": 1}) == {"a": 1}
    assert (
        "tools only" in router.chat("T").text and router.get("/v1/models", "inference").json()["data"] == []
    )


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_the_handshake_and_a_repeat_listing_load_and_fetch_nothing(fleet, host):
    router = fleet.standalone({"A": fleet.with_tools(host=host), "B": {}})
    for method in ("initialize", "ping"):
        assert "result" in router.mcp("A", method).json()
    assert "result" in router.mcp("A", "server/discover", modern=True).json() and not fleet.loads()
    listed = router.tools("A")
    for _ in range(5):
        router.call("A", named(host, "echo"))
    content(router.chat("B"))
    assert router.tools("A") == listed and len(fleet.loads()) == 2 and len(fleet.events("listing")) == 1


@every_host
def test_an_enabled_model_with_no_servers_lists_nothing(fleet, host):
    assert fleet.standalone({"M": {"mcp_enabled": True, **TOOL_HOSTS[host][0]}}).tools("M") == []


def test_mirrored_arguments_are_checked_against_their_headers(fleet):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    master, _ = fleet.cluster({"M": fleet.with_tools(fleet.server(tools=[tool("echo", inputSchema=schema)]))})
    assert master.call(
        "M", "echo", {"region": "é"}, modern=True, headers={"Mcp-Param-Region": "=?base64?w6k=?="}
    )
    for headers in ({}, {"Mcp-Param-Region": "e"}):
        reply = master.try_call("M", "echo", {"region": "é"}, modern=True, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, -32020)
