"""Servers that are known only by OpenAI's API, and KoboldCpp's ways of failing."""

import json
import os
import signal

import pytest

from tests.cluster.test_memory import flag
from tests.support import wire
from tests.support.fleet import tool, toolset
from tests.support.gguf import write_gguf
from tests.support.processes import free_port, is_alive, until
from tests.support.router import chat_body, content, tokens

KEY = "upstream-key-51c9"


@pytest.fixture(scope="module")
def both_loaded(shared_fleet):
    """A master whose node has loaded V on vLLM and S:1 on SGLang, and how each of the two was started."""
    fleet = shared_fleet
    (folder := fleet.home / "qwen").mkdir()
    (folder / "config.json").write_text('{"num_attention_heads": 32}')
    (folder / "model.safetensors").write_text("weights")
    common = {"context": 4096, "toolsets": ["dev"], "env": {"PATH": f"{fleet.home / 'a'}:${{PATH}}"}}
    models = {
        "V.model.yaml": {"engine": "vllm", "weights": str(folder), "memory": "60GB", **common},
        "S:1.model.yaml": {"engine": "sglang", "weights": "Qwen/Qwen3-8B", "memory": "4.5GB", **common},
        "dev.mcp.json": toolset(fleet.server()),
    }
    master, node = fleet.cluster(models, backend={"gpus": [0, 1, 2, 3], "gpu_memory": "24GB"})
    for program in ("vllm", "sglang"):
        (node.folder / program).symlink_to(node.fake("server"))
    for name in ("V", "S:1"):
        content(master.chat(name))
    return master, *fleet.events("start")


@pytest.mark.parametrize("name", ["V", "S:1"])
def test_vllm_and_sglang_stream_with_usage_and_have_their_tools(both_loaded, name):
    master, *_ = both_loaded
    with master.stream(name, "one", "two") as reply:
        assert list(tokens(reply.iter_lines())) == ["one", "two"]
    assert master.record_of(reply)["completion_tokens"] == 2 and "echo" in master.tool_names(name)


def test_vllm_and_sglang_get_their_weights_and_their_context(both_loaded, shared_fleet):
    _, vllm, sglang = both_loaded
    assert vllm["argv"][:2] == ["serve", str(shared_fleet.home / "qwen")]
    assert flag(sglang, "--model-path") == "Qwen/Qwen3-8B"
    assert flag(vllm, "--max-model-len") == flag(sglang, "--context-length") == "4096"


def test_vllm_listens_on_a_private_socket_with_a_key_and_sends_no_telemetry(both_loaded):
    _, vllm, _ = both_loaded
    assert flag(vllm, "--uds").startswith(vllm["env"]["TMPDIR"])
    assert vllm["env"]["VLLM_NO_USAGE_STATS"] == "1" and len(vllm["env"]["VLLM_API_KEY"]) > 20


def test_sglang_listens_on_loopback_with_a_key_that_is_not_in_its_command(both_loaded):
    *_, sglang = both_loaded
    assert flag(sglang, "--host") == "127.0.0.1"
    assert len(key := sglang["config"]["api-key"]) > 20 and key not in str(sglang["argv"])
    assert sglang["env"]["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file:///")


def test_vllm_and_sglang_get_their_devices_and_their_fraction(both_loaded):
    _, vllm, sglang = both_loaded
    assert [flag(start, "--tensor-parallel-size") for start in (vllm, sglang)] == ["4", "1"]
    assert flag(vllm, "--gpu-memory-utilization") == "0.625"  # 15 GB of each card's 24
    assert flag(sglang, "--mem-fraction-static") == "0.44"  # 88% of 4.5 GB, of the 9 that are free


def test_an_engines_error_keeps_its_message_and_its_retry_after_in_the_documented_shape(both_loaded):
    master, _, sglang = both_loaded
    missing = master.post("/v1/completions", {"model": "V"})
    assert missing.status_code == 404 and "does not serve /v1/completions" in missing.text
    flat = master.chat("S:1", temperature=-1)
    assert flat.json()["error"]["type"] == "BadRequestError" and "(BadRequestError)" in str(
        master.record_of(flat)
    )
    assert [master.chat("V", status=status).headers["retry-after"] for status in (429, 503)] == ["7", "7"]
    assert {"--sleep-on-idle", "--enable-cache-report"} <= set(sglang["argv"])


