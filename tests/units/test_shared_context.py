"""Which requests share a context, and how a stream that was crowded out goes on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_node.engines.base import BackendRequest
from hostler_node.engines.slots import SlotLayout, shared_context
from hostler_node.inference.continuation import Continuation
from hostler_node.inference.token_claims import claim_for
from hostler_node.scheduling.shared_context import SharedContext, TokenClaim
from tests.support.apis import route_at

CHAT = "/v1/chat/completions"
USER = [{"role": "user", "content": "hi"}]
FULL = b'data: {"error":{"code":500,"message":"Context size has been exceeded.","type":"server_error"}}\n\n'


def request(path=CHAT, **body):
    return BackendRequest(route_at(path), json.dumps(body).encode(), {})


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("", 100),
        ("-np 4", 0),
        ("-np 4 -kvu", 100),
        ("-np 4 -kvu -no-kvu", 0),
        ("-np 4 -kvu --kv-unified-per-slot 100", 0),
        ("-c 250 --kv-unified-per-slot 100", 250),
    ],
)
def test_flags_say_whether_slots_share_their_context(flags, size):
    assert shared_context(4, 100, LLAMA_CPP.parse(flags.split())) == size


@pytest.mark.parametrize(
    ("asked", "can_resume"),
    [
        (request(messages=USER, stream=True, tools=[]), True),
        (request("/v1/completions", prompt="a", stream=True), True),
        (request("/v1/messages", messages=USER), True),
        (request("/v1/messages", messages=USER, stream=True), False),
        (request("/v1/responses", input="a", stream=True), False),
        (request("/v1/completions", prompt=[1], stream=True), False),
        (request(messages=[*USER, {"role": "assistant"}], stream=True), False),
        (request(messages=USER, stream=True, response_format={"type": "json_object"}), False),
        (request(messages=USER, stream=True, grammar="root"), False),
        (request(messages=7), False),
    ],
)
def test_only_a_stream_that_can_be_continued_risks_being_cut(asked, can_resume):
    assert claim_for(asked, SlotLayout(4, 8000), takes_images=False).can_resume == can_resume


def test_a_claim_is_bounded_by_max_tokens_or_else_by_the_whole_context():
    def most(**fields):
        return claim_for(request(messages=USER, **fields), SlotLayout(4, 8000), takes_images=True).most

    assert 1000 < most(max_tokens=1000) < 1500
    assert most() == most(max_tokens=-1) == most(max_tokens=1e30) == most(max_tokens=1, images=["a"]) == 8000


claims = st.builds(TokenClaim, st.integers(0, 100), st.integers(0, 100), st.booleans(), st.sampled_from("ab"))


@given(st.lists(claims | st.sampled_from(["end", "fill", "reserve"]), max_size=30))
def test_a_request_that_cannot_resume_is_never_at_risk_and_every_request_runs(events):
    context, admitted = SharedContext(100), set()
    for event in [*events, *["end"] * 30]:
        if isinstance(event, TokenClaim):
            event.on_admitted = lambda claim=event: admitted.add(claim)
            context.add(event)
        elif context.running and event == "fill":
            for claim in [claim for claim in context.running if claim.can_resume]:
                context.pause(claim)
        elif context.running:
            (context.remove if event == "end" else context.reserve_most)(context.running[0])
        context.admit(0)
        is_safe = sum(claim.most for claim in context.running) <= 100
        assert is_safe or all(claim.can_resume for claim in context.running)
    assert admitted == {event for event in events if isinstance(event, TokenClaim)}


def test_a_key_that_fills_every_slot_with_whole_contexts_keeps_another_waiting_for_one_turn():
    context, greedy = SharedContext(100), [TokenClaim(1, 100, False, "greedy") for _ in range(4)]
    for claim in greedy:
        context.add(claim)
    context.remove(greedy[0])
    context.admit(slot_holders=4)  # Its slot has gone to the other key.
    context.add(other := TokenClaim(1, 100, False, "ann"))
    context.admit(slot_holders=4)
    assert context.running == [other]


def sse(run, generated, finish=None, **delta):
    timings = {"cache_n": 0, "prompt_n": 10 * run, "predicted_n": generated}
    event = {"choices": [{"finish_reason": finish, "delta": delta}], "created": run, "id": f"run{run}"}
    return f"data: {json.dumps({**event, 'timings': timings})}\n\n".encode()


@given(st.integers(1, 400), st.booleans())
def test_a_cut_stream_goes_on_from_its_text_and_half_a_tool_call_is_never_seen(size, thinks):
    def feed(data):
        return b"".join(continuation.feed(data[start : start + size]) for start in range(0, len(data), size))

    continuation = Continuation(claim := TokenClaim(0, 100, True), lambda: False, 10_000)
    opening = sse(1, 1, reasoning_content="hm") * thinks + sse(1, 2, content="a") + sse(1, 3, content="b")
    assert feed(opening + sse(1, 4, tool_calls=[{"index": 0}]) + FULL).replace(b":\n\n", b"") == opening
    assert continuation.is_cut and claim.expected == 3
    sent = json.loads(continuation.next_request(request(messages=USER, max_tokens=10)).body)
    assert (sent["messages"], sent["max_tokens"]) == ([*USER, {"role": "assistant", "content": "ab"}], 7)
    last = json.loads(feed(sse(2, 2, "stop", role="assistant", content="c"))[6:])
    assert last == json.loads(sse(1, 5, "stop", content="c")[6:])


@pytest.mark.parametrize("is_safe", [True, False])
def test_a_tool_call_is_streamed_if_it_cannot_be_cut_and_otherwise_comes_whole(is_safe):
    continuation = Continuation(TokenClaim(0, 100, True), lambda: is_safe, 10_000)
    call, end = sse(1, 1, tool_calls=[{"index": 0}]), sse(1, 2, "tool_calls")
    sent = list(map(continuation.feed, (call, end, b"")))
    assert sent == ([call, end, b""] if is_safe else [b":\n\n", b":\n\n", call + end])
