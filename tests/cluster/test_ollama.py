"""Ollama's API through a master and its nodes: discovery, loads, `keep_alive`, slow engines and errors."""

import json
import time
from datetime import datetime

import pytest

from hostler_common.sizes import GB
from tests.support.gguf import LLAMA_8B, write_gguf
from tests.support.ollama import objects
from tests.support.processes import free_port, until
from tests.support.router import bearer, content

HI = [{"role": "user", "content": "Hi"}]
WITH_TOOLS = "{# %s #}{%%- if tools %%}{{ tools }}{%%- endif %%}<think>" % ("far into the template " * 100)


@pytest.fixture(scope="module")
def master(shared_fleet):
    fleet, shape = shared_fleet, {**LLAMA_8B, "attention.layer_norm_rms_epsilon": 1e-5}

    def weights(name, template):
        keys = {"general.file_type": 15, "tokenizer.chat_template": template, "tokenizer.ggml.tokens": ["a"]}
        return str(write_gguf(fleet.home / name, shape=shape, tensors={"w": 1_500_000}, keys=keys))

    able, plain = weights("able.gguf", WITH_TOOLS), weights("plain.gguf", "You have no tools. {{ messages }}")
    (file := fleet.home / "tools.jinja").write_text(WITH_TOOLS)
    models = {
        "able": {"model_param": able, "contextsize": 4096},
        "plain": fleet.with_tools(model_param=plain),
        "given": {"model_param": plain, "router_extra_args": ["--chat-template-file", str(file), "-c", "99"]},
        "K": {"model_param": plain, "backend_mode": "kobold", "embeddingsmodel": fleet.weights("embedder")},
        **{name: {} for name in ("own", "shared", "busy", "timed")},
        "pinned": {"router_pinned": True},
    }
    master = fleet.router("master", "master", limits={"keepalive": 0.3})
    master.start(models={"aliases": {"qwen3:8b": "able", "gpt": "K", "own:latest": "able"}})
    fleet.node("a", {name: {**settings, "router_gpus": 0} for name, settings in models.items()})
    return master


def ask(master, model, path="/api/chat", key="inference", **body):
    return master.post(path, {"model": model, **body}, headers=bearer(key))


def chat(master, model, **body):
    return ask(master, model, messages=HI, **body)


def running(master):
    return {model["name"]: model for model in master.get("/api/ps", "inference").json()["models"]}


def test_a_model_is_described_from_its_header_without_a_load(master, shared_fleet):
    shown = ask(master, "given:latest", "/api/show").json()
    details = {
        "family": "llama",
        "families": ["llama"],
        "parameter_size": "1.50M",
        "quantization_level": "Q4_K_M",
    }
    assert details.items() <= shown["details"].items() and shown["template"] == WITH_TOOLS
    info = shown["model_info"]
    assert (info["llama.context_length"], info["llama.attention.layer_norm_rms_epsilon"]) == (131072, 1e-5)
    assert info["tokenizer.ggml.tokens"] is None and "tokenizer.chat_template" not in info
    assert shown["parameters"] == "num_ctx 99" and "given" not in shared_fleet.loads()


def test_tools_and_thinking_are_listed_where_the_template_takes_them(master):
    tags = {
        model["name"]: model["capabilities"]
        for model in master.get("/api/tags", "inference").json()["models"]
    }
    assert tags["able"] == tags["given"] == tags["qwen3:8b"] == ["completion", "tools", "thinking"]
    assert (tags["plain"], tags["K"]) == (["completion"], ["completion", "embedding", "tools"])
    as_the_command = bearer("inference") | {"User-Agent": "ollama/0.24.0 (amd64 linux) Go/go1.26"}
    assert master.post("/api/show", {"name": "K"}, headers=as_the_command).json()["capabilities"] == [
        "completion",
        "tools",
    ]


