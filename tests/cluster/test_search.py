"""Ranking as the nodes serve it."""

import json
import re
from pathlib import Path

import pytest

from mcp_tool_router import ToolRouter
from tests.support.fleet import tool
from tests.support.processes import spawned, until
from tests.support.router import FAKES

CATALOG = json.loads((Path(__file__).parents[2] / "examples/tools.json").read_text())


@pytest.fixture(scope="module")
def master(shared_fleet):
    return shared_fleet.cluster({"M": shared_fleet.with_tools(shared_fleet.server(tools=CATALOG))})[0]


def select(master, query, **options):
    reply = master.admin("tools/select", model="M", query=query, **options)
    assert reply.status_code == 200, reply.text
    return reply.json()["tools"]


def names(tools):
    return [tool["name"] for tool in tools]


def search(master, query):
    return master.search("M", query)


@pytest.mark.parametrize("modern", [False, True])
def test_search_mode_lists_two_tools_and_those_always_visible(master, modern):
    assert master.tool_names("M", mode="search", modern=modern) == ["call_tool", "search_tools"]
    listed = master.tool_names("M", mode="search", modern=modern, always_visible="ping, get_metric")
    assert listed == ["call_tool", "get_metric", "ping", "search_tools"]
    assert (
        "typo"
        in master.mcp("M", "tools/list", mode="search", always_visible="typo").json()["error"]["message"]
    )


def test_search_finds_a_tool_and_call_tool_runs_it(master):
    assert search(master, "inventroy worth")[0] == "get_inventory_value" and search(master, "zebra") == []
    wrapped = {"name": "get_inventory_value", "arguments": {"n": 2**70}}
    assert master.call_json("M", "call_tool", wrapped, mode="search") == {"n": 2**70}
    assert master.call("M", "call_tool", {"name": 5}, mode="search")["isError"]
    assert (
        master.try_call("M", "call_tool", {"name": "call_tool"}, mode="search").json()["error"]["code"]
        == -32602
    )


def test_select_gives_each_providers_format(master):
    stock = next(tool for tool in CATALOG if tool["name"] == "get_stock_level")
    named, schema = {key: stock[key] for key in ("name", "description")}, stock["inputSchema"]
    for shape, expected in {
        "mcp": stock,
        "openai": {"type": "function", "function": {**named, "parameters": schema}},
        "anthropic": {**named, "input_schema": schema},
        "gemini": {**named, "parameters": schema},
    }.items():
        assert select(master, "how much stock is in warehouse B?", max_tools=1, format=shape) == [expected]


def test_select_takes_history_pins_and_an_order_and_fails_open(master):
    assert "get_sales_data" in names(
        select(master, "and last month?", history=["sales by category"], max_tools=2)
    )
    pinned = {"query": "tax", "max_tools": 1, "always_include": ["create_ticket"]}
    assert names(select(master, **pinned)) == ["create_ticket", "get_metric"]
    assert names(select(master, **pinned, order="rank")) == ["get_metric", "create_ticket"]
    everything = sorted(names(CATALOG), reverse=True)
    assert names(select(master, "tax", always_include=everything * 2, order="rank")) == everything
    assert (
        len(select(master, "zebra")) == len(CATALOG) and select(master, "zebra", on_no_match="pinned") == []
    )


@pytest.mark.parametrize("on_no_match", ["all", "pinned"])
@pytest.mark.parametrize("pinned", [[], ["get_metric"], ["ping", "create_ticket"]])
@pytest.mark.parametrize("query", ["tax", "zebra", "stock and sales", ""])
def test_a_node_selects_what_the_library_would(master, query, pinned, on_no_match):
    options = {"max_tools": 2, "always_include": pinned, "on_no_match": on_no_match}
    expected = ToolRouter(CATALOG, **options).select(query)
    assert names(select(master, query, **options)) == sorted(names(expected))


@pytest.mark.parametrize(
    "wrong", [{"format": "xml"}, {"max_tools": 0}, {"always_include": ["nope"]}, {"max": 1}]
)
def test_a_bad_selection_is_400(master, wrong):
    assert master.admin("tools/select", model="M", query="tax", **wrong).status_code == 400


