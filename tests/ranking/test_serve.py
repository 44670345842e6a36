"""The FastMCP transform, the proxy, and the client configs that it reads."""

import json
import re
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from fastmcp import Client, FastMCP
from fastmcp.client.transports import StdioTransport
from fastmcp.server.transforms.search import BM25SearchTransform
from hypothesis import given
from hypothesis import strategies as st

from mcp_tool_router import RouterSearchTransform, ToolRouter
from mcp_tool_router._client_config import load_servers
from mcp_tool_router._names import public_names
from mcp_tool_router._upstreams import fetch_tools
from mcp_tool_router.cli import main
from tests.ranking.conftest import EXAMPLES
from tests.support.fleet import tool, toolset
from tests.support.processes import free_port, until


async def search(client, query):
    result = await client.call_tool("search_tools", {"query": query})
    return [found["name"] for found in result.structured_content["result"]]


@pytest.mark.parametrize(
    ("transform", "found"), [(BM25SearchTransform, []), (RouterSearchTransform, ["get_inventory_value"])]
)
async def test_the_transform_finds_a_typo_that_fastmcps_own_misses(catalog, transform, found):
    server = FastMCP("shop")
    for entry in catalog:
        server.tool(lambda: "ran", name=entry["name"], description=entry["description"])
    server.add_transform(transform(max_results=8, always_visible=["ping"]))
    async with Client(server) as client:
        assert {tool.name for tool in await client.list_tools()} == {"ping", "search_tools", "call_tool"}
        assert await search(client, "inventroy worth") == found
        server.tool(lambda: "ran", name="feed_zebra")
        assert await search(client, "zebra") == ["feed_zebra"]


async def test_serve_proxies_an_editors_config_and_outlives_a_broken_server(fleet):
    def entry(name, **options):
        return json.dumps(fleet.server(name, **options)["definition"])

    local = [tool("search", "Find a stable"), tool("echo"), tool("crash")]
    remote = fleet.http_server(
        tools=[tool("search", "Find a horse"), tool("odd.name", "Polish a saddle")], mode="sessions"
    )
    (config := fleet.home / "mcp.json").write_text(f"""\ufeff{{
      // as VS Code saves it
      "servers": {{
        "local": {entry("local", tools=local, disabledTools=["crash"])},
        "odd": {{"command": "x", "env": {{"KEY": "${{input:key}}"}}}},
        "asking": {entry("asking", tools=[tool("ask", asks={"a": {}})], mode="modern", prefix="my_")},
        "remote": {{"type": "http", "url": "{remote["definition"]["url"]}"}},
        "broken": {entry("broken", mode="exit")},
        "off": {{"command": "touch", "args": ["{fleet.home}/started"], "disabled": true}},
      }},
    }}""")
    arguments = ["-m", "mcp_tool_router", "serve", "--config", str(config)]
    log = fleet.home / "log"
    async with Client(StdioTransport(sys.executable, arguments, keep_alive=False, log_file=log)) as client:
        assert {tool.name for tool in await client.list_tools()} == {"search_tools", "call_tool"}
        assert [(await search(client, word))[0] for word in ("stable", "horse", "saddle")] == [
            "local_search",
            "remote_search",
            "odd_name",
        ]
        result = await client.call_tool("call_tool", {"name": "echo", "arguments": {"n": 2**70}})
        assert result.structured_content == {"n": 2**70}
        for arguments, message in (
            ({"name": "crash"}, "Unknown tool"),
            ({"name": "echo", "tag": "stray"}, "tag"),
            ({"name": "my_ask"}, "asks for more input"),
        ):
            assert message in (await client.call_tool_mcp("call_tool", arguments)).content[0].text
        fleet.open("expire")
        assert not (await client.call_tool_mcp("call_tool", {"name": "odd_name"})).is_error
    assert [event["name"] for event in fleet.events("tool")] == ["echo", "ask", "odd.name"]
    assert (
        "'broken'" in log.read_text() and "'odd'" in log.read_text() and not (fleet.home / "started").exists()
    )


def write_config(fleet, catalog):
    (config := fleet.home / "mcp.json").write_text(
        json.dumps({"mcpServers": {"S": fleet.server(tools=catalog)["definition"]}})
    )
    return str(config)


def test_over_http_serve_checks_origin_and_key(fleet, catalog, capsys):
    options = [
        "serve",
        "--config",
        write_config(fleet, catalog),
        "--transport",
        "http",
        "--port",
        str(port := free_port()),
    ]
    assert main([*options, "--host", "0.0.0.0"]) == 2 and "--key" in capsys.readouterr().err

    def status(**headers):
        with suppress(httpx.TransportError):
            ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
            return httpx.post(f"http://127.0.0.1:{port}/mcp", json=ping, headers=headers).status_code

    with subprocess.Popen([sys.executable, "-m", "mcp_tool_router", *options, "--key", "k"]) as proxy:
        try:
            assert until(status, 60) == 401
            assert status(Authorization="Bearer k") == 200
            assert status(Authorization="Bearer k", Origin="https://evil.example") == 403
        finally:
            proxy.terminate()


