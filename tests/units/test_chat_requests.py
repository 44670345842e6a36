"""Requests to Messages and Responses, as the chat that an engine is sent."""

import json

import pytest

from hostler_common.errors import BadRequest
from hostler_node.engines.dialect import OLLAMA
from hostler_node.models.card import ModelCard
from tests.support.chat import sent

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
PIXEL = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PIXEL_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def turn(role, content):
    return {"role": role, "content": content}


def text(words):
    return {"type": "text", "text": words}


def use(name, call_id="c1"):
    return turn("assistant", [{"type": "tool_use", "id": call_id, "name": name, "input": {"a": 1}}])


def result(content, call_id="c1", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def tool(name, **more):
    return {"name": name, "input_schema": SCHEMA, **more}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": SCHEMA, **more}


def message(*turns, dialect="vllm", card=None, **fields):
    body = {"messages": list(turns) or [turn("user", "Hi")], **fields}
    return sent("messages", body, dialect, card or ModelCard())


def response(*items, dialect="vllm", **fields):
    return sent("responses", {"input": list(items) or "Hi", **fields}, dialect)


def names(chat):
    return [each["function"]["name"] for each in chat.get("tools", ())]


def test_a_tool_turn_keeps_its_thinking_its_ids_and_its_images():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    call = turn(
        "assistant", [thinking, text("Looking."), *use("look")["content"], *use("ls", "c2")["content"]]
    )
    results = turn("user", [result([text("A cat."), PIXEL]), result("No such file", "c2", is_error=True)])
    _, assistant, first, second, images = message(turn("user", "Hi"), call, results)["messages"]
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hm.", "Looking.")
    assert assistant["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"a": 1}'}
    assert first == {"role": "tool", "tool_call_id": "c1", "content": "A cat."}
    assert second == {"role": "tool", "tool_call_id": "c2", "content": "Error:\n\nNo such file"}
    assert images == turn("user", [PIXEL_PART])
    assert message(turn("user", "Hi"), call, results, dialect=OLLAMA)["messages"][1]["reasoning"] == "Hm."


@pytest.mark.parametrize("as_blocks", [False, True])
def test_claude_codes_nonce_never_reaches_the_prompt(as_blocks):
    def prompt(nonce):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", "Be brief."]
        return message(system=list(map(text, lines)) if as_blocks else "\n".join(lines))["messages"]

    assert prompt("a1") == prompt("b2") == [turn("system", "Be brief."), turn("user", "Hi")]


def test_a_late_system_message_stays_in_its_place_and_leaves_the_earlier_prompt_alone():
    opening = [turn("user", "Hi"), turn("system", "It is Monday.")]
    first = message(*opening, system="Be brief.")["messages"]
    assert first == [turn("system", "Be brief."), turn("user", "Hi\n\n<system>\nIt is Monday.\n</system>")]
    later = message(
        *opening, use("f"), turn("user", [result("1")]), turn("system", "Hurry."), system="Be brief."
    )
    assert later["messages"][:2] == first and [each["role"] for each in later["messages"][2:]] == [
        "assistant",
        "tool",
    ]
    assert "Hurry." in later["messages"][-1]["content"]


def test_codexs_opening_messages_become_one_of_each_role():
    items = [
        turn("developer", "A"),
        turn("developer", [{"type": "input_text", "text": "B"}]),
        turn("user", "C"),
    ]
    chat = response(*items, turn("user", "D"), instructions="I")
    assert chat["messages"] == [turn("system", "I\n\nA\n\nB"), turn("user", "C\n\nD")]


def test_a_deferred_tool_is_shown_once_it_is_found_or_if_nothing_could_find_it():
    deferred = [tool(name, defer_loading=True) for name in ("late", "found", "added")]
    tools = [*deferred, tool("ToolSearch"), tool("Bash")]
    assert names(message(tools=tools)) == ["ToolSearch", "Bash"]
    found = turn("user", [result([{"type": "tool_reference", "tool_name": "found"}])])
    changes = [
        {"type": kind, "tool": {"type": "tool_reference", "name": name}}
        for kind, name in (("tool_addition", "added"), ("tool_removal", "Bash"))
    ]
    chat = message(turn("user", "Hi"), use("ToolSearch"), found, turn("system", changes), tools=tools)
    assert names(chat) == ["ToolSearch", "found", "added"] and "found" in chat["messages"][2]["content"]
    anthropics_own = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert names(message(tools=[anthropics_own, *deferred])) == ["late", "found", "added"]


def test_each_tool_in_a_namespace_gets_a_name_of_its_own_that_providers_accept():
    inner = [function("f"), function("x" * 64), {"type": "custom", "name": "patch"}]
    spaces = [
        {"type": "namespace", "name": name, "description": "Files.", "tools": inner} for name in ("a", "b.c")
    ]
    call = {"type": "function_call", "call_id": "c1", "name": "f", "namespace": "a", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "1"}
    chat = response(turn("user", "Hi"), call, output, tools=[function("a__f"), *spaces])
    assert len(set(names(chat))) == 7 and all(len(name) <= 64 and "." not in name for name in names(chat))
    assert chat["messages"][1]["tool_calls"][0]["function"]["name"] == names(chat)[1] != "a__f"
    assert "Files." in chat["tools"][1]["function"]["description"]


def test_a_tool_that_codex_has_searched_for_is_added():
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    tools = [search, function("hidden", defer_loading=True)]
    call = {"type": "tool_search_call", "call_id": "c1", "arguments": {"query": "x"}}
    output = {"type": "tool_search_output", "call_id": "c1", "tools": [function("found", defer_loading=True)]}
    assert names(response(turn("user", "Hi"), call, output, tools=tools)) == ["tool_search", "found"]


def test_arguments_that_were_cut_short_do_not_spoil_the_conversation():
    call = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": '{"a": "unfini'}
    output = {"type": "function_call_output", "call_id": "c1", "output": "bad JSON"}
    arguments = response(turn("user", "Hi"), call, output)["messages"][1]["tool_calls"][0]["function"][
        "arguments"
    ]
    assert json.loads(arguments) == {"input": '{"a": "unfini'}


@pytest.mark.parametrize(
    ("engine", "choice"),
    [("llama.cpp", "required"), ("vllm", {"type": "function", "function": {"name": "b"}})],
)
def test_a_named_tool_is_the_only_one_that_the_model_can_call(engine, choice):
    for chat in (
        message(tools=[tool("a"), tool("b")], tool_choice={"type": "tool", "name": "b"}, dialect=engine),
        response(
            tools=[function("a"), function("b")],
            tool_choice={"type": "function", "name": "b"},
            dialect=engine,
        ),
    ):
        assert (names(chat), chat["tool_choice"]) == (["b"], choice)


def test_options_reach_the_engine_and_hints_do_not():
    hints = {
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
    }
    output = {"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}}
    chat = message(
        max_tokens=9, temperature=0.5, top_k=3, stop_sequences=["x"], output_config=output, **hints
    )
    assert chat.pop("response_format")["json_schema"]["schema"] == SCHEMA and chat.pop("messages")
    wanted = {"max_tokens": 9, "temperature": 0.5, "top_k": 3, "stop": ["x"], "reasoning_effort": "high"}
    assert chat == wanted | {"stream": False}
    chat = response(
        store=False, prompt_cache_key="k", client_metadata={}, tools=[{"type": "web_search"}], min_p=0.1
    )
    assert chat.keys() == {"messages", "stream", "min_p"}


def test_thinking_is_switched_only_where_the_model_may_think():
    enabled = {"type": "enabled", "budget_tokens": 2000}
    chat = message(thinking=enabled, dialect="llama.cpp")
    assert chat["chat_template_kwargs"]["enable_thinking"] and chat["thinking_budget_tokens"] == 2000
    assert message(thinking=enabled, card=ModelCard(thinks=False)).keys() == {"messages", "stream"}
    assert response(reasoning={"effort": "none"})["chat_template_kwargs"]["enable_thinking"] is False


def test_a_last_message_from_the_assistant_is_continued_only_in_messages():
    turns = turn("user", "Hi"), turn("assistant", "Well")
    assert message(*turns)["continue_final_message"] is True
    assert response(*turns)["messages"][-1]["role"] == "user"


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
CITED = {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
FORCED = {"tools": [tool("a")], "tool_choice": {"type": "any"}}


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [turn("tool", "a")]}, "role"),
        ({"messages": [turn("user", [PDF])]}, r"PDF.*messages\[0\]"),
        ({"messages": [turn("user", [CITED])]}, "citations"),
        (
            {"messages": [turn("user", [{"type": "image", "source": {"type": "file"}}])]},
            "image of the type file",
        ),
        ({"messages": [turn("assistant", [{"type": "server_tool_use"}])]}, "server_tool_use"),
        ({"messages": [turn("user", "a"), turn("assistant", "b")], "dialect": "external"}, "last message"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [tool("a")], "card": ModelCard(takes_tools=False)}, "tools"),
        ({"tools": [tool("a")], "tool_choice": {"type": "tool", "name": "b"}}, "the tool b"),
        (FORCED | {"dialect": OLLAMA}, "tool_choice"),
        ({"mcp_servers": [{"url": "x"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"stop_sequences": ["x"] * 65}, "stop_sequences"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"n": 100}, "^n is"),
    ],
)
def test_what_messages_cannot_honour_is_refused_by_name(asked, named):
    with pytest.raises(BadRequest, match=named):
        message(**asked)


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"type": "computer_call"}]}, r"computer_call in input\[0\]"),
        ({"input": [turn("user", [{"type": "input_file", "file_data": "AAAA"}])]}, "input_file"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "call_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "no name"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
    ],
)
def test_what_responses_cannot_honour_is_refused_by_name(asked, named):
    with pytest.raises(BadRequest, match=named):
        response(**asked)
