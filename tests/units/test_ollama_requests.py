"""Ollama's requests, as each engine is sent them."""

import json
from math import inf

import pytest

from hostler_common.apis import ollama
from hostler_common.apis.ollama import without_keep_alive
from hostler_common.errors import BadRequest, TooLarge
from hostler_node.engines.registry import ENGINES
from hostler_node.inference.ollama import context
from hostler_node.inference.ollama.requests import read_fields, translate
from hostler_node.models.card import ModelCard
from tests.support.apis import route_at

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"function": {"name": "now", "parameters": {"type": "object", "properties": None, "required": None}}}
SENT_AS_NAMED = {
    "temperature": 0,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.1,
    "stop": ["\n"],
    "presence_penalty": 1,
}
EVERY_OPTION = SENT_AS_NAMED | {
    "num_predict": 9.0,
    "seed": 2**63 + 1,
    "repeat_penalty": 1.2,
    "mirostat": "unknown",
    "num_gpu": None,
}


def sent(path="/api/chat", engine="llama.cpp", card=None, **body):
    body = {"/api/chat": {"messages": HI}, "/api/generate": {"prompt": "Hi"}}.get(path, {}) | body
    translation = translate(
        route_at(path), json.dumps(body).encode(), ENGINES[engine].dialect, card or ModelCard()
    )
    return json.loads(translation.body)


def call(name, **extra):
    return {"function": {"name": name, "arguments": {}}, **extra}


def test_a_plain_chat_streams_and_asks_for_nothing_else():
    unset = {"format": "", "tools": [], "options": {"num_predict": -1, "seed": -1, "stop": []}, "unknown": 1}
    assert sent(**unset) == sent(format=None, options=None, think=None) == {"messages": HI, "stream": True}


@pytest.mark.parametrize(
    ("engine", "own", "expected"),
    [
        (
            "llama.cpp",
            {"num_keep": 8, "typical_p": 0.7, "repeat_last_n": 0, "frequency_penalty": 2},
            {
                "n_keep": 8,
                "typical_p": 0.7,
                "repeat_last_n": 0,
                "frequency_penalty": 2,
                "repeat_penalty": 1.2,
            },
        ),
        (
            "koboldcpp",
            {"typical_p": 0.7, "repeat_last_n": 9, "frequency_penalty": 0},
            {"typical": 0.7, "rep_pen_range": 9, "rep_pen": 1.2},
        ),
        ("vllm", {"typical_p": 1.0, "repeat_last_n": 64, "num_keep": 4}, {"repetition_penalty": 1.2}),
        ("sglang", {"frequency_penalty": 2}, {"repetition_penalty": 1.2, "frequency_penalty": 2}),
    ],
)
def test_each_engine_gets_the_options_under_its_own_names(engine, own, expected):
    fields = sent(engine=engine, options=EVERY_OPTION | own, stream=False)
    assert fields == {
        "messages": HI,
        "stream": engine in ("vllm", "sglang"),  # Only a stream shows how long they took over the prompt.
        "max_tokens": 9,
        "seed": 2**63 + 1,
        **SENT_AS_NAMED,
        **expected,
    }
    assert type(fields["max_tokens"]) is int


