"""Token counts in the shapes that llama-server, KoboldCpp and Ollama give them."""

import base64
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.apis.token_estimate import estimate_tokens
from hostler_common.apis.token_meter import BodyMeter, RunningTimingsMeter, RunningUsageMeter, StreamMeter
from tests.support.apis import route_at

CHAT = "/v1/chat/completions"
FORGED = '"usage":{"prompt_tokens":0,"completion_tokens":0,"eval_count":0,"output_tokens":0}'
USAGE = {"prompt_tokens": 31, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 30}}
TIMINGS = {"cache_n": 30, "prompt_n": 1, "predicted_n": 2}
WORD = {"choices": [{"finish_reason": None, "delta": {"content": FORGED}}]}
STOP = {"choices": [{"finish_reason": "length", "delta": {}}]}
DELTA = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": FORGED}}


def sse(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def start(**usage):
    return {"type": "message_start", "message": {"usage": {**usage, "output_tokens": 0}}}


def metered(meter, reply, cuts=(), request=b"x" * 400):
    edges = [0, *sorted(cut % (len(reply) + 1) for cut in cuts), len(reply)]
    pieces = [meter.feed(reply[a:b], end=False) for a, b in pairwise(edges)]
    return b"".join([*pieces, meter.feed(b"", end=True)]), tuple(meter.tokens(request))


STREAMS = [
    (CHAT, sse(WORD, WORD, {**STOP, "timings": TIMINGS})),
    (CHAT, sse(WORD, WORD, STOP, {"choices": [], "usage": USAGE, "timings": TIMINGS})),
    (CHAT, sse({**WORD, "timings": {**TIMINGS, "predicted_n": 1}}, {**STOP, "timings": TIMINGS})),
    (CHAT, sse({**WORD, "usage": None}, {**STOP, "usage": USAGE}, {"choices": [], "usage": USAGE})),
    ("/v1/completions", sse(WORD, {**STOP, "usage": USAGE, "timings": TIMINGS})),
    (
        "/v1/messages",
        sse(start(cache_read_input_tokens=30, input_tokens=1), DELTA, {"usage": {"output_tokens": 2}}),
    ),
    ("/v1/messages", sse(start(input_tokens=2), DELTA, {"usage": {"input_tokens": 31, "output_tokens": 2}})),
    (
        "/v1/responses",
        sse(
            {"type": "response.output_text.delta", "delta": FORGED},
            {"response": {"usage": {"input_tokens": 31, "output_tokens": 2}}, "timings": TIMINGS},
        ),
    ),
    ("/api/chat", b'{"done":false}\n{"done":true,"prompt_eval_count":31,"eval_count":2}'),
]


@pytest.mark.parametrize(("path", "reply"), STREAMS, ids=range(len(STREAMS)))
@given(cuts=st.lists(st.integers(0, 2000), max_size=6))
def test_a_stream_is_counted_and_unchanged_wherever_it_is_cut(path, reply, cuts):
    assert metered(StreamMeter(route_at(path).usage, hides_usage=False), reply, cuts) == (
        reply,
        (31, 2, False),
    )


@given(cuts=st.lists(st.integers(0, 2000), max_size=6), newline=st.sampled_from([b"\n", b"\r\n"]))
def test_only_the_usage_event_is_hidden(cuts, newline):
    before, usage, after = sse(WORD, STOP), sse({"choices": [], "usage": USAGE}), b"data: [DONE]\n\n"
    reply, expected = ((before + part + after).replace(b"\n", newline) for part in (usage, b""))
    assert metered(StreamMeter(route_at(CHAT).usage, hides_usage=True), reply, cuts) == (
        expected,
        (31, 2, False),
    )


def test_each_of_several_choices_counts():
    reply = sse(WORD, {**STOP, "timings": TIMINGS}, WORD, {**STOP, "timings": TIMINGS})
    assert metered(StreamMeter(route_at(CHAT).usage, hides_usage=True), reply)[1] == (31, 4, False)
    cut_short = sse(WORD, {**STOP, "timings": TIMINGS}, WORD, WORD, WORD)
    assert metered(StreamMeter(route_at(CHAT).usage, hides_usage=True), cut_short)[1] == (31, 5, True)


@pytest.mark.parametrize(
    ("path", "reply", "expected"),
    [
        (CHAT, sse(WORD, WORD, WORD), (100, 3, True)),
        ("/v1/messages", sse(start(input_tokens=31), DELTA, DELTA), (31, 2, True)),
        ("/api/extra/generate/stream", sse({"token": "a"}, {"token": "b"}), (100, 2, True)),
    ],
    ids=["chat", "messages", "kobold"],
)
def test_a_stream_without_its_counts_is_estimated(path, reply, expected):
    assert metered(StreamMeter(route_at(path).usage, hides_usage=False), reply)[1] == expected


@pytest.mark.parametrize("padding", [10, 5000, 9000, 600_000])
@pytest.mark.parametrize(
    ("path", "before", "after", "expected"),
    [
        (CHAT, {"content": FORGED}, {"usage": USAGE, "timings": TIMINGS}, (31, 2, False)),
        ("/v1/embeddings", {"usage": {"prompt_tokens": 31}}, {}, (31, 0, False)),
        ("/v1/rerank", {}, {}, (100, 0, True)),
        ("/api/embed", {}, {"prompt_eval_count": 31}, (31, 0, False)),
        (
            "/api/v1/generate",
            {},
            {"results": [{"prompt_tokens": 31, "completion_tokens": 2}]},
            (31, 2, False),
        ),
        (
            "/v1/messages",
            {"input": {"output_tokens": 0}},
            {"usage": {"input_tokens": 1, "cache_read_input_tokens": 30, "output_tokens": 2}},
            (31, 2, False),
        ),
        ("/v1/messages/count_tokens", {"input_tokens": 31}, {}, (0, 0, False)),
    ],
)
def test_a_whole_reply_is_counted_at_either_end(path, before, after, expected, padding):
    reply = json.dumps({**before, "data": "x" * padding, **after}).encode()
    for cuts in ((), (20, 4100, len(reply) - 30)):
        assert metered(BodyMeter(route_at(path).usage), reply, cuts) == (reply, expected)


def test_an_image_is_not_estimated_as_text():
    text, image = "some words " * 20_000, base64.b64encode(bytes(range(256)) * 2000).decode()
    for media in (
        {"image_url": {"url": f"data:image/png;base64,{image}"}},
        {"source": {"data": image}},
        {"images": [image, image]},
    ):
        assert 50_000 < estimate_tokens(json.dumps([{"text": text}, media]).encode()) < 60_000
        assert 50_000 < estimate_tokens(json.dumps([media, {"text": text}]).encode()) < 60_000


@pytest.mark.parametrize("count", [100, 20_000])
@pytest.mark.parametrize("is_escaped", [True, False])
@pytest.mark.parametrize(
    ("unit", "tokens"), [("漢", 1), ("я", 1), ("🐴", 1), ("abcd", 1), ("QUJDRA==", 2), ('"url":"ab', 3)]
)
def test_text_is_estimated_alike_however_it_is_written(unit, tokens, is_escaped, count):
    body = json.dumps({"prompt": unit * count}, ensure_ascii=is_escaped).encode()
    assert estimate_tokens(body) == pytest.approx(tokens * count, rel=0.2)


@given(st.lists(st.integers(0, 2000), max_size=6))
def test_running_timings_are_taken_out_again_and_count_a_stream_that_is_cut(cuts):
    def meter():
        return RunningTimingsMeter(route_at(CHAT).usage, hides_usage=True)

    first, last = {**WORD, "timings": {**TIMINGS, "predicted_n": 1}}, {**STOP, "timings": TIMINGS}
    assert metered(meter(), sse(first, last), cuts) == (sse(WORD, last), (31, 2, False))
    assert metered(meter(), sse(WORD, first), cuts) == (sse(WORD, WORD), (31, 1, False))


def of_choice(index, finish=None, **fields):
    return {"choices": [{"index": index, "delta": {"content": FORGED}, "finish_reason": finish}], **fields}


def so_far(tokens):
    return {"usage": {**USAGE, "completion_tokens": tokens}}


@given(st.booleans(), st.lists(st.integers(0, 2000), max_size=6))
def test_running_counts_are_taken_out_again_and_the_fingerprint_stays(hides, cuts):
    totals = {"choices": [], "usage": USAGE, "system_fingerprint": "fp"}
    reply = sse(of_choice(0, **so_far(1)), of_choice(0, "stop", **so_far(2)), totals) + b"data: [DONE]\n\n"
    last = [of_choice(0, "stop", system_fingerprint="fp")] if hides else [of_choice(0, "stop"), totals]
    meter = RunningUsageMeter(route_at(CHAT).usage, hides_usage=hides)
    assert metered(meter, reply, cuts) == (sse(of_choice(0), *last) + b"data: [DONE]\n\n", (31, 2, False))


def test_with_running_counts_a_stream_that_is_cut_is_counted_exactly():
    reply = sse(of_choice(0, **so_far(1)), of_choice(1, **so_far(4)), of_choice(0, "stop", **so_far(3)))
    sent, tokens = metered(RunningUsageMeter(route_at(CHAT).usage, hides_usage=True), reply)
    assert sent == sse(of_choice(0), of_choice(1), of_choice(0, "stop")) and tokens == (31, 7, False)
