"""Anthropic's Messages and OpenAI's Responses, with the stock SDKs, on a server that only chats."""

import json
import re

import openai
import pytest

from tests.support.chat import events_in
from tests.support.router import KEYS, bearer, chat_body

HI = [{"role": "user", "content": "Hi"}]
CALLS = [{"name": "add", "arguments": '{"a": 1, "text": "é \\"😀\\""}'}, {"name": "now", "arguments": ""}]
REPLIES = {
    "text": {"text": "Hello, é😀!"},
    "everything": {"thinking": "Let me see.", "text": "One moment.", "calls": CALLS},
    "cut short": {
        "text": "So",
        "calls": [{"name": "add", "arguments": '{"a": 1, "b": "un'}],
        "finish": "length",
    },
}
BODIES = {"/v1/messages": {"messages": HI, "max_tokens": 9}, "/v1/responses": {"input": "Hi"}}


@pytest.fixture(scope="module")
def master(shared_fleet):
    fleet = shared_fleet
    models = {
        "M.model.yaml": fleet.chat_only("--alternate", "--context", 4096),
        "pirate.model.yaml": fleet.chat_only(system_prompt="Say arr."),
        "native.model.yaml": fleet.chat_only("--native", native_apis="Messages, responses"),
        "K": {"backend_mode": "kobold", "contextsize": 2048, "router_gpus": 0},
    }
    return fleet.cluster(models)[0]


@pytest.fixture
def claude(master):
    import anthropic  # here, or every worker would spend four seconds on it

    with anthropic.Anthropic(base_url=master.url, api_key=KEYS["inference"], max_retries=0) as client:
        yield client


@pytest.fixture
def client(master):
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"], max_retries=0) as client:
        yield client


def comparable(value):
    """Without IDs and times, and without what an SDK's helper adds."""
    if isinstance(value, list):
        return list(map(comparable, value))
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if key not in ("id", "created_at") and value[key] is not None)
    return {key: comparable(value[key]) for key in kept}


@pytest.mark.parametrize("reply", REPLIES)
def test_anthropics_stream_helper_rebuilds_the_unstreamed_reply(claude, reply):
    asked = {"model": "M", "max_tokens": 9, "messages": HI, "extra_body": {"reply": REPLIES[reply]}}
    with claude.messages.stream(**asked) as stream:
        rebuilt = stream.get_final_message()
    plain = claude.messages.create(**asked)
    assert comparable(rebuilt.to_dict(warnings=False)) == comparable(plain.to_dict())
    assert type(plain).model_validate(plain.to_dict()).usage.cache_read_input_tokens == 60
    assert REPLIES[reply]["text"] in [block.text for block in plain.content if block.type == "text"]


@pytest.mark.parametrize("reply", REPLIES)
def test_openais_stream_helper_rebuilds_the_unstreamed_reply(client, reply):
    asked = {"model": "M", "input": "Hi", "extra_body": {"reply": REPLIES[reply]}}
    with client.responses.stream(**asked) as stream:
        events = list(stream)
    plain = client.responses.create(**asked)
    assert comparable(events[-1].response.to_dict(warnings=False)) == comparable(plain.to_dict())
    snapshots = [event.snapshot for event in events if event.type == "response.output_text.delta"]
    assert snapshots[-1] == plain.output_text == REPLIES[reply]["text"]
    for event in client.responses.create(**asked, stream=True):
        type(event).model_validate(event.to_dict())


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_translated_request_is_counted_exactly(master, path, stream):
    record = master.record_of(master.post(path, {"model": "M", "stream": stream, **BODIES[path]}))
    assert (record["prompt_tokens"], record["completion_tokens"], record["tokens_estimated"]) == (
        100,
        5,
        False,
    )


def test_32000_tokens_are_a_cap_on_every_api(master, shared_fleet):
    for path, body in (
        ("/v1/messages", {"messages": HI, "max_tokens": 32000}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 32000}),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 32000}),
    ):
        assert "Hello" in master.post(path, {"model": "M", "stream": True, **body}).text
        assert [chat["max_tokens"] for chat in shared_fleet.chats()[-2:]] == [32000, None]


def test_koboldcpp_never_cuts_an_agents_prompt(master, shared_fleet):
    def sent_cap(path, **body):
        master.post(path, {"model": "K", "max_tokens": 32000, **body}).raise_for_status()
        chats = shared_fleet.events("request", path="/v1/chat/completions")
        return int(chats[-1]["raw"].partition('"max_tokens":')[2].split(",")[0].strip(" }"))

    words = [{"role": "user", "content": "a " * 700}]
    assert 1000 < sent_cap("/v1/messages", messages=words) <= 2048 - 700
    assert 1000 < sent_cap("/v1/chat/completions", messages=words) <= 2048 - 700
    long = {"model": "K", "stream": False, "messages": [{"role": "user", "content": "a " * 3000}]}
    for path, more in (("/v1/messages", {}), ("/api/chat", {"options": {"num_ctx": 9000}})):
        refused = master.post(path, long | more)
        assert refused.status_code == 400 and "tokens > 2048 maximum" in refused.text
    assert master.post("/api/chat", chat_body("K", options={"num_ctx": 9000})).is_success


