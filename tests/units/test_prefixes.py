import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.apis import anthropic, infill, ollama, openai, responses
from tests.support.conversations import words

SYSTEM, TASK, RESULT = words("system", 2000), words("task", 100), words("result", 500)
FIRST = [{"role": "user", "content": TASK}]
LATER = [*FIRST, {"role": "assistant", "content": "Looking."}, {"role": "user", "content": RESULT}]


def prefixes(api=openai.API, scope="", **body):
    return api.prefixes(api.read_request(openai.CHAT, json.dumps(body).encode(), ""), scope)


def claude(nonce, messages):
    line = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={nonce};"}
    return {"system": [line, {"type": "text", "text": SYSTEM}], "messages": messages}


@pytest.mark.parametrize(
    ("api", "first", "later"),
    [
        (openai.API, {"tools": [SYSTEM], "messages": FIRST}, {"messages": LATER, "tools": [SYSTEM]}),
        (anthropic.API, claude("1a", FIRST), claude("ff3", LATER)),
        (responses.API, {"instructions": SYSTEM, "input": FIRST}, {"instructions": SYSTEM, "input": LATER}),
        (ollama.API, {"system": SYSTEM, "prompt": TASK}, {"system": SYSTEM, "prompt": TASK + RESULT}),
        (infill.API, {"input_prefix": SYSTEM, "prompt": "a"}, {"input_prefix": SYSTEM + TASK, "prompt": "b"}),
    ],
)
def test_a_later_turn_has_every_prefix_of_the_first(api, first, later):
    one, two = prefixes(api, **first), prefixes(api, **later)
    assert one.shared_with(two) == one.size > len(SYSTEM) * 0.8
    assert not one.shared_with(prefixes(api, "another owner", **later))


def test_the_opening_is_the_same_in_every_turn_and_a_compacted_history_shares_only_its_system_prompt():
    system = {"role": "system", "content": SYSTEM}
    first, later = (prefixes(messages=[system, *turns]) for turns in (FIRST, LATER))
    assert first.opening_prefix == later.opening_prefix and (first.has_replies, later.has_replies) == (
        False,
        True,
    )
    compacted = prefixes(messages=[system, {"role": "user", "content": "In short."}, *LATER[1:]])
    assert compacted.shared_with(later) == len(json.dumps(system))


@given(
    st.recursive(
        st.none() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_any_value_has_prefixes_that_grow(value):
    chain = prefixes(messages=value, tools=value).chain
    assert sorted(set(chain)) == list(chain)


def test_a_huge_prompt_has_few_prefixes():
    assert len(prefixes(prompt="x" * 30_000_000).chain) < 100
    assert len(prefixes(messages=[{}] * 100_000).chain) <= 4096
