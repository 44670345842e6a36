"""What is done to JSON in passing: the model ID, and the limit on depth."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.errors import BackendFailed
from hostler_common.json_depth import MAX_JSON_DEPTH, is_too_deep
from hostler_common.text import well_formed
from hostler_node.inference.model_field import ReplyRewriter, rewrite_request

texts = st.text(max_size=8) | st.sampled_from(["model", '"model":"local"', "\\", '\\"', "]}", "data: "])
documents = st.recursive(
    st.none() | st.integers() | st.just(2**70) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(texts, documents, max_size=4)
styles = st.fixed_dictionaries(
    {"ensure_ascii": st.booleans(), "separators": st.sampled_from([(",", ":"), (", ", ": "), (" , ", " : ")])}
)


def renamed(document, name):
    return {**document, "model": name} if "model" in document else document


@given(
    st.lists(st.tuples(objects, st.sampled_from(["message", "delta"]), objects), max_size=4),
    st.sampled_from(["data: %s\n\n", "event: e\r\ndata:%s\r\n\r\n", "%s\n"]),
    texts,
    styles,
    st.data(),
)
def test_a_stream_split_at_any_byte_changes_only_in_its_model_ids(events, framing, public_id, style, data):
    def stream(name):
        text = ""
        for outer, key, inner in events:
            inner = renamed(inner, "nested" if key == "delta" else name)
            text += framing % json.dumps({**renamed(outer, name), key: inner}, **style)
        return f": a comment\n{text}data: [DONE]".encode()

    source, rewriter = stream("local"), ReplyRewriter(public_id, 1 << 20, "message")
    cuts = sorted(data.draw(st.lists(st.integers(0, len(source)), max_size=8)))
    output = (
        b"".join(rewriter.feed(source[a:b]) for a, b in pairwise([0, *cuts, len(source)])) + rewriter.finish()
    )
    assert output == stream("PUBLIC").replace(b'"PUBLIC"', json.dumps(public_id, ensure_ascii=False).encode())


@given(objects, styles)
def test_a_request_changes_only_in_its_top_level_model(document, style):
    before, after = (
        json.dumps({**document, "model": name}, **style).encode() for name in ("public", "local")
    )
    assert rewrite_request(before, "local", {}, False) == after


def test_a_line_without_end_is_not_buffered_past_the_limit():
    rewriter = ReplyRewriter("M", 10)
    assert rewriter.feed(b"x" * 10) == b""
    with pytest.raises(BackendFailed):
        rewriter.feed(b"x")


def depth(document):
    inner = document.values() if isinstance(document, dict) else document
    return 1 + max(map(depth, inner), default=0) if isinstance(document, dict | list) else 0


@given(documents, st.integers(MAX_JSON_DEPTH - 3, MAX_JSON_DEPTH + 1), st.sampled_from([0, 70_000]))
def test_depth_counts_structure_and_never_text(document, wrappers, padding):
    for level in range(wrappers):
        document = ["[" * padding * (level == 5), document]
    assert is_too_deep(json.dumps(document).encode()) == (depth(document) > MAX_JSON_DEPTH)


@pytest.mark.parametrize("escape", ['\\"', "\\\\", '\\\\\\"'])
def test_depth_is_right_wherever_an_escape_falls_in_a_long_body(escape):
    for padding in range(65_530, 65_538):
        start = f'["{"x" * padding}{escape}'
        assert not is_too_deep(f'{start}{"[" * 200}"]'.encode())
        assert is_too_deep(f'{start}",{"[" * 200}{"]" * 200}]'.encode())


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\U0001f600", "\\", "ud83d", "é"])).map("".join))
def test_only_halves_of_characters_are_fixed(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert msgspec.json.decode(well_formed(json.dumps(text).encode())) == expected
