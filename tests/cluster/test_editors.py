"""What editors and indexers ask for: the middle of a text, and embeddings of a given size."""

import json

import openai
import pytest

from tests.support.router import KEYS

GAPS = {
    "/infill": {"input_prefix": "A", "input_suffix": "B"},
    "/v1/completions": {"prompt": "A", "suffix": "B"},
    "/api/generate": {"prompt": "A", "suffix": "B"},
}


@pytest.fixture(scope="module")
def router(shared_fleet):
    models = {
        "coder": {"router_extra_args": ["--spm-infill"]},  # The fake takes this for a model that can.
        "plain": {"embeddingsmodel": shared_fleet.weights("embedder")},
        "kobold": {"backend_mode": "kobold"},
    }
    router = shared_fleet.router(
        "solo", "standalone", {name: each | {"router_gpus": 0} for name, each in models.items()}
    )
    return router.start(models={"aliases": {"any": ["plain", "coder"]}})


@pytest.fixture
def client(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEYS["inference"], max_retries=0) as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GAPS)
def test_a_suffix_reaches_a_model_that_can_use_it_and_is_refused_for_any_other(router, path, stream):
    def ask(model):
        return router.post(path, {"model": model, "stream": stream, **GAPS[path]})

    for reply in map(ask, ("coder", "any")):
        record = router.record_of(reply)
        assert "between A and B" in reply.text and (record["prompt_tokens"], record["completion_tokens"]) == (
            7,
            4,
        )
    for refused in map(ask, ("plain", "kobold")):
        assert refused.status_code == 400 and "does not support insert" in refused.text


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this whole route.
def test_the_sdk_reads_a_completion_with_a_suffix_for_one_prompt_or_several(client):
    chunks = list(client.completions.create(model="coder", prompt="A", suffix="B", stream=True))
    assert [(each.choices[0].text, each.choices[0].finish_reason) for each in chunks] == [
        ("between A and B", None),
        ("", "stop"),
    ]
    reply = client.completions.create(model="coder", prompt=["A", "C"], suffix="B")
    assert [each.text for each in reply.choices] == ["between A and B", "between C and B"]
    assert reply.usage.prompt_tokens == 14


def test_embeddings_are_cut_to_their_dimensions_in_a_batch_of_any_size(router):
    def embed(dimensions):
        return router.post(
            "/v1/embeddings", {"model": "plain", "input": ["a"] * 40, "dimensions": dimensions}
        )

    assert [row["embedding"] for row in embed(1).json()["data"]] == [[1.0]] * 40
    for refused in map(embed, (3, 0, "x")):
        assert refused.status_code == 400 and "dimensions" in json.dumps(refused.json())


def test_a_document_that_is_too_long_to_rank_is_a_400_that_gives_the_limit(router):
    refused = router.post("/v1/rerank", {"model": "coder", "query": "a", "documents": ["word " * 1500]})
    assert refused.status_code == 400 and "1502 tokens > 512 maximum" in refused.text