def test_eval_can_ask_live_servers(fleet, catalog, capfd):
    assert (
        main(
            [
                "eval",
                "--config",
                write_config(fleet, catalog),
                "--cases",
                str(EXAMPLES / "cases.csv"),
                "--json",
            ]
        )
        == 0
    )
    assert json.loads(capfd.readouterr().out)["total_tools"] == 8


async def test_two_servers_of_one_package_do_not_have_npx_install_it_at_once(fleet, capfd):
    servers = [
        fleet.npx_server("code", "slow"),
        fleet.npx_server("docs", "slow"),
        fleet.npx_server("z", "other"),
    ]
    (config := fleet.home / "mcp.json").write_text(json.dumps(toolset(*servers)))
    fleet.later(lambda: fleet.wait_for("server") and fleet.open("install"))
    assert [found.name for found in await fetch_tools(load_servers(config, {}))] == ["code", "docs", "z"]
    assert len(fleet.events("install")) == 2 and capfd.readouterr().err.count("npm warn") == 2


@pytest.fixture
def load(tmp_path):
    def load(entry):
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"S": entry}}))
        return load_servers(tmp_path / "mcp.json", {"X": "set"})[0]

    return load


def test_an_escaped_emoji_is_one_character_and_a_no_break_space_in_a_header_is_named(load):
    assert load({"command": "x", "args": ["\U0001f434"]}).args == ["\U0001f434"]
    with pytest.raises(ValueError, match=r"headers\.Authorization must be printable ASCII"):
        load({"url": "http://h", "headers": {"Authorization": "Bearer\xa0key"}})


@pytest.mark.parametrize(
    "entry",
    [
        {"serverUrl": "http://h"},
        {"httpUrl": "http://h"},
        {"type": "streamableHttp", "url": "http://h", "timeout": 5},
    ],
)
def test_each_clients_spelling_of_an_http_server(load, entry):
    assert (load(entry).transport, load(entry).url) == ("http", "http://h")


def test_variables_expand_and_an_unset_one_names_its_server(load):
    assert load({"command": "c", "args": ["${X}", "${env:X}", "$X", "${Y:-d}"]}).args == [
        "set",
        "set",
        "set",
        "d",
    ]
    for variable in ("${Y}", "${input:key}"):
        with pytest.raises(ValueError, match="server 'S'"):
            load({"command": "c", "env": {"K": variable}})


awkward = st.sampled_from(["a", "b", "a_b", "a.b", "call_tool", "x" * 70]) | st.text(min_size=1, max_size=4)


@given(st.lists(st.tuples(awkward, awkward), unique=True, max_size=6))
def test_proxied_names_are_safe_and_distinct_and_a_new_server_renames_nothing(tools):
    names = public_names(tools)
    assert len(set(names)) == len(tools) and all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert public_names([*tools, ("new", "unrelated")]) == [*names, "unrelated"]


async def test_serve_learns_across_restarts_and_never_overwrites_another_file(fleet, capsys):
    config, file = fleet.home / "mcp.json", fleet.home / "new/learned.json"
    config.write_text(json.dumps(toolset(fleet.server(tools=[tool("echo"), tool("fail"), tool("apple")]))))
    arguments = ["serve", "--config", str(config), "--learn"]

    def proxy():
        command = ["-m", "mcp_tool_router", *arguments, str(file)]
        return Client(StdioTransport(sys.executable, command, keep_alive=False, log_file=fleet.home / "log"))

    async with proxy() as client:
        assert await search(client, "parrot") == [] and await search(client, "echo") == ["echo"]
        assert (await client.call_tool("call_tool", {"name": "fail"}, raise_on_error=False)).is_error
        elsewhere = ToolRouter([tool("apple")])  # as another proxy would leave it
        elsewhere.learn("fruit", ["apple"])
        elsewhere.learned.save(file)
        await client.call_tool("call_tool", {"name": "echo"})
    async with proxy() as client:
        assert await search(client, "parrot") == ["echo"] and await search(client, "fruit") == ["apple"]
    assert main([*arguments, str(config)]) == 2 and "mcpServers" in config.read_text()
    assert "is not what a router has learned" in capsys.readouterr().err


async def test_serve_ranks_by_a_file_of_examples_and_warns_of_those_that_it_skips(fleet, catalog):
    (config := fleet.home / "mcp.json").write_text(json.dumps(toolset(fleet.server(tools=catalog[:3]))))
    arguments = ["-m", "mcp_tool_router", "serve", "--config", str(config)]
    arguments += ["--examples", str(EXAMPLES / "examples.jsonl")]
    transport = StdioTransport(sys.executable, arguments, keep_alive=False, log_file=fleet.home / "serve.log")
    async with Client(transport) as client:
        assert (await search(client, "how is business"))[0] == "get_sales_data"
    assert "lacks: 'create_ticket', 'track_shipment'" in (fleet.home / "serve.log").read_text()