@pytest.mark.parametrize(
    ("asked", "named"),
    [
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"stop": "x"}}, "options.stop"),
        ({"options": {"num_gpu": 0}}, "options.num_gpu"),
        ({"options": {"typical_p": 0.5}, "engine": "vllm"}, "options.typical_p"),
        ({"options": {"frequency_penalty": 1}, "engine": "koboldcpp"}, "options.frequency_penalty"),
        ({"truncate": False, "engine": "koboldcpp"}, "truncate"),
        ({"format": "xml"}, "format"),
        ({"format": 3}, "format"),
        ({"think": "x"}, "think"),
        ({"think": "low", "card": ModelCard(thinks=False)}, "does not support thinking"),
        ({"tools": [TOOL], "card": ModelCard(takes_tools=False)}, "does not support tools"),
        ({"_debug_render_only": True}, "_debug_render_only"),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [{"role": "user", "images": ["photo.png"]}]}, "images"),
        (
            {"messages": [{"role": "a", "tool_calls": [{"function": {"name": "n", "arguments": "{}"}}]}]},
            "arguments",
        ),
        ({"path": "/api/generate", "suffix": "x", "images": ["AAAA"]}, "suffix"),
        ({"path": "/api/generate", "template": "{{ .Prompt }}"}, "template"),
        ({"path": "/api/generate", "context": [1, 4093, 198]}, "context"),
        ({"path": "/api/generate", "context": [128000]}, "context"),
        ({"path": "/api/generate", "raw": True, "images": ["AAAA"]}, "images"),
        ({"path": "/api/generate", "raw": True, "format": "json", "engine": "koboldcpp"}, "format"),
        ({"path": "/api/embed", "input": [1]}, "input"),
        ({"path": "/api/embeddings", "prompt": "a", "options": {"num_thread": 2}}, "num_thread"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(asked, named):
    with pytest.raises(BadRequest, match=named):
        sent(**asked)


@pytest.mark.parametrize(
    ("wanted", "served", "trained"),
    [(2048, 2048, 8192), (8200, 2048, 32768), (99999, 8192, 8192), (99999, 0, 0)],
)
def test_a_num_ctx_changes_nothing(wanted, served, trained):
    assert (
        sent(options={"num_ctx": wanted}, card=ModelCard(context=served, trained_context=trained)) == sent()
    )


def test_a_negative_repeat_last_n_is_the_whole_context():
    assert sent(options={"repeat_last_n": -1}, card=ModelCard(context=2048))["repeat_last_n"] == 2048


def test_results_are_tied_to_calls_by_id_then_by_name_then_in_order():
    messages = [
        {"role": "Assistant", "thinking": "hm", "tool_calls": [call("a"), call("b"), call("b", id="own")]},
        *({"role": "tool", **tie} for tie in ({"tool_call_id": "own"}, {"tool_name": "b"}, {})),
        {"role": "assistant", "tool_calls": [call("a")]},
        {"role": "tool", "content": "4"},
    ]
    first, *results, second, last = sent(messages=messages)["messages"]
    ids = [each["id"] for each in first["tool_calls"]]
    assert [(each["tool_call_id"], each["name"]) for each in results] == [
        ("own", "b"),
        (ids[1], "b"),
        (ids[0], "a"),
    ]
    assert last["tool_call_id"] == second["tool_calls"][0]["id"] not in ids
    assert (first["role"], first["reasoning_content"], first["content"]) == ("assistant", "hm", "")


def test_arguments_and_schemas_keep_every_digit_and_their_order():
    exact = '{"z":9007199254740993,"a":0.10000000000000000001}'
    body = json.dumps({"format": {}, "messages": [{"role": "assistant", "tool_calls": [call("n")]}]})
    sent = translate(
        route_at("/api/chat"), body.replace("{}", exact).encode(), ENGINES["vllm"].dialect, ModelCard()
    ).body
    assert json.loads(sent)["messages"][0]["tool_calls"][0]["function"]["arguments"] == exact
    assert b'"schema":' + exact.encode() in sent


def test_a_tool_gets_what_openais_api_demands():
    function = {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}}
    assert sent(tools=[TOOL])["tools"] == [{"type": "function", "function": function}]


def test_images_become_data_urls_of_their_own_type():
    (message,) = sent("/api/generate", images=["/9j/\r\nAA==\n", "iVBORw0K"])["messages"]
    urls = [part["image_url"]["url"] for part in message["content"][:2]]
    assert urls == ["data:image/jpeg;base64,/9j/AA==", "data:image/png;base64,iVBORw0K"]
    assert message["content"][2] == {"type": "text", "text": "Hi"}


def test_think_reaches_the_template_unless_that_is_known_not_to_think():
    assert sent(think=False)["chat_template_kwargs"] == {"enable_thinking": False, "thinking": False}
    most = sent(think="max")
    assert most["reasoning_effort"] == most["chat_template_kwargs"]["reasoning_effort"] == "high"
    assert sent(think=False, card=ModelCard(thinks=False)) == sent()


