"""What a router learns, how it is kept, and what it must never do to the other tools."""

import base64
import copy
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_tool_router import Learned, ToolRouter
from mcp_tool_router._imprint import Imprint
from mcp_tool_router._sums import HALF_LIFE_DAYS, MAX_COUNTS, MAX_TOOLS
from mcp_tool_router.credit import FOLLOW_SECONDS, RETRY_SECONDS, Question, RecentQuestions, Repeats, Review
from tests.ranking.conftest import ranked
from tests.support.fleet import tool

DAY = 86_400
FRUIT = [tool(f"t{n}", " ".join(["apple"] + ["filler"] * n)) for n in range(6)]  # `apple` ranks them in order
OTHERS = [tool(f"other{n}") for n in range(8)]


def by_topic(shift=0):
    """An embedder to which synonyms are one word. Each shift is another model."""

    def embed(texts, *, query):
        rows = [[0.0] * 64 for _ in texts]
        for row, text in zip(rows, texts, strict=True):
            for word in text.lower().replace("turnover", "takings").split():
                row[(zlib.crc32(word.encode()) + shift) % 64] += 1
        return rows

    return embed


def test_a_call_makes_its_tool_findable_by_the_words_that_were_asked(catalog):
    router, before = ToolRouter(catalog), ToolRouter(catalog).rank("open a ticket about tax")
    assert router.select("our revenues") == catalog
    router.learn("what was the revenue?", ["get_sales_data"])
    assert router.select("our revenues") == [catalog[0]] and router.rank("open a ticket about tax") == before
    assert ranked(router, "and last month?", ["revenue"]) == ["get_sales_data"]
    review = router.review("revenue", limit=3)
    assert (review.ranked, review.unlearned) == (["get_sales_data"], [])


def test_one_learned_word_among_many_strange_ones_still_fails_open(catalog):
    router = ToolRouter(catalog)
    for thing in ("Umsatz", "Erlöse", "Verkäufe"):
        router.learn(f"zeige bitte {thing}", "get_sales_data")
    assert router.select("wo bleibt bitte mein Paket") == catalog
    for each in catalog:
        router.learn("danke", each["name"])
    assert router.rank("danke") == []  # it has led everywhere


def test_filler_and_numbers_teach_nothing_and_an_unknown_tool_is_an_error(catalog):
    router = ToolRouter([*catalog, {"type": "web_search"}])
    for query, names in (
        ("and last month?", ["ping"]),
        ("4471", ["ping"]),
        ("news", ["web_search"]),
        ("tax", []),
    ):
        router.learn(query, names)
    with pytest.raises(ValueError, match="not in the catalog: Ping"):
        router.learn("tax", ["get_metric", "Ping"])
    assert router.learned.calls == {}


@pytest.mark.parametrize("options", [{}, {"embed": by_topic()}, {"embed": by_topic(), "fusion": "rrf"}])
def test_tools_that_are_never_called_fall_one_place_at_most(options):
    router = ToolRouter([*FRUIT, *OTHERS], **options)
    before = ranked(router, "apple")[:4]
    for other in OTHERS * 9:
        router.learn("apple", [other["name"]])
        router.learn(f"apple {other['name']}", [other["name"]])
    after = ranked(router, "apple")
    assert all(after.index(name) <= place + 1 for place, name in enumerate(before))
    if not options:
        assert after[1:5] == before and after[5].startswith("other")


def test_a_called_tool_gives_way_before_one_that_never_was():
    router = ToolRouter([*FRUIT, *OTHERS])
    for n in range(20):
        router.learn(f"pear{n}", ["t2"])
        router.learn("apple", [f"other{n % 4}"])
    assert ranked(router, "apple")[:5] == ["other0", "t0", "t1", "t3", "t4"]


def test_the_best_tool_is_guarded_however_often_it_was_called():
    router = ToolRouter([*FRUIT, *OTHERS])
    for n in range(20):
        router.learn(f"pear{n}", ["t0"])
        router.learn("apple", [f"other{n % 4}"])
    assert ranked(router, "apple")[1] == "t0"


def test_a_wrong_call_repeated_does_not_drown_what_others_taught(catalog):
    router = ToolRouter(catalog, max_tools=2)
    for _ in range(4):
        router.learn("revenue", ["get_sales_data"])
    for _ in range(1000):
        router.learn("revenue", ["ping"])
    scores = dict(router.rank("revenue"))
    assert scores["get_sales_data"] > scores["ping"] / 5 and router.learned.calls["ping"] < 17


