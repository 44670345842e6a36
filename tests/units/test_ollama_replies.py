"""OpenAI's replies, as Ollama's clients get them."""

import json
from itertools import count, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.apis import openai
from hostler_common.errors import BackendFailed
from hostler_node.inference.ollama import context
from hostler_node.inference.ollama.embeddings import translate_embeddings
from hostler_node.inference.ollama.replies import Replies
from hostler_node.inference.ollama.requests import Translation
from hostler_node.inference.ollama.stopwatch import Stopwatch
from tests.support.apis import route_at

DONE = b"data: [DONE]\n\n"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def unexpected(data):
    return BackendFailed(data.decode())


def replies(path="/api/chat", limit=100_000, clock=lambda: 5.0, **asked):
    translation = Translation(route_at(path), openai.CHAT, **{"stream": True, **asked})
    return Replies(translation, "M", Stopwatch(clock, 86_400), limit, unexpected)


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def piece(index, arguments, **named):
    return chunk(tool_calls=[{"index": index, "function": {"arguments": arguments, **named}}])


def sse(*events, newline="\n"):
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}{newline * 2}" for each in events).encode()


def through(translator, *parts):
    """The lines that went out, and the error that ended them."""
    lines = b""
    try:
        for part in parts:
            lines += translator.feed(part)
        lines += translator.finish()
    except BackendFailed as error:
        return lines, str(error)
    return lines, None


def objects(translator, stream):
    lines, error = through(translator, stream)
    assert error is None
    return [json.loads(line) for line in lines.splitlines()]


texts = st.text(st.sampled_from('a é🐴"\\\n\r\u2028:{}'), max_size=6) | st.just("data: [DONE]")


@given(
    st.lists(st.tuples(st.sampled_from(["content", "reasoning_content", "reasoning"]), texts), max_size=6),
    st.lists(st.dictionaries(texts, texts | st.integers(), max_size=2), max_size=2),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["stop", "error event", "crash"]),
    st.sampled_from(["/api/chat", "/api/generate"]),
    st.data(),
)
def test_a_stream_cut_at_any_byte_gives_the_same_lines(deltas, calls, newline, ending, path, data):
    events = [chunk(role="assistant", content=None), *(chunk(**{key: text}) for key, text in deltas)]
    for index, arguments in enumerate(map(json.dumps, calls)):
        events += [piece(index, "", name="f"), piece(index, arguments[:3]), piece(index, arguments[3:])]
    events += {"stop": [chunk("stop"), USAGE], "error event": [{"error": "x"}, chunk("stop")], "crash": []}[
        ending
    ]
    stream = b": a comment\n\n" + sse(*events, newline=newline) + DONE * (ending == "stop")
    whole = lines, error = through(replies(path), stream)

    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(stream)), max_size=8))), len(stream)]
    assert through(replies(path), *(stream[start:end] for start, end in pairwise(cuts))) == whole
    assert through(replies(path), *(stream[n : n + 1] for n in range(len(stream)))) == whole

    sent = [json.loads(line) for line in lines.splitlines()]
    parts = [each.get("message") or {**each, "content": each["response"]} for each in sent]
    for field, keys in (("content", ["content"]), ("thinking", ["reasoning_content", "reasoning"])):
        assert "".join(each.get(field, "") for each in parts) == "".join(
            t for key, t in deltas if key in keys
        )
    assert [each["done"] for each in sent].count(True) == (error is None) == (ending == "stop")
    if error is None and path == "/api/chat":
        assert [
            call["function"]["arguments"] for each in parts for call in each.get("tool_calls", ())
        ] == calls


