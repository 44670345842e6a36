"""What engines say when a request does not fit, and what is then sent in its place."""

import json

import pytest

from hostler_node.engines.refusals import overflow_in
from hostler_node.inference.amendments import amended

MAXIMUM = "This model's maximum context length is 512 tokens. However, "


@pytest.mark.parametrize(
    "said",
    [
        "request (1502 tokens) exceeds the available context size (512 tokens), try increasing it",
        "input (1502 tokens) is larger than the max context size (512 tokens). skipping",
        "input (1502 tokens) is too large to process. "
        "increase the physical batch size (current batch size: 512)",
        "The input (1502 tokens) is longer than the model's context length (512 tokens).",
        "Input length (1502) exceeds model's maximum context length (512).",
        MAXIMUM
        + "your prompt contains 1502 input tokens, which exceeds this limit even without any output tokens.",
    ],
)
def test_each_engines_overflow_gives_its_figures_and_lifts_no_cap(said):
    assert overflow_in(said.encode()) == (1502, 512)
    assert amended(b'{"max_tokens": 9}', said.encode(), ()) is None


@pytest.mark.parametrize(
    "said",
    [
        "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=512.",
        "max_completion_tokens is too large: 32000.This model supports at most 512 completion tokens.",
        MAXIMUM + "you requested 32010 tokens (10 in the messages, 32000 in the completion).",
        MAXIMUM + "you requested 32000 output tokens and your prompt contains 10 input tokens",
    ],
)
def test_a_cap_that_has_no_room_is_lifted_once(said):
    lifted = amended(b'{"max_tokens": 32000, "a": 1.10}', said.encode(), ())
    assert lifted == b'{"max_tokens":null,"a":1.10}' and amended(lifted, said.encode(), ()) is None


def test_a_completion_on_sglang_gets_the_cap_that_there_is_room_for():
    said = (
        b"exceeds the model's maximum context length of 512 tokens. You requested a total of 520 tokens: 20 "
    )
    said += b"tokens from the input messages and 500 tokens for the completion."
    assert json.loads(amended(b'{"prompt": "a", "max_tokens": 500}', said, ()))["max_tokens"] == 492


def test_a_cap_that_is_wrong_in_another_way_stays():
    assert amended(b'{"max_tokens": 0}', b"max_tokens must be at least 1", ()) is None


def test_a_pattern_that_gives_no_grammar_moves_into_its_description():
    def body(argument):
        parameters = {"properties": {"pattern": {"items": argument}}}
        return {"tools": [{"function": {"name": "f", "parameters": parameters}}]}

    loosened = amended(json.dumps(body({"pattern": "a+"})).encode(), b"JSON schema conversion failed", ())
    assert json.loads(loosened) == body({"description": "It must match /a+/."})
    assert amended(loosened, b"JSON schema conversion failed", ()) is None