def test_a_question_is_found_by_its_meaning_unless_the_model_has_changed(catalog):
    taught = ToolRouter(catalog, embed=by_topic())
    taught.learn("ticket", ["create_ticket"])
    assert "ping" not in ranked(taught, "turnover tax")[:2]
    for _ in range(5):
        taught.learn("takings", ["ping"])
    learned = Learned.from_bytes(taught.learned.to_bytes())
    for router in (taught, ToolRouter(catalog, embed=by_topic(), learned=learned)):
        assert "ping" in ranked(router, "turnover tax")[:2]
    changed = ToolRouter(catalog, embed=by_topic(7), learned=learned)
    alike = next(
        f"w{n}"
        for n in range(999)
        if changed.embed([f"w{n}"], query=True) == by_topic()(["takings"], query=True)
    )
    assert changed.rank(f"{alike} tax") == ToolRouter(catalog, embed=by_topic(7)).rank(f"{alike} tax")
    assert ranked(changed, "takings")[0] == "ping"  # its words are kept
    for _ in range(5):
        changed.learn("takings", ["create_ticket"])
    assert "create_ticket" in ranked(changed, "turnover tax")[:2]


def test_it_is_saved_privately_without_text_and_survives_a_changed_catalog(catalog, tmp_path):
    router, file = ToolRouter(catalog, embed=by_topic()), tmp_path / "learned.json"
    router.learn("Confidential revenue", ["get_sales_data", "ping"])
    router.learned.save(file)
    assert "confid" not in file.read_text().lower() and "revenu" not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600 and list(tmp_path.iterdir()) == [file]
    learned = Learned.load(file)
    smaller = [tool("new"), {**catalog[0], "description": "Rewritten"}]
    assert ranked(ToolRouter(smaller, learned=learned), "revenue") == ["get_sales_data"]
    assert ranked(ToolRouter(catalog, learned=learned), "revenue") == ["get_sales_data", "ping"]
    assert copy.deepcopy(learned).calls == learned.calls


def test_neither_the_order_of_a_questions_words_nor_its_ids_are_kept(catalog):
    def saved(question):
        router = ToolRouter(catalog, learned=Learned(clock=lambda: 0))
        router.learn(question, ["ping"])
        return router.learned.to_bytes()

    assert saved("dog bites postman") == saved("postman 4471 bites dog abcdefghijklmnopqrstuvwxyz")


