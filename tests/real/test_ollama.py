"""Ollama's own clients through a master and a node to a real llama-server, and a real Ollama to compare."""

import json
import math
import subprocess
from itertools import groupby

import httpx
import pytest

from tests.support.ollama import Ollama, environment, objects
from tests.support.processes import until
from tests.support.router import bearer

pytestmark = [pytest.mark.clients, pytest.mark.timeout(240)]

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NUMBERS = {"a": {"type": "number"}, "b": {"type": "number"}}
SCHEMA = {"type": "object", "properties": NUMBERS, "required": ["a", "b"]}
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Add two numbers", "parameters": SCHEMA},
}
STORY = [{"role": "user", "content": "Tell me a long story."}]
SHORT = {"num_predict": 3, "temperature": 0}

GO_TURNS = """{{ range .Messages }}<|im_start|>{{ .Role }}
%s{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
GO_THINKING = GO_TURNS % "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}"
GO_THINKING += "{{ if .Think }}<think>{{ end }}"
GO_TOOLS = """<|im_start|>system
Functions:{{ range .Tools }} {{ .Function }}{{ end }}
Call one between <tool_call> and </tool_call>.<|im_end|>
{{ range .Messages }}<|im_start|>{{ if eq .Role "tool" }}user
Result: {{ else }}{{ .Role }}
{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
JINJA_THINKING = """
{%- for m in messages %}{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.reasoning_content %}{{- '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{%- endif %}
{{- m.content + '<|im_end|>\\n' }}{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n<think>\\n' }}
{%- if enable_thinking is defined and not enable_thinking %}{{- '\\n</think>\\n\\n' }}{%- endif %}{%- endif %}
"""


def sums(*pairs):
    """The model calls a tool only after two worked examples. The last pair is the question."""
    messages = []
    for a, b in pairs:
        messages += [
            {"role": "user", "content": f"Use the tool to add {a} and {b}."},
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "add", "arguments": {"a": a, "b": b}}}],
            },
            {"role": "tool", "tool_name": "add", "content": str(a + b)},
            {"role": "assistant", "content": f"The answer is {a + b}."},
        ]
    return messages[:-3]


QUESTION = sums((1, 2), (5, 9), (17, 25))


@pytest.fixture(scope="module")
def weights(provided):
    return str(provided("MODEL", "SmolLM2-135M-Instruct as a GGUF file")), str(
        provided("EMBEDDING_MODEL", "MiniLM")
    )


@pytest.fixture(scope="module")
def real(shared_fleet, provided, weights):
    ollama, (text, embedder) = Ollama(shared_fleet, provided("OLLAMA", "Ollama's program")), weights
    for name, template in (("smol", GO_TURNS % ""), ("think", GO_THINKING), ("tools", GO_TOOLS)):
        ollama.create(name, text, "PARAMETER num_ctx 1024", f'TEMPLATE """{template}"""')
    ollama.create("mini", embedder)
    return ollama


@pytest.fixture(scope="module")
def master(shared_fleet, provided, weights, real):
    """It needs no key, as the ollama command cannot send one."""
    (text, embedder), thinking = weights, shared_fleet.home / "thinking.jinja"
    thinking.write_text(JINJA_THINKING)
    templates = {"smol": None, "think": thinking, "tools": provided("TEMPLATE", "a template with tools")}
    models = {
        f"{name}.model.yaml": {
            "weights": text,
            "context": 1024,
            "parallel": 1,
            "args": ["-t", "1", *(["--chat-template-file", str(file)] if file else [])],
        }
        for name, file in templates.items()
    }
    models["mini.model.yaml"] = {"weights": embedder, "args": ["-t", "1"]}
    models["outside.model.yaml"] = {"engine": "external", "url": f"{real.url}/v1", "upstream_model": "think"}
    llama = {"binary_path": str(provided("OLD_LLAMA_SERVER", "a llama-server"))}
    return shared_fleet.cluster(models, llama=llama, security={"profile": "trusted_lan"})[0]


@pytest.fixture
def client(master):
    import ollama

    with ollama.Client(master.url) as client:
        yield client


def test_the_python_client_lists_and_shows(client):
    assert "smol:latest" in [model.model for model in client.list().models]
    shown = client.show("tools:latest")
    assert shown.capabilities == ["completion", "tools"] and shown.modelinfo["llama.block_count"] == 30


def test_the_python_client_gets_the_same_chat_whole_and_streamed(client):
    whole = client.chat("smol", STORY, options=SHORT)
    parts = list(client.chat("smol:latest", STORY, options=SHORT, stream=True))
    assert "".join(part.message.content for part in parts) == whole.message.content != ""
    assert (parts[-1].eval_count, parts[-1].prompt_eval_count) == (3, whole.prompt_eval_count)


def test_the_python_client_goes_on_from_a_context(client):
    first = client.generate("smol", "My name is Ann.", options=SHORT)
    second = client.generate("smol", "Who am I?", context=first.context, options=SHORT)
    assert second.prompt_eval_count > first.prompt_eval_count + first.eval_count


