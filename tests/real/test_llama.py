"""Stock clients, through a master and a node, to a real llama-server and a real model."""

import json
import signal
import sys

import openai
import psutil
import pytest

from examples.tool_loop import answer
from tests.support.processes import hostler, suspend, until
from tests.support.router import KEYS, content, tokens

pytestmark = pytest.mark.engines

DESK = {
    "name": "desk",
    "definition": {"command": sys.executable, "args": ["-m", "hostler_cli.demo_tools", "desk"]},
}
SMALL = {"contextsize": 2048, "threads": 1, "parallelrequests": 1}


@pytest.fixture
def weights(provided):
    return str(provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file"))


@pytest.fixture
def new_build(provided):
    return {"binary_path": str(provided("LLAMA_SERVER", "a llama-server that has --mcp-servers-config"))}


@pytest.fixture
def old_build(provided):
    return {"binary_path": str(provided("OLD_LLAMA_SERVER", "a llama-server without --mcp-servers-config"))}


def worked_example(name, a, b):
    call = {
        "id": f"call{a}",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps({"a": a, "b": b})},
    }
    return [
        {"role": "user", "content": f"Use the tool to add {a} and {b}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(a + b)},
        {"role": "assistant", "content": f"The answer is {a + b}."},
    ]


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("host", "name"), [("llama", "S_add"), ("node", "add")])
async def test_the_model_asks_for_a_tool_and_answers_from_its_result(
    fleet, provided, weights, new_build, host, name, capsys
):
    template = str(provided("TEMPLATE", "a chat template that gives SmolLM2 tools"))
    model = fleet.with_tools(
        {**DESK, "name": "S"}, host=host, model_param=weights, jinjatemplate=template, **SMALL
    )
    master, _ = fleet.cluster({"Smol": model}, llama=new_build, limits={"tool_start_timeout": 60})
    messages = [*worked_example(name, 1, 2), *worked_example(name, 5, 9), worked_example(name, 17, 25)[0]]
    assert "42" in await answer(master.url, KEYS["admin"], KEYS["inference"], "Smol", messages)
    assert (messages[-1]["role"], messages[-1]["content"]) == ("tool", "42")
    assert "of 9 tools" in capsys.readouterr().out


def test_the_anthropic_and_openai_clients_chat_and_stream(fleet, weights, new_build):
    import anthropic  # here, or every worker would spend four seconds on it

    master, _ = fleet.cluster({"Smol": {"model_param": weights, **SMALL}}, llama=new_build)
    asked = {"model": "Smol", "max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
    claude = anthropic.Anthropic(base_url=master.url, api_key=KEYS["inference"])
    with claude.messages.stream(**asked) as stream:
        replies = [stream.get_final_message(), claude.messages.create(**asked)]
    assert all(reply.model == "Smol" and reply.content[0].text for reply in replies)
    client = openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"])
    events = list(client.responses.create(model="Smol", input="Hello", max_output_tokens=5, stream=True))
    assert events[-1].response.model == "Smol"
    assert (
        master.chat("Smol", messages=[{"role": "user", "content": "word " * 3000}], stream=True).status_code
        == 400
    )


def test_the_tokens_counted_on_every_api_are_those_that_the_server_reports(fleet, weights, new_build):
    router = fleet.standalone({"Smol": {"model_param": weights, **SMALL}}, llama=new_build)
    chat = {"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 3}
    for path, body in (
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "One, two,", "max_tokens": 3}),
        ("/v1/messages", chat),
        ("/v1/responses", {"input": "Count to ten.", "max_output_tokens": 3}),
    ):
        plain, streamed = (
            router.post(path, {"model": "Smol", "ignore_eos": True, "stream": on, **body})
            for on in (False, True)
        )
        usage = plain.json()["usage"]
        prompt = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
        for record in map(router.record_of, (plain, streamed)):
            counted = record["prompt_tokens"], record["completion_tokens"], record["tokens_estimated"]
            assert counted == (prompt, 3, False), path
        assert '"choices":[]' not in streamed.text