def test_format_1_opens(catalog):
    learned = Learned.load(
        Path(__file__).parents[1] / "data/stored/learned-format-1.json", clock=lambda: 20_000 * DAY
    )
    assert learned.calls == {"ping": 1, "get_sales_data": 1}
    router = ToolRouter(catalog, embed=by_topic(), learned=learned)
    assert ranked(router, "revenue")[0] == "get_sales_data"
    plain = ToolRouter(catalog, embed=by_topic())
    assert dict(router.rank("turnover tax"))["ping"] > dict(plain.rank("turnover tax"))["ping"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer Hostler"),
        ({"kind": "other"}, "is damaged"),
        ({"tools": [["ping", -1]]}, "is damaged"),
        ({"tools": [["ping", float("nan")]]}, "is damaged"),
        ({"tools": [["ping", 1, 1, base64.b64encode(b"\x00\x7c").decode()]]}, "is damaged"),
        ({"words": {"0a": [[3, 1]]}}, "is damaged"),
        ({"words": []}, "is damaged"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, change, message):
    (file := tmp_path / "learned.json").write_text(json.dumps(json.loads(Learned().to_bytes()) | change))
    with pytest.raises(ValueError, match=f"learned.json: .*{message}"):
        Learned.load(file)


lessons = st.lists(
    st.tuples(st.sets(st.sampled_from(["apple", "pear", "plum"]), min_size=1), st.sampled_from(["t0", "t5"]))
)


@given(lessons, lessons)
def test_merging_gives_the_scores_of_learning_it_all_in_one_place(ours, theirs):
    whole, first, second = (ToolRouter(FRUIT) for _ in range(3))
    for router, taught in ((whole, ours + theirs), (first, ours), (second, theirs)):
        for words, name in taught:
            router.learn(" ".join(words), [name])
    first.learned.merge(Learned.from_bytes(second.learned.to_bytes()))
    assert dict(first.rank("pear plum")) == pytest.approx(dict(whole.rank("pear plum")), rel=1e-3)


def test_it_fades_with_age_in_memory_and_on_disk(catalog):
    now = 20_000 * DAY
    router = ToolRouter(catalog, learned=Learned(clock=lambda: now))
    router.learn("revenue", ["ping"])
    saved = router.learned.to_bytes()
    now += HALF_LIFE_DAYS * DAY
    assert router.learned.calls == Learned.from_bytes(saved, clock=lambda: now).calls == {"ping": 0.5}
    router.learn("revenue", ["get_user_profile"])
    assert ranked(router, "revenue") == ["get_user_profile", "ping"]
    now += 5 * HALF_LIFE_DAYS * DAY
    assert router.rank("revenue") == [] and json.loads(router.learned.to_bytes())["words"] == {}


def test_it_has_a_cap_and_keeps_what_was_called_most():
    learned = Learned()
    for _ in range(3):
        learned.add(Imprint({"kept": 1}), ["often"])
    for n in range(MAX_TOOLS + 500):
        learned.add(Imprint({f"{n}.{word}": 1 for word in range(25)} | {"common": 1}), [f"t{n}"])
    words = json.loads(learned.to_bytes())["words"]
    assert sum(map(len, words.values())) <= MAX_COUNTS and len(learned.calls) <= MAX_TOOLS
    assert "kept" in words and f"{MAX_TOOLS + 499}.0" in words and len(words["common"]) <= 33


@pytest.mark.parametrize("embed", [None, by_topic()])
def test_threads_learn_and_rank_at_once_and_lose_nothing(catalog, embed):
    router = ToolRouter(catalog, embed=embed)

    def work(n):
        router.learn(f"common word{n}", [random.Random(n).choice(catalog)["name"]])
        router.learned.to_bytes()
        return router.rank(f"common word{n}")

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(200)))
    assert len(json.loads(router.learned.to_bytes())["words"]) == 201


@pytest.mark.parametrize(
    ("story", "credited"),
    [
        ("search:a=x call:x call:x", ["a", ""]),
        ("search:a=x search:b=y call:y", ["ab"]),
        ("search:a= search:b= search:c=y call:y", ["ac"]),
        ("search:a=x search:a=x call:x", ["a"]),
        ("search:a=x search:b=y call:x call:y", ["a", "b"]),
        ("search:a=x call:x search:b=y call:y", ["a", "b"]),
        (f"search:a=x wait:{RETRY_SECONDS + 1} search:b=y call:y", ["b"]),
        ("select:a=x select:b=y call:y call:x", ["b", "a"]),
        ("select:a=x select:b=* call:x", ["b"]),
        ("search:a=x call:y call:z call:x", ["a", "", "a"]),
        ("search:a=x call:p call:y", ["", "a"]),
        ("select:a=* " + " ".join(f"call:{n}" for n in range(9)), ["a"] * 8 + [""]),
        (f"search:a=x wait:{FOLLOW_SECONDS + 1} call:x", [""]),
    ],
)
def test_which_questions_a_call_answers(story, credited):
    """`search:a=x` asks `a` and is shown the tool `x`. The tool `p` is pinned."""
    recent, now, answers = RecentQuestions(), 0, []
    for verb, _, rest in (step.partition(":") for step in story.split()):
        if verb == "wait":
            now += int(rest)
        elif verb == "call":
            assert recent.credit("bob", rest, now) == []
            answers.append(
                "".join(word for q in recent.credit("ann", rest, now) for word in q.review.imprint.words)
            )
        else:
            word, _, shown = rest.partition("=")
            review = Review([], [], Imprint({word: 1}))
            recent.note(
                "ann", Question(review, None if shown == "*" else set(shown), "p", verb == "search", now)
            )
    assert answers == credited


def test_a_caller_teaches_the_same_thing_three_times_a_day():
    repeats, imprint = Repeats(), Imprint({"a": 1})
    assert [repeats.admit("ann", imprint, "x", 0) for _ in range(4)] == [True, True, True, False]
    assert repeats.admit("bob", imprint, "x", 0) and repeats.admit("ann", imprint, "y", 0)
    assert repeats.admit("ann", imprint, "x", DAY)