def test_the_python_client_gets_the_format_that_it_asks_for(client):
    assert client.generate("smol", "1, 2,", raw=True, format="json", options=SHORT).response[0] == "{"
    assert (
        client.generate("smol", "Hi", format={"enum": ["yes"]}, options=SHORT | {"num_predict": 9}).response
        == '"yes"'
    )
    assert (
        client.chat("smol", STORY, format="json", options=SHORT | {"num_predict": 12}).message.content[0]
        == "{"
    )


def test_the_python_client_is_told_of_a_prompt_that_is_too_long(client):
    import ollama

    with pytest.raises(ollama.ResponseError, match="tokens > 1024 maximum") as refusal:
        client.generate("smol", "word " * 1100)
    assert refusal.value.status_code == 400


def test_the_python_client_calls_a_tool(client):
    messages = list(QUESTION)
    messages.append(client.chat("tools", messages, tools=[ADD], options={"temperature": 0}).message)
    (call,) = messages[-1].tool_calls
    assert (call.function.name, call.function.arguments) == ("add", {"a": 17, "b": 25})
    messages.append({"role": "tool", "tool_name": "add", "content": "42"})
    assert "42" in client.chat("tools", messages, tools=[ADD], options={"temperature": 0}).message.content


def test_the_python_client_embeds_and_a_long_input_is_cut(client):
    near, long = client.embed("mini", ["word " * 510, "word " * 3000], dimensions=100).embeddings
    assert (
        long == pytest.approx(near, abs=1e-3) and math.hypot(*long) == pytest.approx(1) and len(long) == 100
    )
    assert len(client.embeddings("mini", "a").embedding) == 384