def test_each_of_several_slots_may_use_the_whole_context(fleet, weights, old_build):
    model = {"model_param": weights, **SMALL, "contextsize": 1024, "parallelrequests": 4}
    router = fleet.standalone({"Smol": model}, llama=old_build)
    assert router.post(
        "/v1/completions", {"model": "Smol", "prompt": "word " * 300, "max_tokens": 1}
    ).is_success


def test_a_hang_up_frees_the_servers_only_slot(fleet, weights, new_build):
    router = fleet.standalone(
        {"Smol": {"model_param": weights, **SMALL, "contextsize": 8192}}, llama=new_build
    )
    with router.stream("Smol", ignore_eos=True) as endless:
        next(tokens(endless.iter_lines()))
    assert content(router.chat("Smol", max_tokens=2))


@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_a_real_server_is_blamed_for_a_freeze_and_not_for_an_image_or_a_long_prompt(
    fleet, weights, build, request
):
    model = {"model_param": weights, **SMALL}
    router = fleet.standalone(
        {"Smol": model}, llama=request.getfixturevalue(build), limits={"probe_timeout": 2}
    )
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert [router.chat("Smol", messages=image).status_code for _ in range(3)] == [500] * 3
    assert router.chat("Smol", messages=[{"role": "user", "content": "word " * 600}], max_tokens=1).is_success
    assert not router.rows(resting=True) and "stopped answering" not in router.log
    server = psutil.Process(router.process.pid).children(recursive=True)[-1]
    suspend(server.pid)
    assert "llama-server has stopped answering" in router.chat("Smol").text
    server.send_signal(signal.SIGCONT)
    until(lambda: router.rows(state="ready", loads=1))
    assert router.chat("Smol", max_tokens=1).is_success


def test_a_real_embedding_model_answers_through_the_master(fleet, provided, old_build):
    embedder = str(provided("EMBEDDING_MODEL", "all-MiniLM-L6-v2 as a GGUF file"))
    master, _ = fleet.cluster(
        {"Mini": {"model_param": None, "embeddingsmodel": embedder, "threads": 1}}, llama=old_build
    )
    client = openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"])
    horse, pony, invoice = (
        row.embedding
        for row in client.embeddings.create(model="Mini", input=["horse", "pony", "invoice"]).data
    )
    near, far = (sum(a * b for a, b in zip(horse, other, strict=True)) for other in (pony, invoice))
    assert len(horse) == 384 and near > far + 0.2


def test_real_start_up_failures_give_their_cause(fleet, weights, old_build):
    models = {
        "tools": fleet.with_tools(host="llama", model_param=weights),
        "flag": {"model_param": weights, "router_extra_args": ["--no-such-flag"]},
        "corrupt": {},
    }
    router = fleet.standalone(models, llama=old_build)
    assert "too old for --mcp-servers-config" in router.chat("tools").text
    assert "invalid argument: --no-such-flag" in router.chat("flag").text
    assert "exited with code 1" in router.chat("corrupt").text


@pytest.mark.timeout(240)
@pytest.mark.parametrize("build", ["new_build", "old_build"])
def test_files_that_users_saved_start_both_builds(fleet, provided, weights, build, request):
    files = sorted(provided("KCPPS", "a folder of .kcpps files saved by KoboldCpp").glob("*.kcpp?"))
    ours = {"model_param": weights, "model": [], "mmproj": None, "draftmodel": None, "embeddingsmodel": None}
    models = {file.stem: json.loads(file.read_bytes()) | ours for file in files}
    # Their thread counts would take minutes on a small machine.
    threads = {"extra_args": ["--threads", "1", "--threads-batch", "1"]}
    router = fleet.standalone(models, llama=request.getfixturevalue(build) | threads)
    assert models and all(content(router.chat(name, max_tokens=2, temperature=0)) for name in models)


def test_the_demo_serves_chat_when_given_a_model(weights, old_build):
    result = hostler("demo", "--once", "--model", weights, "--llama-server", old_build["binary_path"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.split('hostler do?"\n')[1].splitlines()[0].strip("- ")