def test_a_token_goes_out_at_once_and_the_counts_and_times_come_last():
    translator = replies(clock=count(10).__next__)
    first = json.loads(translator.feed(sse(chunk(content="Hi"))))
    message = {"role": "assistant", "content": "Hi"}
    assert first == {"model": "M", "created_at": "1970-01-02T00:00:02Z", "message": message, "done": False}
    (last,) = objects(translator, sse(chunk("length"), USAGE) + DONE)
    assert (last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == ("length", 7, 2)
    assert last["prompt_eval_duration"] == 10**9 and last["total_duration"] > last["eval_duration"] > 10**9


def test_llama_servers_timings_give_the_counts_with_what_was_cached():
    timings = {"cache_n": 6, "prompt_n": 1, "prompt_ms": 1.5, "predicted_n": 3, "predicted_ms": 20}
    (last,) = objects(replies(), sse({**chunk("stop"), "timings": timings}))
    figures = [last[f"{phase}_{what}"] for phase in ("prompt_eval", "eval") for what in ("count", "duration")]
    assert figures == [7, 1_500_000, 3, 20_000_000]


def test_counts_that_the_engine_never_gave_are_left_out():
    (last,) = objects(replies(), DONE)
    assert last["done"] and "eval_count" not in last and last["eval_duration"] > 0


def test_a_whole_reply_has_its_text_thinking_and_exact_calls_in_one_object():
    calls = [
        {"id": name, "function": {"name": name, "arguments": text}}
        for name, text in (("a", ""), ("b", '{"n":1.10}'))
    ]
    message = {"content": "So", "reasoning_content": "Hm", "tool_calls": calls}
    body = replies().body(
        json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls"}]}).encode()
    )
    reply = json.loads(body)
    assert (reply["message"]["content"], reply["message"]["thinking"], reply["done_reason"]) == (
        "So",
        "Hm",
        "stop",
    )
    assert reply["message"]["tool_calls"][0] == {
        "id": "a",
        "function": {"index": 0, "name": "a", "arguments": {}},
    }
    assert b'"index":1,"name":"b","arguments":{"n":1.10}' in body


def test_a_call_that_was_cut_short_is_dropped_and_a_malformed_one_is_an_error():
    calls = piece(0, "{}", name="whole"), piece(1, '{"a":', name="cut")
    first, last = objects(replies(), sse(*calls, chunk("length")))
    assert [call["function"]["name"] for call in first["message"]["tool_calls"]] == ["whole"]
    assert last["done_reason"] == "length"
    assert "no JSON object" in through(replies(), sse(*calls, chunk("tool_calls")))[1]


@pytest.mark.parametrize(
    "bad", [b'error: {"code":500}\n', b"data: <html>\n", sse(chunk("error")), sse({"choices": 3})]
)
def test_a_fault_ends_the_stream_after_the_text_before_it(bad):
    lines, error = through(replies(), sse(chunk(content="Hi")) + bad + DONE)
    assert json.loads(lines)["message"]["content"] == "Hi" and error


def test_a_generated_reply_is_added_to_its_context():
    history = [{"role": "user", "content": "Hi"}]
    stream = sse(chunk(content="Hel"), chunk(reasoning="hm"), chunk("stop", content="lo"))
    *_, last = objects(replies("/api/generate", history=history), stream)
    assert context.unpack(last["context"]) == [*history, {"role": "assistant", "content": "Hello"}]
    assert last["response"] == ""


def test_what_is_held_back_is_bounded():
    assert "over the limit" in through(replies(limit=5000), *[sse(piece(0, "x" * 100))] * 60)[1]
    assert "over the limit" in through(replies(limit=5000), *[b"x" * 100] * 60)[1]


def embedded(vectors, path="/api/embed", inputs=None, **asked):
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)][::-1]
    translation = Translation(route_at(path), openai.CHAT, inputs=len(inputs or vectors), **asked)
    body = json.dumps({"data": data, "usage": {"prompt_tokens": 4}}).encode()
    return json.loads(translate_embeddings(translation, "M", Stopwatch(lambda: 0, 0), unexpected, body))


def test_embeddings_are_in_order_shortened_and_of_length_one():
    assert embedded([[3, 4, 12], [0, 0, 1]], dimensions=2)["embeddings"] == [[0.6, 0.8], [0, 0]]
    assert embedded([[3, 4]], dimensions=9)["embeddings"] == [[0.6, 0.8]]
    assert embedded([[3, 4]], "/api/embeddings") == {"embedding": [3, 4]}


@pytest.mark.parametrize(("vectors", "inputs"), [([[]], None), (["base64"], None), ([[1]], ["a", "b"])])
def test_a_missing_embedding_is_an_error(vectors, inputs):
    with pytest.raises(BackendFailed):
        embedded(vectors, inputs=inputs)