def test_a_listed_name_works_on_every_route_and_comes_back_as_it_was_sent(master):
    listed = [model["model"] for model in master.get("/api/tags", "inference").json()["models"]]
    assert {"able:latest", "gpt:latest", "qwen3:8b"} <= set(listed)
    for name in ("able:latest", "gpt:latest", "qwen3:8b"):
        assert {line["model"] for line in objects(chat(master, name))} == {name}
        assert (
            master.chat(name).json()["model"]
            == master.get(f"/v1/models/{name}", "inference").json()["id"]
            == name
        )
    key = master.add_key("narrow", models=["able"])
    for path in ("/api/chat", "/api/show"):
        statuses = [
            ask(master, name, path, key).status_code for name in ("able:latest", "K:latest", "Able:latest")
        ]
        assert statuses == [200, 404, 404]


def test_a_name_that_really_ends_in_the_tag_wins(master):
    listed = {each["name"]: each["model"] for each in master.get("/api/tags", "inference").json()["models"]}
    assert (listed["own"], listed["own:latest"]) == ("own", "own:latest")
    assert ask(master, "own:latest", "/api/show").json()["parameters"] == "num_ctx 4096"


def test_a_wrong_base_url_gets_an_error_that_ollamas_clients_can_show(master):
    assert "did you mean /api/chat?" in ask(master, "able", "/v1/api/chat").json()["error"].partition(";")[2]


def test_a_refused_request_loads_nothing(master, shared_fleet):
    for body in ({"tools": [{"function": {"name": "f"}}]}, {"think": True}, {"keep_alive": "5"}):
        reply = chat(master, "plain", **body)
        assert reply.status_code == 400 and next(iter(body)) in reply.json()["error"]
    assert ask(master, "plain", "/api/embed", input="a").status_code == 400
    assert "plain" not in shared_fleet.loads()


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_kobold_streams_as_it_generates_and_a_slow_reply_keeps_its_lines_apart(master, shared_fleet, path):
    first, second = f"first{len(path)}", f"second{len(path)}"
    body = {
        "model": "K",
        "messages": HI,
        "prompt": "Hi",
        "script": [{"gate": first}, "a", {"gate": second}, "b"],
    }
    with master.http.stream("POST", path, json=body, headers=bearer("inference")) as reply:
        assert reply.headers["content-type"] == "application/x-ndjson"  # it came with a keepalive
        shared_fleet.open(first)
        lines = map(json.loads, reply.iter_lines())
        sent = [next(lines)]
        shared_fleet.open(second)
        sent += lines
    assert [(each.get("message") or {}).get("content", each.get("response")) for each in sent] == [
        "a",
        "b",
        "",
    ]
    record = master.record_of(reply)
    assert (record["prompt_tokens"], record["completion_tokens"], record["tokens_estimated"]) == (7, 2, False)


def test_kobold_embeds(master):
    (vector,) = ask(master, "K", "/api/embed", input="a").json()["embeddings"]
    assert vector == pytest.approx([0.2**0.5, -(0.8**0.5)])
    assert ask(master, "K", "/api/embeddings", prompt="a").json() == {"embedding": [0.25, -0.5]}


def test_errors_are_text_and_a_crash_ends_the_stream_with_one(master):
    reply = chat(master, "K", status=500)
    assert (reply.status_code, reply.json()) == (400, {"error": "Error parsing input."})
    unknown = chat(master, "K", key="wrong").json()
    assert unknown["status"] == unknown["error"] and "key is wrong" in unknown["error"]
    first, last = objects(chat(master, "K", script=["a", {"die": True}]))
    assert not first["done"] and list(last) == ["error"] and isinstance(last["error"], str)


def test_a_hang_up_stops_the_engine(master, shared_fleet):
    body = {"model": "K", "messages": HI, "tag": "left", "script": ["a", {"gate": "never"}]}
    with master.http.stream("POST", "/api/chat", json=body, headers=bearer("inference")) as reply:
        assert json.loads(next(reply.iter_lines()))["message"]["content"] == "a"
    assert shared_fleet.wait_for("hang_up", tag="left")