def test_a_hint_that_the_engine_refuses_is_left_out(master, shared_fleet):
    refuse = {"reasoning_effort": "Unexpected reasoning effort high."}
    asked = {"model": "M", "input": "Hi", "reasoning": {"effort": "high"}, "refuse": refuse}
    assert master.post("/v1/responses", asked).is_success
    assert shared_fleet.chats()[-1].keys() & {"reasoning_effort", "chat_template_kwargs"} == {
        "chat_template_kwargs"
    }


def test_a_prompt_that_is_too_long_is_refused_in_the_words_and_the_code_that_agents_know(master):
    refuse = {"messages": "request (5000 tokens) exceeds the available context size (4096 tokens)"}
    for path, body in BODIES.items():
        error = master.post(path, {"model": "M", "refuse": refuse, **body}).json()["error"]
        assert error["message"].startswith("prompt is too long: 5000 tokens > 4096 maximum")
        assert error["code"] == "context_length_exceeded"


def test_anthropics_errors_have_its_types_and_its_request_id(master, claude):
    import anthropic

    for ask in (
        lambda: claude.messages.create(model="absent", max_tokens=9, messages=HI),
        lambda: claude.models.retrieve("absent"),
    ):
        with pytest.raises(anthropic.NotFoundError) as caught:
            ask()
        assert (
            caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "not_found_error"
        )
        assert caught.value.request_id == caught.value.response.headers["x-request-id"]
    refused = master.post("/v1/messages", {"model": "M", "messages": HI, "refuse": {"messages": "No."}})
    assert refused.json() == {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}


def test_both_sdks_read_the_list_of_models(claude, client):
    listed = {model.id: type(model).model_validate(model.to_dict()) for model in claude.models.list()}
    assert list(listed) == [model.id for model in client.models.list()]
    assert (listed["K"].display_name, listed["K"].max_input_tokens) == ("K", 2048)


def broken_stream(fleet, path):
    """The server dies once the client has its text."""
    router = fleet.standalone({"M.model.yaml": fleet.chat_only()})
    asked = {
        "model": "M",
        "stream": True,
        "reply": {"text": "Hello", "gate": "die", "die": True},
        **BODIES[path],
    }
    received = b""
    with router.http.stream("POST", path, json=asked, headers=bearer("inference")) as reply:
        for chunk in reply.iter_bytes():
            received += chunk
            if b"Hello" in received:
                fleet.open("die")
    return received


def test_a_stream_of_responses_that_breaks_ends_with_an_error_and_a_failed_response(fleet):
    created, *_, delta, error, failed = events_in(broken_stream(fleet, "/v1/responses"))
    assert (error["type"], error["code"]) == ("error", "backend_error") and error["message"]
    assert [each["sequence_number"] - delta["sequence_number"] for each in (error, failed)] == [1, 2]
    assert (failed["type"], failed["response"]["id"]) == ("response.failed", created["response"]["id"])


def test_a_stream_of_messages_that_breaks_ends_with_an_error_event(fleet):
    stream = broken_stream(fleet, "/v1/messages")
    assert b"event: error" in stream and events_in(stream)[-1]["error"]["type"] == "api_error"


def test_a_client_that_leaves_stops_the_engine_and_pays_for_its_prompt(master, shared_fleet):
    asked = {
        "model": "M",
        "stream": True,
        "messages": HI,
        "tag": "left",
        "reply": {"text": "Hello", "gate": "never"},
    }
    with master.http.stream("POST", "/v1/messages", json=asked, headers=bearer("inference")) as reply:
        next(reply.iter_lines())
    shared_fleet.wait_for("hang_up", tag="left")
    assert master.record_of(reply)["prompt_tokens"] > 0


def test_token_counts_grow_with_the_prompt_and_have_a_bound_of_their_own(
    master, claude, client, shared_fleet
):
    short, long = ([{"role": "user", "content": "word " * words}] for words in (1, 400))
    counts = [claude.messages.count_tokens(model="M", messages=each).input_tokens for each in (short, long)]
    assert (
        0
        < counts[0]
        < 400
        < counts[1]
        == client.responses.input_tokens.count(model="M", input=long).input_tokens
    )
    headers = bearer(master.add_key("counter", requests_per_minute=1, concurrency=1))

    def status(path):
        return master.post(path, {"model": "M", "messages": HI}, headers=headers).status_code

    at_once = [shared_fleet.later(status, "/v1/messages/count_tokens") for _ in range(29)]
    assert {each.result() for each in at_once} == {200}
    assert [status("/v1/messages"), status("/v1/messages")] == [200, 429]


