import base64
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mcp_types
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mcp_tool_router
from mcp_tool_router import ToolRouter, describe_tool, match_strength, tokenize
from mcp_tool_router.embedders import cached_embedder, fastembed_embedder, sentence_transformers_embedder
from tests.ranking.conftest import EXAMPLES
from tests.support.fleet import tool


def names(tools):
    return [describe_tool(tool)[0] for tool in tools]


def ranked(router, *arguments):
    return [name for name, _ in router.rank(*arguments)]


def test_the_public_names():
    assert set(mcp_tool_router.__all__) == {
        *("ToolRouter", "Embedder", "describe_tool", "tokenize", "match_strength", "Case", "Report"),
        *("evaluate", "load_cases", "load_tools", "Learned", "__version__"),
    }


SHAPES = {
    "mcp": lambda name, text, schema: {"name": name, "description": text, "inputSchema": schema},
    "mcp object": lambda name, text, schema: mcp_types.Tool(name=name, description=text, input_schema=schema),
    "openai": lambda name, text, schema: {
        "type": "function",
        "function": {"name": name, "description": text, "parameters": schema},
    },
    "responses": lambda name, text, schema: {
        "type": "function",
        "name": name,
        "description": text,
        "parameters": schema,
    },
    "anthropic": lambda name, text, schema: {"name": name, "description": text, "input_schema": schema},
    "gemini object": lambda name, text, schema: SimpleNamespace(
        name=name, description=text, parameters=SimpleNamespace(**schema)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_select_gives_back_the_very_objects_in_catalog_order(catalog, shape):
    tools = [SHAPES[shape](t["name"], t["description"], t["inputSchema"]) for t in catalog]
    before = repr(tools)
    selected = ToolRouter(iter(tools), max_tools=2).select("a ticket about tax")  # tax is an enum value
    assert list(map(id, selected)) == [id(tools[3]), id(tools[6])] and repr(tools) == before


@pytest.mark.parametrize(
    ("question", "best"),
    [
        ("how much stock is in warehouse B?", "get_stock_level"),
        ("inventroy worth", "get_inventory_value"),
        ("tax", "get_metric"),
        ("sale", "get_sales_data"),
        ("TRACKING shipments", "track_shipment"),
        (f"{base64.b64encode(bytes(range(256)) * 400).decode()} where is this parcel?", "track_shipment"),
    ],
    ids=lambda value: value[-30:],
)
def test_the_best_tool(catalog, question, best):
    assert ranked(ToolRouter(catalog), question)[0] == best


def test_each_match_mode_turns_the_looser_ones_off(catalog):
    found = {
        match: [
            bool(ToolRouter(catalog, match=match).rank(word)) for word in ("inventory", "invent", "inventroy")
        ]
        for match in ("exact", "prefix", "fuzzy")
    }
    assert found == {"exact": [True, False, False], "prefix": [True, True, False], "fuzzy": [True] * 3}


def test_pinned_tools_are_outside_the_cap_and_no_match_fails_open(catalog):
    options = {"max_tools": 1, "always_include": ["get_user_profile"]}
    assert names(ToolRouter(catalog, **options).select("the user's tax")) == [
        "get_metric",
        "get_user_profile",
    ]
    assert ToolRouter(catalog, **options).select("revenue") == catalog
    assert names(ToolRouter(catalog, **options, on_no_match="pinned").select("revenue")) == [
        "get_user_profile"
    ]


def test_a_follow_up_keeps_its_topic_and_a_new_topic_is_not_drowned(catalog):
    router = ToolRouter(catalog, max_tools=1)
    assert names(router.select("and last month?", history=["sales by category"])) == ["get_sales_data"]
    assert names(router.select("and yesterday?", ["sales by category", "and last month?"])) == [
        "get_sales_data"
    ]
    assert names(router.select("where is my parcel?", ["sales totals by category"] * 50)) == [
        "track_shipment"
    ]


def test_rare_words_count_more_shorter_descriptions_win_and_ties_keep_catalog_order():
    texts = {"t1": "apple pear plum fig", "t2": "apple", "t4": "apple", "t3": "quince"}
    assert ranked(ToolRouter(map(tool, texts, texts.values())), "apple quince") == ["t3", "t2", "t4", "t1"]


def test_nested_schemas_and_scripts_without_spaces_are_searched():
    nested = {"properties": {"a": {"items": {"anyOf": [{"enum": ["giraffe"]}]}}}}
    router = ToolRouter([tool("deep", inputSchema=nested), tool("weather", "查询城市天气")])
    assert (ranked(router, "giraffe"), ranked(router, "北京今天天气怎么样")) == (["deep"], ["weather"])


def test_the_helpers():
    assert tokenize("Find getSalesData of the_Café, x") == ["sales", "data", "café"]
    pairs = [("sale", "sale"), ("sale", "sales"), ("inventroy", "inventory"), ("cat", "car")]
    assert [match_strength(*pair) for pair in pairs] == [1.0, 0.9, 0.7, 0]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_tools": 0}, ValueError),
        ({"match": "loose"}, ValueError),
        ({"on_no_match": "none"}, ValueError),
        ({"always_include": ["absent"]}, ValueError),
        ({"tools": [tool("a"), tool("a")]}, ValueError),
        ({"tools": [{"description": "nameless"}]}, TypeError),
        ({"embed": "a model"}, TypeError),
    ],
)
def test_bad_arguments(catalog, options, error):
    with pytest.raises(error):
        ToolRouter(**{"tools": catalog, **options})


