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
from mcp_tool_router.embedders import (
    cached_embedder,
    fastembed_embedder,
    onnx_embedder,
    sentence_transformers_embedder,
)
from tests.ranking.conftest import EXAMPLES, ranked
from tests.support.fleet import tool


def names(tools):
    return [describe_tool(tool)[0] for tool in tools]


def test_the_public_names():
    assert set(mcp_tool_router.__all__) == {
        *("ToolRouter", "Embedder", "describe_tool", "tokenize", "match_strength", "Case", "Report"),
        *("evaluate", "load_cases", "load_tools", "load_examples", "Learned", "__version__"),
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


@pytest.mark.parametrize(
    "built_in",
    [
        {"type": "web_search_preview"},
        {"type": "mcp", "server_label": "docs"},
        SimpleNamespace(type="code_interpreter"),
        {"type": "web_search_20250305", "name": "web_search"},
        {"google_search": {}},
    ],
)
def test_a_built_in_tool_is_always_sent_and_outside_the_cap(catalog, built_in):
    router = ToolRouter([built_in, *catalog], max_tools=1, on_no_match="pinned")
    assert router.select("tax") == [built_in, catalog[3]] and router.select("zebra") == [built_in]


@pytest.mark.parametrize(
    "wrong", [{"type": "function"}, {"type": "object"}, {"type": "x", "function": {}}, "get_metric", None]
)
def test_what_is_no_tool_is_named_by_its_position(catalog, wrong):
    with pytest.raises(TypeError, match=r"^tool 3: expected"):
        ToolRouter([*catalog[:2], wrong])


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


@given(
    st.lists(words, max_size=10),
    words,
    st.lists(words, max_size=3),
    st.integers(1, 7),
    st.lists(st.tuples(words, st.integers(0, 9)), max_size=6),
)
def test_select_is_the_head_of_the_ranking(descriptions, question, history, cap, calls):
    router = ToolRouter(
        [tool(f"t{n}", text) for n, text in enumerate(descriptions)], max_tools=cap, on_no_match="pinned"
    )
    unlearned = ranked(router, question, history)
    for asked, number in calls:
        router.learn(asked, names(router.tools[number : number + 1]))
    assert router.review(question, history, limit=cap).unlearned == unlearned[:cap]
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


def at_cosine(cosine, is_multilingual=False):
    """An embedder that puts every question at this cosine from every tool."""

    def embed(texts, *, query):
        signs = [1 if text.isascii() or is_multilingual else -1 for text in texts]
        return [[cosine, sign * (1 - cosine**2) ** 0.5] if query else [1, 0] for sign in signs]

    return embed


@pytest.mark.parametrize("fusion", ["score", "rrf"])
@pytest.mark.parametrize(
    ("question", "tools", "cosine", "options", "is_match"),
    [
        ("zebra", 8, 0.15, {}, False),
        ("zebra", 8, 0.2, {}, True),
        ("zebra", 500, 0.25, {}, False),
        ("zebra", 500, 0.35, {}, True),
        ("зебра", 8, 0.3, {}, False),
        ("зебра", 8, 0.4, {}, True),
        ("зебра", 8, 0.3, {"embed": at_cosine(0.3, is_multilingual=True)}, True),
        ("item3", 500, 0.05, {}, True),
        ("zebra", 500, 0.05, {"min_similarity": 0}, True),
    ],
)
def test_a_weak_best_match_is_no_match(question, tools, cosine, options, is_match, fusion):
    catalog = [tool(f"item{n}") for n in range(tools)]
    router = ToolRouter(catalog, max_tools=2, fusion=fusion, **{"embed": at_cosine(cosine), **options})
    assert bool(router.rank(question)) == is_match
    assert len(router.select(question)) == (2 if is_match else tools)


def test_only_changed_tools_are_embedded_again(catalog):
    cached = cached_embedder(embed := Topics())
    for tools in (catalog, [*catalog[1:], {**catalog[0], "description": "new"}]):
        ToolRouter(tools, embed=cached).rank("revenue")
    assert [count for count, query in embed.calls if not query][1:] == [1]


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
    assert "recall:" in without_packages(*evaluate, "--log", EXAMPLES / "log.jsonl").stdout
    for arguments, extra in (
        ([*evaluate, "--semantic"], "semantic"),
        ([*evaluate, "--embedder", "onnx"], "onnx"),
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
@pytest.mark.parametrize("embedder", [sentence_transformers_embedder, fastembed_minilm, onnx_embedder])
def test_a_real_model_finds_words_that_no_description_has(catalog, embedder):
    router = ToolRouter(catalog, max_tools=3, embed=embedder())
    for question in ("what is revenue in last 5 days", "money we made", "earnings"):
        assert "get_sales_data" in ranked(router, question)[:3]


@pytest.mark.model
def test_other_languages_fail_open_in_english_and_are_found_by_the_multilingual_model(catalog):
    questions = {
        "Wo ist mein Päckchen?": "track_shipment",
        "¿Cuántas unidades quedan en el almacén?": "get_stock_level",
        "Где моя посылка?": "track_shipment",
        "上个月的销售额是多少": "get_sales_data",
    }
    english = ToolRouter(catalog, max_tools=2, embed=onnx_embedder())
    embed = sentence_transformers_embedder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    multilingual = ToolRouter(catalog, max_tools=2, embed=embed)
    for question, right in questions.items():
        assert english.select(question) == catalog and right in ranked(multilingual, question)[:2]
    assert english.rank("Ha, that's funny.") == []


@pytest.mark.model
def test_onnx_gives_a_text_one_vector_from_the_hub_or_a_folder_and_then_needs_no_hub(tmp_path):
    [alone] = onnx_embedder(cache_dir=str(tmp_path))(["a parcel"], query=True)
    [folder] = tmp_path.glob("models--*/snapshots/*")
    assert list(onnx_embedder(str(folder))(["a parcel", "tax " * 900], query=True)[0]) == list(alone)
    evaluate = ["eval", "--tools", EXAMPLES / "tools.json", "--cases", EXAMPLES / "cases.csv"]
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "mcp_tool_router", *evaluate, "--embedder", "ONNX", "--min-recall", "1"]
    assert subprocess.run([*command, "--max-tools", "3"], env=offline, capture_output=True).returncode == 0
    with pytest.raises(OSError, match=r"cannot load .* \(it has none of onnx/model_quantized"):
        onnx_embedder(str(tmp_path))


@pytest.mark.model
def test_what_one_embedder_learned_serves_the_same_model_on_the_other(catalog):
    taught = ToolRouter(catalog, embed=onnx_embedder())
    for question in ("the espresso machine is leaking", "our kettle has stopped working"):
        taught.learn(question, ["get_metric"])
    question = "order a new coffee maker"  # it has no word of theirs
    plain = ToolRouter(catalog, embed=sentence_transformers_embedder())
    router = ToolRouter(catalog, embed=plain.embed, learned=taught.learned)
    assert dict(router.rank(question))["get_metric"] > dict(plain.rank(question)).get("get_metric", 0) + 0.5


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
