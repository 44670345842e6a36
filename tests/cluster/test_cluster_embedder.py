"""Ranking by meaning with a model that the cluster serves."""

from itertools import count

import pytest

from tests.cluster.test_search import CATALOG
from tests.support.fleet import tool, toolset
from tests.support.processes import until

ON = {"embedder": "cluster", "embedding_model": "Embedder"}


def start(fleet, tools=CATALOG, on="master"):
    """The tools and the model are on different nodes."""
    master = fleet.master(ranking=ON if on == "master" else {})
    gpu = fleet.node("gpu", {"Embedder.model.yaml": fleet.ranking_model()})
    shop = {"shop.mcp.json": toolset(fleet.server(tools=tools))}
    node = fleet.node("tools", shop, ranking=ON if on == "node" else {})
    until(lambda: "meaning (Embedder)" in ranking_of(master)["ranking"])
    return master, gpu, node


def ranking_of(master):
    return until(lambda: master.nodes(node_id="tools", state="up"))[0]


def embedded(fleet):
    return [text for event in fleet.events("embed") for text in event["texts"]]


def finds_by_meaning(master, name="get_sales_data"):
    return master.search("shop", "revenue")[:1] == [name]


@pytest.mark.parametrize("on", ["master", "node"])
def test_a_catalog_is_embedded_ahead_of_its_first_question_and_once_across_restarts(fleet, on):
    master, _, node = start(fleet, on=on)
    master.tools("shop")
    until(lambda: "get sales data" in embedded(fleet))
    assert finds_by_meaning(master) and master.used("(ranking)")[1] > len(CATALOG)
    node.stop()
    node.start()
    until(lambda: "meaning" in ranking_of(master)["ranking"] and finds_by_meaning(master))
    assert embedded(fleet).count("get sales data") == 1


def test_small_talk_is_no_match_although_every_cosine_is_high(fleet):
    master, *_ = start(fleet)
    assert finds_by_meaning(master) and master.search("shop", "lovely morning") == []
    assert "lovely morning" in embedded(fleet)


def test_keywords_answer_while_the_model_is_away_or_slow(fleet):
    master, gpu, _ = start(fleet)
    assert finds_by_meaning(master)
    assert master.search("shop", "stall the tax")[0] == "get_metric"
    until(lambda: finds_by_meaning(master))
    gpu.stop()
    assert master.search("shop", "tax")[0] == "get_metric"
    assert "Embedder" in until(lambda: ranking_of(master)["ranking_error"]) and not finds_by_meaning(master)
    gpu.start()
    until(lambda: finds_by_meaning(master) and not ranking_of(master)["ranking_error"], 30)


def test_a_question_never_evicts_a_model_for_the_embedder(fleet):
    models = {
        "Embedder.model.yaml": fleet.ranking_model(gpus=1),
        "Chat": {},
        "shop.mcp.json": toolset(fleet.server(tools=CATALOG)),
    }
    router = fleet.standalone(models, ranking=ON, backend={"gpus": [0]})
    until(lambda: finds_by_meaning(router))
    assert router.chat("Chat").is_success and router.search("shop", "tax")[0] == "get_metric"
    assert "without evicting" in until(lambda: router.nodes()[0]["ranking_error"])
    assert router.loaded_on("Chat") and not router.loaded_on("Embedder")


def test_another_model_under_the_same_id_gets_new_vectors(fleet):
    master, gpu, _ = start(fleet)
    assert finds_by_meaning(master)
    gpu.write_model("Embedder.model.yaml", fleet.ranking_model("--means", "ticket"))
    new_questions = (f"revenue {number}" for number in count())
    until(lambda: master.search("shop", next(new_questions))[:1] == ["create_ticket"])
    assert finds_by_meaning(master, "create_ticket")


def test_odd_text_and_examples_are_embedded_too(fleet):
    odd = [tool("_", ""), tool("long", "word " * 20_000), tool("apple", "[selas eht wohs]")]
    models = {
        "Embedder.model.yaml": fleet.ranking_model(),
        "shop.mcp.json": toolset(fleet.server(tools=[*odd, *CATALOG[1:]])),
    }
    router = fleet.standalone(models, ranking=ON | {"examples_model": "Embedder"})
    until(lambda: finds_by_meaning(router, "apple"))
    assert all(0 < len(text) <= 8000 for text in embedded(fleet))
