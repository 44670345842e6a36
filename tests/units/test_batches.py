"""Splitting a batch, and joining the replies to its parts."""

import json

import pytest

from hostler_common.errors import TooLarge
from hostler_node.inference.batch.merge import Merger
from hostler_node.inference.batch.split import Batch
from tests.support.apis import route_at


def batch_of(path, splits_choices=True, **body):
    return Batch(route_at(path).batch, json.dumps(body).encode(), splits_choices=splits_choices)


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ({"prompt": "a"}, 1),
        ({"prompt": []}, 1),
        ({"prompt": [1, 2, 3]}, 1),
        ({"prompt": ["a", 1, "b"]}, 1),
        ({"prompt": [[1, 2], [3]]}, 2),
        ({"prompt": ["a", "b"], "n": 3.0}, 6),
        ({"prompt": "a", "n_cmpl": 2}, 2),
        ({"prompt": "a", "n": "many"}, 1),
    ],
)
def test_a_list_of_tokens_is_one_prompt(body, parts):
    assert len(batch := batch_of("/v1/completions", **body)) == len(list(batch)) == parts


def test_an_engine_that_makes_the_choices_itself_gets_each_prompt_with_its_n():
    parts = batch_of("/v1/completions", splits_choices=False, prompt=["a", "b"], n=3)
    assert [(part.first_index, json.loads(part.body)["n"]) for part in parts] == [(0, 3), (3, 3)]


def test_a_list_is_not_built_past_the_limit():
    with pytest.raises(TooLarge):
        batch_of("/v1/completions", prompt=["a", *[1] * 600_000])


@pytest.mark.parametrize("key", ["documents", "texts"])
def test_ranked_results_are_merged_by_score(key):
    route, batch = (
        route_at("/v1/rerank"),
        batch_of("/v1/rerank", top_n=3, **{key: [str(n * 7 % 40) for n in range(40)]}),
    )
    merger, score = (
        Merger(route, route.batch, keeps_running_usage=False),
        "score" if key == "texts" else "relevance_score",
    )
    for part in reversed(list(batch)):
        results = [
            {"index": index, score: int(text)} for index, text in enumerate(json.loads(part.body)[key])
        ]
        reply = results if key == "texts" else {"results": results, "usage": {"prompt_tokens": len(results)}}
        merger.add_body(part, json.dumps(reply).encode())
    best = [{"index": 17, score: 39}, {"index": 34, score: 38}, {"index": 11, score: 37}]
    expected = best if key == "texts" else {"results": best, "usage": {"prompt_tokens": 40}}
    assert json.loads(merger.body(batch.whole_number("top_n"))) == expected