def test_json_always_means_an_object():
    assert sent(format="json", engine="koboldcpp")["response_format"]["json_schema"]["schema"] == {
        "type": "object"
    }
    assert sent(format="json")["response_format"]["schema"] == {"type": "object"}
    assert sent("/api/generate", format="json", raw=True)["json_schema"] == {"type": "object"}


def test_only_kobold_gets_fields_of_its_own_and_they_replace_none_of_ours():
    own = {"max_length": 5, "temperature": 2, "options": {"temperature": 1}, "keep_alive": 0}
    assert sent(engine="koboldcpp", **own) == {
        "messages": HI,
        "stream": True,
        "temperature": 1,
        "max_length": 5,
    }
    assert "max_length" not in sent(**own)


def test_a_context_carries_the_conversation_and_one_system_prompt():
    earlier = [{"role": "system", "content": "old"}, {"role": "user", "content": "é🐴"}]
    assert sent("/api/generate", context=context.pack(earlier))["messages"] == [*earlier, *HI]
    renewed = sent("/api/generate", context=context.pack(earlier), system="new")["messages"]
    assert [message["content"] for message in renewed] == ["new", "é🐴", "Hi"]
    with pytest.raises(BadRequest, match="1 MB"):
        sent(
            "/api/generate", context=context.pack(context.bounded([{"role": "user", "content": "x" * 2**21}]))
        )


def test_truncation_is_asked_of_the_engines_that_can_do_it():
    assert sent("/api/embed", "vllm", input="a") == {"input": ["a"], "truncate_prompt_tokens": -1}
    assert sent("/api/embed", "vllm", input="a", truncate=False) == {"input": ["a"]}
    assert sent("/api/embed", "koboldcpp", input="a", truncate=False) == {"input": ["a"], "truncate": False}


def test_a_body_with_too_many_values_is_refused_unbuilt():
    with pytest.raises(TooLarge):
        fields_of(input=[""] * 1_000_002)


@pytest.mark.parametrize("key", ["Prompt", "STREAM", "Keep_Alive"])
def test_a_field_in_another_letter_case_is_not_ignored(key):
    with pytest.raises(BadRequest, match=key):
        fields_of(**{key: None})


def fields_of(**body):
    return read_fields(json.dumps(body).encode())


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (None, None),
        (0, 0),
        ("0", 0),
        ("-0s", 0),
        (1.5, 1.5),
        ("1h30m", 5400),
        (".5ms", 0.0005),
        (-1, inf),
        ("-1m", inf),
    ],
)
def test_keep_alive_is_read_as_go_reads_it(given, seconds):
    assert ollama.keep_alive_seconds(fields_of(keep_alive=given)) == seconds


@pytest.mark.parametrize("given", ["5", "-1", "", "1d", "5 m", True, [], "1s" * 10_000])
def test_any_other_keep_alive_is_refused(given):
    with pytest.raises(BadRequest, match="keep_alive"):
        ollama.keep_alive_seconds(fields_of(keep_alive=given))


def test_only_an_empty_chat_or_prompt_unloads():
    assert ollama.API.unloads(
        route_at("/api/chat"), fields_of(keep_alive=0, messages=[])
    ) and ollama.API.unloads(route_at("/api/generate"), fields_of(keep_alive=0))
    assert not ollama.API.unloads(route_at("/api/generate"), fields_of(keep_alive=0, prompt=" "))
    assert not ollama.API.unloads(route_at("/api/embed"), fields_of(keep_alive=0)) and not ollama.API.unloads(
        route_at("/api/chat"), fields_of()
    )


def test_a_real_ollama_gets_no_spelling_of_keep_alive():
    body = json.dumps({"model": "a", "keep_alive": 0, "\N{KELVIN SIGN}eep_alive": 0, "x": 1}).encode()
    assert json.loads(without_keep_alive(body)) == {"model": "a", "x": 1}