def test_the_command_works(master, shared_fleet, provided):
    program = provided("OLLAMA", "Ollama's program")

    def run(*arguments):
        env = environment(shared_fleet, master.url)
        done = subprocess.run(
            [program, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        return " ".join((done.stderr if done.returncode else done.stdout).split())

    assert " 144 MB " in run("list", "smol")
    assert "architecture llama parameters 134.52M context length 8192" in run("show", "smol:latest")
    assert "Paris" in run("run", "smol", "--nowordwrap", "--format", '{"enum": ["Paris"]}', "Name a city.")
    assert run("ps", "smol").endswith("100% CPU 1024 Forever")
    assert run("run", "mini", "a").count(",") == 383
    run("stop", "smol")
    assert run("ps", "smol").endswith("UNTIL") and "hostler model apply" in run("run", "absent", "Hi")


def shape(value, name=""):
    """The fields and their types. Several of one shape count as one, as the two engines' texts differ."""
    if isinstance(value, dict):
        return {key: shape(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [each for each, _ in groupby(map(shape, value))]
    return value if name in ("done", "done_reason", "role") else type(value).__name__


def requests_to_compare():
    def chat(model="smol", **fields):
        return "/api/chat", {"model": model, "messages": STORY, "options": SHORT, **fields}

    def generate(**fields):
        return "/api/generate", {"model": "smol", "prompt": "Count: 1, 2,", "options": SHORT, **fields}

    yield "/api/chat", {"model": "smol"}
    for stream in (True, False):
        yield chat(stream=stream)
        yield generate(stream=stream, system="Agree.", format={"enum": ["yes"]}, options={"temperature": 0})
        yield generate(stream=stream, raw=True)
    yield chat(options=SHORT | {"unknown": 1, "num_ctx": 1024}, think=False, unknown=1)
    for top in (0, 2):
        yield chat(stream=False, logprobs=True, top_logprobs=top)
    yield from (
        chat(tools=[ADD]),
        chat(think=True),
        chat(think="x"),
        chat(keep_alive="5"),
        generate(suffix="x"),
    )
    yield from (chat("absent"), chat("mini"), chat(""), generate(raw=True, system="x"), chat(top_logprobs=21))
    yield chat(messages=[{**STORY[0], "images": [f"data:image/png;base64,{PIXEL}"]}])
    yield chat(messages=[{"role": "user", "content": [{"type": "text", "text": "x"}]}])
    yield "/api/generate", {"model": "smol", "keep_alive": 0}
    for stream in (True, False):
        yield chat("think", stream=stream, think=True)
    yield "/api/chat", {"model": "think", "messages": [], "keep_alive": "0s"}
    for stream in (True, False):
        yield chat("tools", messages=QUESTION, tools=[ADD], stream=stream, options={"temperature": 0})
    yield chat(
        "tools", messages=[*STORY, {"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}]
    )
    for fields in ({}, {"input": 3}, {"input": "a"}, {"input": ["a", "b"], "dimensions": 2}):
        yield "/api/embed", {"model": "mini", **fields}
    for truncate in (True, False):
        yield "/api/embed", {"model": "mini", "input": "word " * 600, "truncate": truncate}
    yield from (("/api/embeddings", {"model": "mini", "prompt": prompt}) for prompt in ("a", ""))
    yield "/api/show", {"model": "absent"}


def test_an_image_for_a_text_model_is_refused_although_a_real_ollama_would_drop_it(
    shared_fleet, master, real
):
    external = {"engine": "external", "url": f"{real.url}/v1", "upstream_model": "smol"}
    shared_fleet.node("beside-ollama", {"real.model.yaml": external})
    for model in ("smol", "real"):
        reply = master.post("/api/chat", {"model": model, "messages": [{**STORY[0], "images": [PIXEL]}]})
        assert reply.status_code == 400 and "takes no images" in reply.json()["error"]


def test_replies_have_the_fields_and_types_of_a_real_ollamas(master, real):
    def outline(reply):
        lines = [json.loads(line) for line in reply.text.splitlines()]
        return reply.status_code, reply.headers["content-type"].partition(";")[0], shape(lines)

    with httpx.Client(base_url=real.url, timeout=120) as theirs:
        for path, body in requests_to_compare():
            ours = master.post(path, body)
            assert outline(ours) == outline(theirs.post(path, json=body)), (path, body)

        clients = master.http, theirs
        assert len({client.get(path).text for client in clients for path in ("/", "/api/version")}) == 2
        for path, further in (("/api/tags", {"capabilities"}), ("/api/ps", {"capabilities", "modified_at"})):
            listings = (client.get(path).json()["models"] for client in clients)
            ours, real_one = (
                next(each for each in models if each["model"] == "mini:latest") for models in listings
            )
            assert shape({key: ours[key] for key in ours.keys() - further}) == shape(real_one)
        for name in ("smol", "think", "tools", "mini"):
            ours, real_one = (client.post("/api/show", json={"model": name}).json() for client in clients)
            assert {key: type(ours[key]) for key in ours} == {key: type(real_one[key]) for key in real_one}
            assert ours["details"] == real_one["details"] | {"parent_model": ""}
            assert ours["capabilities"] == real_one["capabilities"]
            assert real_one["model_info"].items() <= ours["model_info"].items()


def test_a_real_ollama_is_relayed_to_and_guarded(master, real):
    for name in real.loaded():  # models of the same weights would share one runner
        httpx.post(f"{real.url}/api/generate", json={"model": name, "keep_alive": 0})
    until(lambda: not real.loaded())
    asked = {"model": "outside:latest", "prompt": "Hi", "template": "{{ .Prompt }}", "options": SHORT}
    assert master.chat("outside", max_tokens=1, Model="absent").is_success
    lines = objects(master.post("/api/generate", asked | {"keep_alive": -1}))
    assert {line["model"] for line in lines} == {"outside:latest"} and lines[-1]["context"]
    assert real.loaded()["think:latest"]["expires_at"] < "2100"
    shown = master.post("/api/show", {"model": "outside"}).json()
    assert (
        shown["capabilities"] == ["completion", "thinking"] and shown["model_info"]["llama.block_count"] == 30
    )
    unload = {"model": "outside", "keep_alive": 0}
    assert master.post("/api/generate", unload).status_code == 403
    admin = bearer(master.add_key("root", "admin,inference"))
    assert master.post("/api/generate", unload, headers=admin).json()["done_reason"] == "unload"
    until(lambda: "think:latest" not in real.loaded())


def test_init_serves_a_real_store_under_its_names_with_its_system_prompt(fleet, provided, weights):
    ollama = Ollama(fleet, provided("OLLAMA", "Ollama's program"))
    ollama.create("smollm2:135m", weights[0], "SYSTEM " + "arr " * 100, "PARAMETER num_predict 3")
    router = fleet.router(
        "solo", "standalone", llama={"binary_path": str(provided("LLAMA_SERVER", "a llama-server"))}
    )
    router.write_config()
    status, printed = router.command("init", fleet.home / "ollama/.ollama/models")
    assert status == 0, printed
    reply = (
        router.start().post("/api/chat", {"model": "smollm2:135m", "messages": STORY, "stream": False}).json()
    )
    assert reply["prompt_eval_count"] > 100 and reply["eval_count"] == 3


def test_messages_and_responses_on_a_real_ollama_keep_their_history_and_are_never_cut(fleet, real):
    router = fleet.standalone({"smol.model.yaml": {"engine": "external", "url": f"{real.url}/v1"}})
    asked = {"model": "smol", "max_output_tokens": 2, "reasoning": {"effort": "high"}}
    first = router.post("/v1/responses", asked | {"input": "word " * 100}).json()
    second = router.post(
        "/v1/responses", asked | {"input": "Go on.", "previous_response_id": first["id"]}
    ).json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] > 100
    refused = router.post(
        "/v1/messages", {"model": "smol", "messages": [{"role": "user", "content": "word " * 2000}]}
    )
    assert refused.status_code == 400 and "1024 maximum" in refused.text
