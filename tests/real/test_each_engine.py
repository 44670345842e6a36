"""Stock clients, through a master and a node, to real llama-server and to real vLLM."""

import json
import math
import re
import sys

import openai
import psutil
import pytest

from examples.tool_loop import answer
from hostler_common.config.timings import Timings
from hostler_common.sizes import MB
from tests.support.engines import on_llama, on_vllm, worked_example
from tests.support.fleet import Fleet, toolset
from tests.support.processes import Forked, until
from tests.support.router import KEYS, chat_body, content, tokens

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]

CONTEXT = 2048
COUNT = [{"role": "user", "content": "Count to ten."}]
DESK = {"command": sys.executable, "args": ["-m", "hostler_cli.demo_tools", "desk"]}


@pytest.fixture(scope="module", params=["llama.cpp", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(engine, provided, tmp_path_factory):
    """Smol is given its context, its slots and a name as in a pasted command line."""
    template = str(provided("TEMPLATE", "a chat template that gives SmolLM2 tools"))
    if engine == "vllm":
        make, own = on_vllm, "--max_model_len=2K --max-num-seqs 1 --served-model-name X --api-key old"
        own += f" --chat-template {template} --enable-auto-tool-choice --tool-call-parser hermes"
    else:
        make, own = (
            on_llama,
            f"--ctx_size={CONTEXT} -np 1 --alias X --api-key old --chat-template-file {template}",
        )
    models = {
        "Smol.model.yaml": make(provided, "MODEL", *own.split(), toolsets=["desk"]),
        "Mini.model.yaml": make(provided, "EMBEDDING_MODEL"),
        "Broken.model.yaml": make(provided, "MODEL", "--no-such-flag", gpus=0),
        "desk.mcp.json": toolset({"name": "desk", "definition": DESK}),
    }
    llama = {"binary_path": str(provided("LLAMA_SERVER", "a llama-server"))}
    with Fleet(tmp_path_factory.mktemp("fleet"), Forked, Timings()) as fleet:
        master, node = fleet.cluster(models, llama=llama, limits={"tool_start_timeout": 60})
        master.http.timeout = 300
        master.admin("load", model="Smol").raise_for_status()
        yield master, node


@pytest.fixture
def master(cluster):
    return cluster[0]


@pytest.fixture
def client(master):
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"], max_retries=0) as client:
        yield client


async def test_the_model_asks_for_a_tool_and_answers_from_its_result(master):
    messages = [*worked_example("add", 1, 2), *worked_example("add", 5, 9), worked_example("add", 17, 25)[0]]
    assert "42" in await answer(master.url, KEYS["admin"], KEYS["inference"], "Smol", messages)
    assert (messages[-1]["role"], messages[-1]["content"]) == ("tool", "42")


def test_the_anthropic_and_openai_clients_chat_and_stream(master, client):
    import anthropic  # here, or every worker would spend four seconds on it

    asked = {"model": "Smol", "max_tokens": 5, "messages": COUNT}
    claude = anthropic.Anthropic(base_url=master.url, api_key=KEYS["inference"])
    with claude, claude.messages.stream(**asked) as stream:
        replies = [stream.get_final_message(), claude.messages.create(**asked)]
    assert all(reply.model == "Smol" and reply.content[0].text for reply in replies)
    events = list(client.responses.create(model="Smol", input="Hello", max_output_tokens=5, stream=True))
    assert events[-1].response.model == "Smol"


def test_a_prompt_beyond_the_context_is_a_400_whose_type_is_in_the_history(master):
    reply = master.chat("Smol", messages=[{"role": "user", "content": "word " * (CONTEXT + 50)}], stream=True)
    assert reply.status_code == 400 and f"({reply.json()['error']['type']})" in str(master.record_of(reply))


def test_the_tokens_counted_on_every_api_are_those_that_the_server_reports(master):
    chat = {"messages": COUNT, "max_tokens": 3}
    for path, body in (
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "One, two,", "max_tokens": 3}),
        ("/v1/messages", chat),
        ("/v1/responses", {"input": "Count to ten.", "max_output_tokens": 3}),
    ):
        plain, streamed = (
            master.post(path, {"model": "Smol", "temperature": 0, "stream": on, **body})
            for on in (False, True)
        )
        usage = plain.json()["usage"]
        prompt = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        for record in map(master.record_of, (plain, streamed)):
            counted = record["prompt_tokens"], record["completion_tokens"], record["tokens_estimated"]
            assert counted == (prompt, 3, False), path
        assert '"choices":[]' not in streamed.text


def test_a_stream_has_usage_only_where_it_was_asked_for_and_keeps_its_fingerprint(client):
    asked = {"model": "Smol", "max_tokens": 3, "messages": COUNT, "stream": True}
    plain = list(client.chat.completions.create(**asked))
    assert not any(event.usage for event in plain) and plain[-1].system_fingerprint
    counted = list(client.chat.completions.create(**asked, stream_options={"include_usage": True}))
    assert [event.usage.completion_tokens for event in counted if event.usage] == [3]


