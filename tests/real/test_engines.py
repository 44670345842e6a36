"""The same promises on llama.cpp, vLLM, llama-server as a command, and Ollama as an external server."""

import re

import openai
import psutil
import pytest

from hostler_common.sizes import MB
from tests.support import wire
from tests.support.engines import on_vllm
from tests.support.fleet import toolset
from tests.support.ollama import Ollama
from tests.support.processes import until
from tests.support.router import KEYS, chat_body, content, tokens

pytestmark = pytest.mark.engines

# Ollama has no `ignore_eos`, so it is the schema that lets no reply end.
WORDS = {"type": "array", "minItems": 1000, "items": {"enum": ["one two three four five six"]}}
ENDLESS = {"type": "json_schema", "json_schema": {"name": "words", "schema": WORDS}}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "engine", ["llama.cpp", "command", "external", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def test_chat_streams_usage_tools_affinity_hang_ups_and_failover(fleet, provided, engine):
    weights = str(provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file"))
    llama = str(provided("OLD_LLAMA_SERVER", "a llama-server"))
    master, owners = fleet.master(), {}
    master.http.timeout = 300
    for name in "ab":
        model = {"engine": engine, "parallel": 1, "toolsets": ["dev"]}
        if engine == "external":
            ollama = Ollama(fleet, provided("OLLAMA", "Ollama's program"))
            if not owners:
                ollama.create("smol:135m", weights, "PARAMETER num_ctx 8192", 'TEMPLATE "{{ .Prompt }}"')
            owners[name] = ollama.process
            model |= {"url": f"{ollama.url}/v1", "upstream_model": "smol:135m"}
        elif engine == "command":
            model["command"] = [llama, "-m", weights, "--port", "{port}", "-c", "8192", "-t", "1", "-np", "1"]
            model["env"] = {"LLAMA_API_KEY": "{key}"}
        elif engine == "vllm":
            model |= on_vllm(provided, context=8192)
        else:
            model |= {"weights": weights, "context": 8192, "args": ["-t", "1"]}
        models = {"Smol.model.yaml": model, "dev.mcp.json": toolset(fleet.server())}
        node = fleet.node(name, models, llama={"binary_path": llama})
        owners.setdefault(name, psutil.Process(node.process.pid))
        master.row(node_id=name, public_id="Smol", available=True)
        master.admin("load", model="Smol", node_id=name).raise_for_status()

    client = openai.OpenAI(base_url=f"{master.url}/v1", api_key=KEYS["inference"], max_retries=0)
    asked = {
        "model": "Smol",
        "max_tokens": 3,
        "temperature": 0,
        "messages": [{"role": "user", "content": "1, 2,"}],
    }
    plain = client.chat.completions.with_raw_response.create(**asked)
    reply, home = plain.parse(), master.record_of(plain)["node"]
    assert reply.model == "Smol" and reply.choices[0].message.content
    with master.stream(**asked) as streamed:
        lines = list(streamed.iter_lines())
    assert "".join(tokens(lines)) == reply.choices[0].message.content and "smol" not in str(lines)
    record = master.record_of(streamed)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (reply.usage.prompt_tokens, 3)
    assert record["node"] == home and not record["tokens_estimated"]
    assert master.call_json("Smol", "echo", {"a": 1}) == {"a": 1}

    other = "b" if home == "a" else "a"
    master.admin("drain", node_id=other)
    for stream in (True, False):
        with wire.send(
            master, chat_body("Smol", stream=stream, response_format=ENDLESS, max_tokens=8000)
        ) as leaving:
            until(lambda: master.nodes(node_id=home, leases=1))
            assert not stream or wire.status(leaving) == 200
        # Its only slot would be busy for minutes.
        assert master.post("/v1/chat/completions", chat_body(**asked), timeout=20).is_success
    master.admin("resume", node_id=other)

    family = owners[home].children(recursive=True)
    for process in [owners[home], *family] if engine == "external" else family:
        process.kill()
    assert content(master.chat(**asked)) == reply.choices[0].message.content
    if engine == "external":
        until(lambda: master.row(node_id=home, public_id="Smol", loaded=False)["error"])


@pytest.mark.parametrize("build", ["LLAMA_SERVER", "OLD_LLAMA_SERVER"])
def test_the_estimate_is_within_a_tenth_of_the_buffers_that_the_server_logs(fleet, provided, build):
    weights, logs = (
        str(provided("MODEL", "a GGUF file")),
        {size: fleet.home / f"shared/{size}.log" for size in (512, 2048, 8192)},
    )
    models = {
        f"{size}.model.yaml": {
            "weights": weights,
            "context": size,
            "args": f"-t 1 --no-warmup -lv 4 --log-file {log}",
        }
        for size, log in logs.items()
    }
    router = fleet.standalone(models, llama={"binary_path": str(provided(build, "a llama-server"))})
    for size, log in logs.items():
        row = router.row(public_id=str(size), memory_source="estimated")
        router.admin("load", model=str(size)).raise_for_status()
        router.admin("unload", model=str(size))
        logged = dict(re.findall(r"(model|KV|compute) buffer size = +([\d.]+) MiB", log.read_text()))
        assert len(logged) == 3 and row["memory"] / MB == pytest.approx(
            sum(map(float, logged.values())), rel=0.1
        )