def test_a_key_unloads_only_what_nobody_else_depends_on(master, shared_fleet):
    def unload(model, key):
        return ask(master, model, "/api/generate", key, prompt="", keep_alive=0)

    ann, bob, root = master.add_key("ann"), master.add_key("bob"), master.add_key("root", "admin,inference")
    for model in ("own", "shared", "pinned"):
        loading = ask(master, model, key=ann)
        assert loading.json()["done_reason"] == "load" and model in running(master)
    assert master.record_of(loading)["prompt_tokens"] == 0
    content(master.chat("shared", key=bob))
    with master.stream("busy", "a", {"gate": "busy"}, key=ann):
        until(lambda: master.rows(public_id="busy", loaded=True))
        for model, key in (("own", bob), ("shared", ann), ("pinned", ann), ("busy", ann)):
            refusal = unload(model, key)
            assert refusal.status_code == 403 and "keep_alive" in refusal.json()["error"]
    for model, key in (("own", ann), ("own", bob), ("shared", root), ("pinned", root)):
        assert unload(model, key).json()["done_reason"] == "unload" and model not in running(master)
    assert shared_fleet.loads().count("own") == 1


def test_only_an_admins_keep_alive_changes_when_a_model_expires(master):
    def seconds_left():
        return datetime.fromisoformat(running(master)["timed"]["expires_at"]).timestamp() - time.time()

    root = master.add_key("timer", "admin,inference")
    objects(chat(master, "timed", key=root, keep_alive="1h"))
    for keep_alive in (0, -1):
        objects(chat(master, "timed", keep_alive=keep_alive))
    master.admin("load", model="able")  # a snapshot brings a heartbeat with it
    master.admin("unload", model="able")
    until(lambda: 3500 < seconds_left() <= 3600)
    for model in ("pinned", "timed"):
        objects(chat(master, model, key=root, keep_alive=0))
    until(lambda: "timed" not in running(master))
    assert "pinned" in running(master)
    master.admin("unload", model="pinned")


def test_an_unload_reaches_every_replica_and_a_slow_load_is_one_line(fleet):
    master, nodes = fleet.replicas("ab", {"M": {}}, "M", limits={"keepalive": 0.2})
    root = master.add_key("root", "admin,inference")
    assert objects(ask(master, "M:latest", key=root, keep_alive="0s"))[0]["done_reason"] == "unload"
    assert master.loaded_on("M") == []
    for node in nodes:
        node.behave(load_gate="slow")
    with master.http.stream(
        "POST", "/api/generate", json={"model": "M"}, headers=bearer("inference")
    ) as reply:
        fleet.open("slow")
        (line,) = reply.iter_lines()
    assert json.loads(line)["done_reason"] == "load"


def test_ps_gives_the_memory_on_the_gpu_and_the_ttl(fleet):
    models = {"M": {"router_memory": "3GB", "router_ttl": "10m"}, "cpu": {"usecpu": True, "router_gpus": 0}}
    router = fleet.standalone(models, backend={"gpus": [0], "gpu_memory": "8GB"})
    for name in models:
        ask(router, name).raise_for_status()
    on_gpu, on_cpu = running(router)["M"], running(router)["cpu"]
    assert (on_gpu["size"], on_gpu["size_vram"], on_cpu["size_vram"]) == (3 * GB, 3 * GB, 0)
    until(lambda: datetime.fromisoformat(running(router)["M"]["expires_at"]).timestamp() < time.time() + 601)
    assert on_cpu["expires_at"] > "2200"


def test_any_openai_server_is_translated_for_under_its_own_name(fleet):
    command = fleet.server_command("--port", "{port}", "--served-model-name", "theirs")
    router = fleet.standalone(
        {"M.model.yaml": {"engine": "command", "command": command, "upstream_model": "theirs"}}
    )
    reply = chat(router, "M", stream=False).json()
    assert (reply["model"], reply["message"]["content"], reply["prompt_eval_count"]) == ("M", "solo", 7)
    assert objects(chat(router, "M"))[-1]["eval_count"] == 1


def test_only_an_admin_unloads_an_external_server_whoever_has_used_it(fleet):
    port = free_port()
    fleet.helper(fleet.server_command("--port", port, "--served-model-name", "M"))
    router = fleet.standalone({"M.model.yaml": {"engine": "external", "url": f"http://127.0.0.1:{port}/v1"}})
    router.row(loaded=True)
    router.admin("unload", model="M").raise_for_status()
    objects(chat(router, "M"))
    assert ask(router, "M", keep_alive=0).status_code == 403