def test_names_that_a_provider_refuses_are_replaced_in_a_selection_and_taken_back_in_a_call(fleet):
    schema = {"type": "object", "properties": {"$filter": {"type": "string"}}, "required": ["$filter"]}
    real = ["orders.list", "orders_list", "x" * 70]
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(tools=[tool(n, inputSchema=schema) for n in real]))}
    )
    key = router.add_key("ann", tools=["orders.*"])
    selected = select(router, "nothing fits", format="anthropic")
    for name, declaration in zip(real, selected, strict=True):
        [argument] = declaration["input_schema"]["required"]
        assert re.fullmatch(r"[\w-]{1,64}", declaration["name"]) and argument != "$filter"
        assert router.call_json("M", declaration["name"], {argument: name}, modern=True) == {"$filter": name}
        assert fleet.events("tool")[-1]["name"] == name
        assert ("result" in router.try_call("M", declaration["name"], key=key).json()) == (
            name == "orders.list"
        )
    assert router.tool_names("M") == real


def test_listing_and_search_follow_the_servers_tools(fleet):
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(tools=[tool("notify"), tool("apple"), tool("bean")]))}
    )
    assert search(router, "apple") == ["apple"]
    for description in ("cherry", "a stone fruit"):
        tools = [tool("cherry", description), tool("date"), tool("notify")]
        fleet.write_tools("S", tools)
        router.call("M", "notify")
        until(lambda tools=tools: router.tools("M") == tools)
        assert search(router, "apple") == [] and search(router, "date") == ["date"]
    assert search(router, "fruit") == ["cherry"]


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_a_backends_tools_are_read_again_at_each_load(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=[tool("apple")]), host=host)})
    assert search(router, "apple")
    fleet.write_tools("S", [tool("cherry")])
    router.admin("unload", model="M")
    router.admin("load", model="M")
    assert search(router, "cherry") and not search(router, "apple")


def test_a_node_whose_embedding_model_cannot_load_ranks_by_keywords_and_says_so(fleet):
    model = fleet.with_tools(fleet.server(tools=CATALOG))
    router = fleet.standalone(
        {"M": model}, ranking={"embedding_model": str(fleet.home)}, env={"HF_HUB_OFFLINE": "1"}
    )
    assert search(router, "tax")[0] == "get_metric"
    assert "keywords alone" in until(lambda: router.nodes()[0]["ranking_error"], 100)


def test_meaning_returns_after_the_embedder_fails_to_load_or_raises(fleet):
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(tools=CATALOG))},
        ranking={"embedding_model": str(fleet.home / "embedder")},
        env={"PYTHONPATH": str(FAKES / "libraries")},
        launch=spawned,
    )
    until(lambda: router.nodes()[0]["ranking_error"])
    (fleet.home / "embedder").mkdir()
    until(lambda: "meaning" in router.nodes()[0]["ranking"])
    assert search(router, "tax overflow")[0] == "get_metric"
    assert "not enough memory" in until(lambda: router.nodes()[0]["ranking_error"])
    assert search(router, "revenue")[0] == "get_sales_data"
    until(lambda: not router.nodes()[0]["ranking_error"])


def test_keywords_answer_while_a_large_catalog_is_embedded(fleet):
    many = [*CATALOG, *(tool(f"filler_{number}", "It embeds slowly.") for number in range(400))]
    (folder := fleet.home / "shared/embedder").mkdir()
    router = fleet.standalone(
        {"M": fleet.with_tools(fleet.server(tools=many))},
        ranking={"embedding_model": str(folder)},
        env={"PYTHONPATH": str(FAKES / "libraries")},
        launch=spawned,
    )
    until(lambda: "meaning" in router.nodes()[0]["ranking"])
    assert search(router, "tax")[0] == "get_metric" and "get_sales_data" not in search(router, "revenue")
    (folder / "go").touch()
    until(lambda: search(router, "revenue")[:1] == ["get_sales_data"])


@pytest.mark.model
@pytest.mark.parametrize(
    "ranking", [{"embedding_model": "sentence-transformers/all-MiniLM-L6-v2"}, {"embedder": "onnx"}]
)
def test_an_embedding_model_turns_on_meaning(fleet, ranking):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(tools=CATALOG))}, ranking=ranking)
    until(lambda: "meaning" in router.nodes()[0]["ranking"], 110)
    assert "get_sales_data" in search(router, "what is revenue in the last 5 days")[:3]
    assert len(select(router, "Где моя посылка?", max_tools=2)) == len(CATALOG)
