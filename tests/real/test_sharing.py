"""Requests that share the context of a real llama-server, and batches that take turns on it."""

import json
import re

import openai
import pytest

from tests.support.router import KEYS, bearer

pytestmark = [pytest.mark.engines, pytest.mark.timeout(240)]

CONTEXT = 512
ENDLESS = {"ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module", params=["LLAMA_SERVER", "OLD_LLAMA_SERVER"])
def router(request, shared_fleet, provided):
    weights = str(provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file"))
    program = {"binary_path": str(provided(request.param, "a llama-server"))}
    model = {"model_param": weights, "contextsize": CONTEXT, "threads": 1}
    router = shared_fleet.router(request.param, "standalone", {"M": model}, llama=program).start()
    yield router
    router.stop()


@pytest.fixture
def client(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key=KEYS["inference"], max_retries=0) as client:
        yield client


def ask(topic, words=0):
    return [{"role": "user", "content": f"{topic} " * words + f"Tell a long story about a {topic}."}]


@pytest.mark.parametrize(("words", "max_tokens"), [(300, 8), (0, 300)], ids=["long prompts", "long replies"])
def test_two_chats_that_each_fit_the_context_both_succeed(shared_fleet, router, client, words, max_tokens):
    def chat(topic, **options):
        request = {
            "model": "M",
            "messages": ask(topic, words),
            "max_tokens": max_tokens,
            "extra_body": ENDLESS,
        }
        return client.chat.completions.create(**request, **options)

    whole = shared_fleet.later(chat, "cat")
    events = list(chat("dog", stream=True, stream_options={"include_usage": True}))
    assert events[-2].choices[0].finish_reason == whole.result().choices[0].finish_reason == "length"
    assert events[-1].usage.completion_tokens == whole.result().usage.completion_tokens == max_tokens
    assert events[-1].usage.prompt_tokens == whole.result().usage.prompt_tokens
    assert len({event.id for event in events}) == 1 and not router.listed("requests", failed=True)
    if not words:  # They ran together, so the second half of the stream is a continuation.
        assert "Context size has been exceeded" in router.get("/router/v1/logs", model="M").text


def test_streams_of_every_api_outlast_a_full_context(shared_fleet, router):
    common = {"model": "M", "stream": True, "max_tokens": 280, **ENDLESS}
    requests = {
        "/v1/completions": {**common, "prompt": "Once upon a time"},
        "/v1/chat/completions": {**common, "messages": ask("fox")},
        "/v1/messages": {**common, "messages": ask("owl")},
        "/api/chat": {"model": "M", "messages": ask("hen"), "options": {"num_predict": 280}},
    }
    replies = [shared_fleet.later(router.post, path, body, timeout=200) for path, body in requests.items()]
    records = [router.record_of(reply.result()) for reply in replies]
    assert [(record["status"], record["tokens_estimated"]) for record in records] == [(200, False)] * 4
    assert [record["completion_tokens"] for record in records[:2]] == [280, 280]


def test_a_chat_is_answered_beside_a_stream_of_messages_that_asks_for_32000_tokens(router, client):
    request = {"model": "M", "messages": ask("cat"), "max_tokens": 32000, "stream": True, **ENDLESS}
    with router.http.stream("POST", "/v1/messages", json=request, headers=bearer("inference")) as long:
        next(lines := long.iter_lines())
        assert client.chat.completions.create(model="M", messages=ask("dog"), max_tokens=2).choices
        router.row(leases=1)
        assert next(lines)


def test_a_chat_is_answered_beside_a_stream_that_may_fill_the_context(router, client):
    request = {"model": "M", "messages": ask("cat"), "max_tokens": 100_000, "stream": True, **ENDLESS}
    with router.http.stream(
        "POST", "/v1/chat/completions", json=request, headers={"x-api-key": KEYS["inference"]}
    ) as long:
        events = (json.loads(line[6:]) for line in long.iter_lines() if line.startswith("data: {"))
        assert not any("timings" in next(events) for _ in range(3))
        short = {"model": "M", "messages": ask("dog"), "stream": True, "stop": ["."], "temperature": 0}
        assert list(client.chat.completions.create(**short))
        router.row(leases=1)  # The short chat has ended, and the long one runs on.
    record = router.record_of(long)
    assert (record["status"], record["tokens_estimated"]) == (499, False) and record["prompt_tokens"] < 50


@pytest.mark.parametrize("stream", [False, True])
def test_every_prompt_and_choice_is_counted(router, client, stream):
    name = f"batch-{stream}"
    client.api_key = key = router.add_key(name)
    body = {"model": "M", "prompt": ["one two three"] * 60, "max_tokens": 1, "stream": stream}
    reply = router.post("/v1/completions", body, headers=bearer(key))
    assert set(re.findall(r'"index":(\d+)', reply.text)) == set(map(str, range(60)))
    assert router.used(name) == (1, 180, 60, 0)
    reply = client.chat.completions.create(
        model="M", messages=ask("cat"), n=6, max_tokens=3, extra_body=ENDLESS
    )
    assert (len(reply.choices), reply.usage.completion_tokens) == (6, 18)
    assert router.used(name) == (2, 180 + reply.usage.prompt_tokens, 78, 0)