def test_a_cap_on_tokens_is_lifted_if_sglang_has_no_room_for_it(both_loaded, shared_fleet):
    master, *_ = both_loaded
    body = chat_body("S:1", stream=False, options={"num_predict": 32000})
    assert master.post("/api/chat", body).json()["prompt_eval_duration"] > 1000
    assert json.loads(shared_fleet.events("request")[-1]["raw"])["max_tokens"] is None
    for cap in (32000, 4090):
        assert master.chat("S:1", max_tokens=cap).is_success
        assert (
            "message_stop" in master.post("/v1/messages", chat_body("S:1", stream=True, max_tokens=cap)).text
        )


@pytest.mark.processes
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_vllm_and_sglang_leave_no_child_when_their_node_is_killed(fleet, engine):
    model = {"engine": engine, "weights": "Qwen/Qwen3-8B", "env": {"PATH": f"{fleet.home / 'a'}:${{PATH}}"}}
    master, node = fleet.cluster({"M.model.yaml": model})
    (node.folder / engine).symlink_to(node.fake("server"))
    node.behave(daemon=True)
    content(master.chat("M"))
    node.stop(signal.SIGKILL)
    until(lambda: not fleet.survivors(), 5)


def test_a_command_is_started_with_its_placeholders_and_stopped(fleet):
    command = fleet.server_command("--port", "{port}", "--served-model-name", "{name}", '{"a": 1}')
    model = {
        "engine": "command",
        "command": command,
        "upstream_model": "theirs",
        "env": {"VLLM_API_KEY": "{key}"},
    }
    router = fleet.standalone({"M.model.yaml": model}, backend={"gpus": [3]})
    assert router.chat("M").json()["model"] == "M"
    assert content(router.post("/v1/chat/completions", {"messages": []}, params={"model": "M"})) == "solo"
    start = fleet.wait_for("start")
    assert start["argv"][-1] == '{"a": 1}' and start["env"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert len(start["env"]["VLLM_API_KEY"]) > 20
    router.admin("unload", model="M")
    assert not is_alive(start["pid"])


def test_an_external_server_is_probed_takes_no_gpu_and_its_key_stays_on_the_node(fleet):
    port = free_port()
    command = fleet.server_command(
        "--port", port, "--served-model-name", "q:8b", "--api-key", KEY, "--root-path", "/llm"
    )
    model = {
        "engine": "external",
        "url": f"http://127.0.0.1:{port}/llm/v1/",
        "api_key": "${UP}",
        "upstream_model": "q:8b",
    }
    models = {
        "E.model.yaml": model,
        "keyless.model.yaml": {**model, "api_key": "wrong-key", "health": "/health"},
        "misnamed.model.yaml": {**model, "upstream_model": "other"},
        "pinned": {"router_pinned": True},
    }
    master = fleet.master()
    node = fleet.node("a", models, env={"UP": KEY}, limits={"probe_timeout": 1})
    content(master.chat("pinned"))
    until(lambda: "not accepting connections" in (master.row(public_id="E")["error"] or ""))
    assert master.chat("E").status_code == 502
    server = fleet.helper(command)
    assert master.row(public_id="E", loaded=True, error=None)["gpus"] == []
    assert master.chat("E").json()["model"] == "E"
    replies = [master.chat("keyless"), master.chat("misnamed"), master.chat("E", status=400)]
    assert [reply.status_code for reply in replies] == [502, 502, 400]
    assert "correct api_key" in replies[0].text and "correct upstream_model" in replies[1].text
    master.admin("unload", model="E")
    assert server.poll() is None and master.chat("E").is_success
    server.kill()
    assert "not accepting" in master.row(public_id="E", loaded=False)["error"]
    assert KEY not in str([*(reply.text for reply in replies), master.rows(), master.log, node.log])


@pytest.fixture(scope="module")
def router(shared_fleet):
    fleet, kobold = shared_fleet, {"backend_mode": "kobold", "router_gpus": 0}
    good, gone = (
        fleet.server("good", tools=[tool("echo")]),
        {"name": "gone", "definition": {"command": "/none"}},
    )
    encoder = str(write_gguf(fleet.home / "e.gguf", "bert", {"pooling_type": 1}))
    models = {
        "K": kobold,
        "tools": fleet.with_tools(
            fleet.server("crash", mode="exit"), gone, good, host="kobold", router_gpus=0
        ),
        "chat": {"model_param": str(write_gguf(fleet.home / "c.gguf"))},
        "embedder": {"model_param": None, "embeddingsmodel": fleet.weights("embedder")},
        "misfiled": {"model_param": encoder},
        "k-embedder": {"model_param": None, "embeddingsmodel": encoder, **kobold},
        "k-chat": kobold,
    }
    return fleet.standalone(models)


@pytest.mark.parametrize(
    ("model", "path", "remedy"),
    [
        ("chat", "/v1/embeddings", "/v1/chat/completions"),
        ("chat", "/v1/rerank", "/v1/chat/completions"),
        ("k-chat", "/v1/embeddings", "set embeddingsmodel"),
        ("embedder", "/v1/chat/completions", "/v1/embeddings"),
        ("misfiled", "/v1/messages", "/v1/embeddings"),
        ("k-embedder", "/api/v1/generate", "/v1/embeddings"),
    ],
)
def test_a_request_of_the_wrong_kind_is_refused_and_loads_nothing(router, model, path, remedy):
    reply = router.post(path, {"model": model})
    assert reply.status_code == 400 and remedy in reply.text and router.row(public_id=model)["loads"] == 0


PIXEL = "iVBORw0KGgo="
PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
RESULT = {"type": "tool_result", "content": [{"type": "image", "source": {"type": "base64", "data": PIXEL}}]}


@pytest.mark.parametrize("model", ["chat", "k-chat"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat", {"messages": [{"role": "user", "content": "What is this?", "images": [PIXEL]}]}),
        ("/api/generate", {"prompt": "What is this?", "images": [PIXEL]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [PART]}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": [RESULT]}]}),
    ],
)
def test_an_image_for_a_text_model_is_refused_and_loads_nothing(router, model, path, body):
    reply = router.post(path, {"model": model, **body})
    assert reply.status_code == 400 and "takes no images" in reply.text
    assert router.row(public_id=model)["loads"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_kobold_takes_a_list_of_prompts_and_what_makes_it_throw_is_a_400(router, stream):
    def complete(**fields):
        return router.post("/v1/completions", {"model": "K", "stream": stream, **fields})

    assert "solo" in complete(prompt=["hi"]).text and complete(prompt=["a", "b"]).text.count("solo") == 2
    for fields in (
        {"prompt": [1]},
        {"prompt": None},
        {"prompt": "hi", "negative_prompt": 1},
    ):
        assert complete(**fields).status_code == 400
    assert router.row(public_id="K", leases=0, resting=False)["loads"] == 1


def test_a_hang_up_on_kobold_aborts_that_request_and_no_other(fleet):
    router = fleet.standalone({"K": {"backend_mode": "kobold", "parallelrequests": 2}})
    staying = fleet.later(router.chat, "K", {"gate": "end"}, "done", tag="stays")
    fleet.wait_for("request", tag="stays")
    with wire.send(router, chat_body("K", {"gate": "never"}, tag="leaves")):
        fleet.wait_for("request", tag="leaves")
    fleet.wait_for("hang_up", tag="leaves")
    fleet.open("end")
    assert content(staying.result()) == "done"


def test_kobold_names_each_server_that_could_not_start_and_has_a_temporary_folder(router, shared_fleet):
    assert router.tool_names("tools") == ["echo"]
    errors = until(
        lambda: (found := router.row(public_id="tools")["tool_errors"]) and "crash" in found and found
    )
    assert errors.keys() == {"crash", "gone"} and "not an executable" in errors["gone"]
    folder = shared_fleet.events("start")[-1]["env"]["TMPDIR"]
    assert os.path.isdir(folder) and router.admin("unload", model="tools") and not os.path.exists(folder)


def test_sglangs_own_config_file_is_merged_with_the_one_that_has_its_key(fleet):
    router = fleet.router("solo", "standalone")
    (router.folder / "sglang").symlink_to(router.fake("server"))
    (router.folder / "own.yaml").write_text("log-level: debug")
    model = {"engine": "sglang", "weights": "Qwen/Qwen3-8B", "args": ["--config", "../own.yaml"]}
    router.write_model("S.model.yaml", model | {"env": {"PATH": f"{router.folder}:/usr/bin:/bin"}})
    assert router.start().chat("S").is_success
    start = fleet.wait_for("start")
    assert start["config"].keys() == {"log-level", "api-key"} and start["argv"].count("--config") == 1
