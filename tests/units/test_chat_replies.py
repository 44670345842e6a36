"""An engine's reply to a chat, as Messages and Responses give it."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler_common.errors import BackendFailed
from tests.support.chat import READERS, events_in, fed, reply_to

USAGE = {"prompt_tokens": 20, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 15}}
HI = {"messages": {"messages": [{"role": "user", "content": "Hi"}]}, "responses": {"input": "Hi"}}
every_api = pytest.mark.parametrize("api", READERS)


def call(index, arguments, name=None, call_id=None):
    return {
        "tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]
    }


def stream_of(deltas, finish="stop", **last):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish, **last}]
    events = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": USAGE}]
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in events).encode()


def translated(api, chunks, **fields):
    return fed(reply_to(api, json.dumps(HI[api] | fields).encode()), chunks)


def whole(api, deltas, finish="stop", **fields):
    return json.loads(translated(api, [stream_of(deltas, finish)], **fields))


@st.composite
def replies(draw):
    """The deltas of a stream, and the message that they add up to."""
    words = st.lists(st.text('aé😀"\\\n\u2028 ', min_size=1, max_size=4), max_size=3)
    thinking, text = draw(words), draw(words)
    arguments = [
        json.dumps({"a": "".join(each)}, ensure_ascii=False) for each in draw(st.lists(words, max_size=3))
    ]
    halves = [call(n, each[:4], f"f{n}", f"c{n}") for n, each in enumerate(arguments)]
    rests = [call(n, each[4:]) for n, each in enumerate(arguments)]
    in_order = [delta for pair in zip(halves, rests, strict=True) for delta in pair]
    deltas = [{"reasoning": each} for each in thinking] + [{"content": each} for each in text]
    calls = [call(n, each, f"f{n}", f"c{n}")["tool_calls"][0] for n, each in enumerate(arguments)]
    message = {"reasoning": "".join(thinking), "content": "".join(text), "tool_calls": calls}
    return deltas + draw(st.sampled_from([in_order, halves + rests])), message


@every_api
@settings(max_examples=60)
@given(replies(), st.sampled_from(["stop", "length"]), st.data())
def test_a_stream_cut_at_any_bytes_gives_the_same_events_and_the_unstreamed_reply(api, reply, finish, data):
    deltas, message = reply
    stream = stream_of(deltas, finish)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(stream) - 1), max_size=30)))
    chunks = [stream[start:end] for start, end in pairwise([0, *cuts, len(stream)])]
    assert translated(api, chunks, stream=True) == translated(api, [stream], stream=True)
    body = json.dumps({"choices": [{"message": message, "finish_reason": finish}], "usage": USAGE}).encode()
    assert translated(api, chunks) == reply_to(api, json.dumps(HI[api]).encode()).body(body)


@every_api
def test_a_stream_that_comes_byte_by_byte_has_one_block_open_at_a_time(api):
    deltas = [
        {"reasoning_content": "é"},
        {"content": "😀"},
        call(0, '{"a"', "f"),
        call(1, "{}", "g"),
        call(0, ":1}"),
    ]
    stream = stream_of(deltas)
    events = events_in(translated(api, [bytes([byte]) for byte in stream], stream=True))
    indexes = [each.get("index", each.get("output_index")) for each in events]
    indexes = [index for index in indexes if index is not None]
    assert indexes == sorted(indexes) and set(indexes) == {0, 1, 2, 3}
    assert api == "messages" or [each["sequence_number"] for each in events] == list(range(len(events)))


def test_a_calls_arguments_go_out_as_they_come():
    reply = reply_to("messages", json.dumps(HI["messages"] | {"stream": True}).encode())
    first, second, *_ = stream_of([call(0, '{"a"', "f"), call(0, ":1")]).split(b"\r\n\r\n")
    assert events_in(reply.feed(first + b"\n"))[-1]["delta"]["partial_json"] == '{"a"'
    assert events_in(reply.feed(second + b"\n"))[-1]["delta"]["partial_json"] == ":1"


def test_usage_tells_cached_tokens_as_each_api_does():
    usage = whole("messages", [{"content": "a"}])["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"]) == (5, 15, 4)
    usage = whole("responses", [{"content": "a"}])["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["total_tokens"]) == (
        20,
        15,
        24,
    )


@pytest.mark.parametrize(
    ("deltas", "finish", "reason", "status"),
    [
        ([{"content": "a"}], "stop", "end_turn", "completed"),
        ([], "stop", "end_turn", "completed"),
        ([{"content": "a"}], "length", "max_tokens", "incomplete"),
        ([call(0, "", "f")], "stop", "tool_use", "completed"),
        ([call(0, '{"a": 1, "b": "c', "f")], "length", "max_tokens", "incomplete"),
        ([{"content": "a"}], "content_filter", "refusal", "incomplete"),
    ],
)
def test_each_ending_has_its_reason(deltas, finish, reason, status):
    assert whole("messages", deltas, finish)["stop_reason"] == reason
    assert whole("responses", deltas, finish)["status"] == status


@pytest.mark.parametrize(
    ("pieces", "kept", "stop"),
    [(["a E", "N", "D b"], "a ", "END"), (["a EN", "x E"], "a ENx E", None), (["E", "END"], "E", "END")],
)
def test_a_stop_sequence_is_found_across_pieces(pieces, kept, stop):
    reply = whole("messages", [{"content": piece} for piece in pieces], stop_sequences=["END", "never"])
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == (kept, stop)
    assert reply["stop_reason"] == ("stop_sequence" if stop else "end_turn")


@pytest.mark.parametrize("key", ["stop_reason", "matched_stop"])
def test_a_stop_sequence_that_the_engine_has_met_is_named(key):
    reply = translated("messages", [stream_of([{"content": "a"}], **{key: "END"})], stop_sequences=["END"])
    assert json.loads(reply)["stop_sequence"] == "END"


def test_calls_get_ids_that_no_other_in_the_conversation_has():
    earlier = {"role": "assistant", "content": [{"type": "tool_use", "id": "c0", "name": "f", "input": {}}]}
    deltas = [
        call(0, "{}", "f", "c0"),
        call(0, "{}", "g", "c1"),
        call(1, "{}", "h", "c1"),
        call(2, "{}", "i"),
    ]
    blocks = whole("messages", deltas, messages=[earlier, {"role": "user", "content": "Hi"}])["content"]
    assert [block["name"] for block in blocks] == list("fghi")
    assert len({"c0", *(block["id"] for block in blocks)}) == 5


def test_a_call_comes_back_as_the_kind_and_under_the_name_that_the_client_knows():
    inner = [{"type": "function", "name": "whoami"}, {"type": "custom", "name": "patch"}]
    tools = [
        {"type": "namespace", "name": "mcp__a", "tools": inner},
        {"type": "tool_search", "execution": "client"},
    ]
    arguments = {
        "mcp__a__whoami": "{}",
        "whoami": "",
        "mcp__a__patch": '{"input": "+a"}',
        "tool_search": '{"q": 1}',
    }
    deltas = [call(n, text, name) for n, (name, text) in enumerate(arguments.items())]
    full, bare, custom, search = whole("responses", deltas, tools=tools)["output"]
    for item in (full, bare):
        assert (item["namespace"], item["name"], item["arguments"]) == ("mcp__a", "whoami", "{}")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "+a")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"q": 1})


def test_only_one_call_comes_back_if_the_client_allows_only_one():
    assert (
        len(whole("responses", [call(0, "{}", "f"), call(1, "{}", "g")], parallel_tool_calls=False)["output"])
        == 1
    )


def test_thinking_is_a_summary_if_one_is_asked_for_and_is_left_out_if_it_is_off():
    deltas = [{"reasoning": "Hm."}, {"content": "a"}]
    assert (
        whole("responses", deltas, reasoning={"summary": "auto"})["output"][0]["summary"][0]["text"] == "Hm."
    )
    assert whole("responses", deltas)["output"][0]["content"][0]["text"] == "Hm."
    assert len(whole("messages", deltas, thinking={"type": "disabled"})["content"]) == 1


@pytest.mark.parametrize(
    "stream",
    [
        stream_of([call(0, "[1]", "f")]),
        stream_of([call(0, "{}")]),
        stream_of([{"content": "a"}], None),
        b"data: {\n",
    ],
    ids=["arguments that are no object", "no name", "no end", "no JSON"],
)
def test_a_reply_that_cannot_be_given_is_an_error(stream):
    with pytest.raises(BackendFailed):
        translated("messages", [stream])