def test_threads_get_the_answers_that_one_thread_gets(catalog):
    questions = [f"inventroy stok{n} parcel tax" for n in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ToolRouter(catalog).rank, questions)) == list(
            map(ToolRouter(catalog).rank, questions)
        )


words = st.lists(
    st.sampled_from(["sales", "tax", "get", "stok", "é", "7", "a b c. "]) | st.text(max_size=6), max_size=8
).map(" ".join)


@given(st.lists(words, max_size=8), words, st.lists(words, max_size=3), st.integers(1, 4))
def test_select_is_the_head_of_the_ranking(descriptions, question, history, cap):
    router = ToolRouter(
        [tool(f"t{n}", text) for n, text in enumerate(descriptions)], max_tools=cap, on_no_match="pinned"
    )
    ranking = router.rank(question, history)
    assert all(score > 0 for _, score in ranking) and ranking == sorted(ranking, key=lambda pair: -pair[1])
    assert router.rank(question, history, limit=cap) == ranking[:cap]
    assert names(router.select(question, history)) == sorted(name for name, _ in ranking[:cap])


class Topics:
    """An embedder with one dimension for money, one for parcels and one for all else."""

    def __init__(self):
        self.calls = []

    def __call__(self, texts, *, query):
        self.calls.append((len(texts), query))
        groups = (("sales", "revenue"), ("shipment", "package"))
        return [[*(any(word in text.lower() for word in group) for group in groups), 0.1] for text in texts]


@pytest.mark.parametrize("options", [{}, {"fusion": "rrf"}])
def test_a_tool_found_either_way_makes_the_list(catalog, options):
    router = ToolRouter(catalog, max_tools=2, embed=Topics(), min_similarity=0.5, **options)
    assert names(router.select("revenue and tax")) == ["get_sales_data", "get_metric"]


def test_rrf_k_turns_on_reciprocal_rank_fusion(catalog):
    router = ToolRouter(catalog, embed=Topics(), rrf_k=10, min_similarity=0.5)
    assert router.rank("sales") == [("get_sales_data", pytest.approx(2 / 11))]


def test_tools_are_embedded_once_at_the_first_question_and_questions_are_cached(catalog):
    router = ToolRouter(catalog, embed=(embed := Topics()))
    assert embed.calls == [] and router.rank("of the") == []
    assert router.rank("revenue") == router.rank("revenue") and [query for _, query in embed.calls] == [
        False,
        True,
    ]


def test_min_similarity_lets_an_unrelated_question_fall_through(catalog):
    money_and_parcels = [catalog[0], catalog[5]]
    assert ToolRouter(money_and_parcels, embed=Topics()).rank("zebra")
    assert not ToolRouter(money_and_parcels, embed=Topics(), min_similarity=0.5).rank("zebra")


def test_only_changed_tools_are_embedded_again(catalog):
    cached = cached_embedder(embed := Topics())
    for tools in (catalog, [*catalog[1:], {**catalog[0], "description": "new"}]):
        ToolRouter(tools, embed=cached).rank("revenue")
    assert [count for count, query in embed.calls if not query] == [16, 1]


@pytest.mark.parametrize(
    "embed", [lambda texts, query: [[1]], lambda texts, query: [[1] * (1 + query)] * len(texts)]
)
def test_an_embedder_with_the_wrong_count_or_lengths_is_an_error(catalog, embed):
    with pytest.raises(ValueError, match="embed gave"):
        ToolRouter(catalog, embed=embed).rank("tax")


def without_packages(*arguments):
    """-S hides every installed package, as after `pip install --no-deps`."""
    command = [sys.executable, "-S", "-m", "mcp_tool_router", *arguments]
    return subprocess.run(command, cwd=EXAMPLES.parent / "node", capture_output=True, text=True)


def test_keyword_ranking_needs_the_standard_library_alone_and_a_missing_extra_is_one_line():
    evaluate = ["eval", "--tools", EXAMPLES / "tools.json", "--cases", EXAMPLES / "cases.csv"]
    assert "recall:" in without_packages(*evaluate).stdout
    for arguments, extra in (
        ([*evaluate, "--semantic"], "semantic"),
        (["serve", "--config", "x"], "fastmcp"),
    ):
        result = without_packages(*arguments)
        assert (
            result.returncode == 2
            and result.stderr.count("\n") == 1
            and f"pip install '.[{extra}]'" in result.stderr
        )


def fastembed_minilm():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    return fastembed_embedder(name)


@pytest.mark.model
@pytest.mark.parametrize("embedder", [sentence_transformers_embedder, fastembed_minilm])
def test_a_real_model_finds_words_that_no_description_has(catalog, embedder):
    router = ToolRouter(catalog, max_tools=3, embed=embedder())
    for question in ("what is revenue in last 5 days", "money we made", "earnings"):
        assert "get_sales_data" in names(router.select(question))


@pytest.mark.model
def test_a_model_that_wants_prompts_gets_them():
    from sentence_transformers import SentenceTransformer

    name = "intfloat/e5-small-v2"
    embed, raw = (
        sentence_transformers_embedder(name),
        SentenceTransformer(name).encode(["query: hi", "passage: hi"]),
    )
    assert [embed(["hi"], query=query)[0] for query in (True, False)] == [
        pytest.approx(row, abs=1e-5) for row in raw
    ]