def test_a_hang_up_frees_the_only_slot(master, engine):
    whole = master.chat("Smol", max_tokens=1).json()["usage"]
    with master.stream("Smol", ignore_eos=True, max_tokens=1900) as endless:
        next(tokens(endless.iter_lines()))
    assert master.post("/v1/chat/completions", chat_body("Smol", max_tokens=2), timeout=20).is_success
    record = master.record_of(endless)
    if engine == "vllm":  # llama-server has no counts until the end.
        assert (record["prompt_tokens"], record["tokens_estimated"]) == (whole["prompt_tokens"], False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cap_on_tokens_beyond_the_context_is_no_error_where_the_api_allows_it(master, stream):
    asked = {"model": "Smol", "messages": COUNT, "stream": stream}
    options = {"num_predict": 32000, "top_p": 0, "repeat_penalty": 0, "stop": [" "]}
    ollama = master.post("/api/chat", {**asked, "options": options})
    claude = master.post("/v1/messages", {**asked, "max_tokens": 32000, "stop_sequences": [" "]})
    assert ollama.status_code == claude.status_code == 200, ollama.text + claude.text
    assert "error" not in ollama.text + claude.text
    assert json.loads(ollama.text.splitlines()[-1])["prompt_eval_duration"] > 100_000


def test_a_response_goes_on_from_the_last_and_its_prompt_is_read_from_the_cache(client):
    asked = {"model": "Smol", "max_output_tokens": 3, "temperature": 0}
    first = client.responses.create(input="word " * 300, **asked)
    chained = {"input": "Go on.", "previous_response_id": first.id}
    usage = client.responses.create(**chained, **asked).usage
    assert usage.input_tokens > first.usage.input_tokens >= usage.input_tokens_details.cached_tokens - 3 > 250
    assert client.responses.input_tokens.count(model="Smol", **chained).input_tokens == usage.input_tokens


def test_messages_calls_a_tool_names_its_stop_sequence_and_goes_on_from_a_prefill(master):
    def ask(*messages, **fields):
        asked = {"model": "Smol", "max_tokens": 60, "temperature": 0, "messages": messages, **fields}
        return master.post("/v1/messages", asked).raise_for_status().json()

    def example(a, b):
        call = {"type": "tool_use", "id": f"call{a}", "name": "add", "input": {"a": a, "b": b}}
        question, _, _, answer = worked_example("add", a, b)
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": str(a + b)}
        return [
            question,
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
            answer,
        ]

    numbers = {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    }
    tools = [{"name": "add", "description": "Adds two numbers.", "input_schema": numbers}]
    reply = ask(*example(1, 2), *example(5, 9), example(17, 25)[0], tools=tools)
    assert (reply["stop_reason"], reply["content"][-1]["input"]) == ("tool_use", {"a": 17, "b": 25})
    reply = ask(*COUNT, {"role": "assistant", "content": "1, 2, 3, 4,"}, stop_sequences=["7"])
    assert (reply["content"][0]["text"], reply["stop_sequence"]) == (" 5, 6, ", "7")


def test_a_prompt_beyond_the_context_says_by_how_much_on_messages(master):
    reply = master.post(
        "/v1/messages", {"model": "Smol", "messages": [{"role": "user", "content": "word " * 3000}]}
    )
    assert reply.status_code == 400 and f"tokens > {CONTEXT} maximum" in reply.json()["error"]["message"]


def test_a_model_that_cannot_fill_in_the_middle_says_so_on_every_api(master):
    for path, body in (
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}),
        ("/api/generate", {"prompt": "a", "suffix": "b"}),
    ):
        reply = master.post(path, {"model": "Smol", **body})
        assert reply.status_code == 400 and "does not support insert" in reply.text


def test_an_embedding_model_is_listed_as_one_and_answers(master, client, engine):
    listed = {each["name"]: each for each in master.get("/api/tags", "inference").json()["models"]}["Mini"]
    assert listed["capabilities"][0] == "embedding"
    assert listed["details"]["format"] == ("safetensors" if engine == "vllm" else "gguf")
    assert master.chat("Mini").status_code == 400 and master.row(public_id="Mini")["loads"] == 0
    unnamed = master.post("/v1/embeddings", {"input": ["horse", "pony", "invoice"]}).json()
    horse, pony, invoice = (row["embedding"] for row in unnamed["data"])
    near, far = (sum(a * b for a, b in zip(horse, other, strict=True)) for other in (pony, invoice))
    assert len(horse) == 384 and near > far + 0.1
    for encoding in ({}, {"encoding_format": "float"}):  # The SDK asks for base64.
        short = (
            client.embeddings.create(model="Mini", input="horse", dimensions=64, **encoding).data[0].embedding
        )
        assert short == pytest.approx([value / math.hypot(*horse[:64]) for value in horse[:64]], abs=0.01)
    for path, body, figure in (
        ("/v1/embeddings", {"input": "horse", "dimensions": 385}, "384"),
        ("/v1/embeddings", {"input": "word " * 1500}, "(512|256) maximum"),
        *[("/v1/rerank", {"query": "a", "documents": ["word " * 1500]}, "(512|256) maximum")]
        * (engine == "vllm"),
    ):
        refused = master.post(path, {"model": "Mini", **body})
        assert refused.status_code == 400 and re.search(figure, refused.text), refused.text
    master.admin("unload", model="Mini").raise_for_status()


def test_a_failed_start_gives_its_cause(master):
    assert "--no-such-flag" in master.chat("Broken").text


def test_the_engine_keeps_to_its_reservation_and_listens_nowhere_but_on_loopback(cluster, engine):
    master, node = cluster
    content(master.chat("Smol", max_tokens=1))
    (occupant,) = until(lambda: [each for each in master.devices()[0]["models"] if each["used"]])
    program = 100 * MB if engine == "llama.cpp" else 0  # In RAM, its estimate has the model's buffers alone.
    assert occupant["used"] <= occupant["reserved"] + program
    family = psutil.Process(node.process.pid).children(recursive=True)
    listeners = [
        each for process in family for each in process.net_connections("tcp") if each.status == "LISTEN"
    ]
    assert {each.laddr.ip for each in listeners} <= {"127.0.0.1", "::1"}