@pytest.mark.parametrize("model", ["M", "native"])
def test_an_image_reaches_the_model_only_as_its_content(master, shared_fleet, model):
    def statuses(url):
        block = {"type": "image", "source": {"type": "url", "url": url}}
        result = {
            "type": "function_call_output",
            "call_id": "c",
            "output": [{"type": "input_image", "image_url": url}],
        }
        asked = [
            ("/v1/messages", {"messages": [{"role": "user", "content": [block]}]}),
            ("/v1/responses", {"input": [result]}),
            ("/v1/responses", {"input": "Hi", "audio_url": url}),
        ]
        return {master.post(path, {"model": model, **body}).status_code for path, body in asked}

    assert statuses("/etc/hosts") == statuses("http://127.0.0.1:1/a.png") == {400}
    assert statuses("data:image/png;base64,AAAA") == {200} and "base64,AAAA" in str(shared_fleet.chats()[-2])


@pytest.mark.parametrize("model", ["M", "native"])
@pytest.mark.parametrize("depth", [200, 100_000])
def test_json_that_is_too_deep_reaches_no_engine(master, model, depth):
    use = {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "DEEP"}}],
    }
    for path, body in (
        ("/v1/messages", {"messages": [use, *HI]}),
        ("/v1/messages", {"messages": HI, "tools": [{"name": "f", "input_schema": "DEEP"}]}),
        ("/v1/responses", {"input": "Hi", "metadata": "DEEP"}),
        ("/v1/messages", {"messages": HI, "input": "DEEP"}),
        ("/v1/responses", {"input": "Hi", "system": "DEEP"}),
    ):
        text = json.dumps({"model": model, **body}).replace('"DEEP"', "[" * depth + "]" * depth)
        refused = master.http.post(path, content=text, headers=bearer("inference"))
        assert refused.status_code == 400 and "128 levels" in refused.text


def test_a_models_system_prompt_is_for_chats_that_have_none(master, shared_fleet):
    def opening(path, **body):
        master.post(path, {"model": "pirate", "stream": False, **body}).raise_for_status()
        return [each["content"] for each in shared_fleet.chats()[-1]["messages"]]

    for path in ("/v1/chat/completions", "/v1/messages", "/api/chat"):
        assert opening(path, messages=HI) == ["Say arr.", "Hi"]
    assert opening("/v1/responses", input="Hi", instructions="Be brief.") == ["Be brief.", "Hi"]


def test_an_api_that_the_models_file_vouches_for_is_relayed_and_still_chained_by_us(master, shared_fleet):
    hosted = {"model": "native", "messages": HI, "stream": True, "tools": [{"type": "web_search_20250305"}]}
    assert events_in(master.post("/v1/messages", hosted).content)[0]["message"]["model"] == "native"
    assert shared_fleet.chats()[-1] == hosted
    first = events_in(
        master.post("/v1/responses", {"model": "native", "input": "Hi", "stream": True}).content
    )
    follow_up = {"model": "native", "input": "More", "previous_response_id": first[0]["response"]["id"]}
    master.post("/v1/responses", follow_up).raise_for_status()
    chat = shared_fleet.chats()[-1]
    assert [item["content"] for item in chat["input"]] == ["Hi", "Native.", "More"]
    assert "previous_response_id" not in chat


@pytest.mark.parametrize("agent", ["codex_exec/0.177.4", "opencode/1.19.5", "QwenCode/0.15.10"])
def test_an_agent_that_would_hide_a_spent_limit_is_given_a_400(master, agent):
    key = master.add_key(agent.partition("/")[0], tokens_per_day=1)
    master.chat("M", key=key).raise_for_status()
    refused = master.post("/v1/chat/completions", chat_body("M"), headers=bearer(key) | {"User-Agent": agent})
    assert (refused.status_code, master.chat("M", key=key).status_code) == (400, 429)


def test_each_agents_settings_name_a_model_that_the_key_may_use_and_its_context(master):
    settings = master.admin("keys", name="ann", allow=["inference"], models=["K"]).json()["settings"]
    for agent in ("Claude Code", "Codex", "OpenCode", "Qwen Code", "Aider"):
        text = json.dumps([step["text"] for step in settings if agent in step["title"]])
        assert "2048" in text and re.search(r"\bK\b", text) and "router/mcp" not in text, agent
