"""What a pasted command line does to placement, and to the command that an engine is started with."""

import json

import pytest

from hostler_common.sizes import GB
from hostler_master.fleet.pool import SPILL_AFTER_SECONDS
from tests.cluster.test_memory import flag
from tests.support.gguf import KINDS, gguf_bytes, write_gguf
from tests.support.processes import until
from tests.support.router import content

TWO_CARDS = {"gpus": [0, 1], "gpu_memory": "24GB"}


@pytest.fixture
def vllm(fleet):
    """Gives a router with fake vLLM models, each with these arguments."""

    def vllm(backend=TWO_CARDS, **arguments):
        router = fleet.router("solo", "standalone", backend=backend)
        (router.folder / "vllm").symlink_to(router.fake("server"))
        (folder := fleet.home / "hf").mkdir()
        (folder / "model.safetensors").write_text("weights")
        (router.models / "own.conf").write_text("tensor_parallel_size: 2\nmax-model-len: 512\nhost: 0.0.0.0")
        for name, args in arguments.items():
            model = {
                "engine": "vllm",
                "weights": str(folder),
                "env": {"PATH": f"{router.folder}:/usr/bin:/bin"},
            }
            router.write_model(f"{name}.model.yaml", {**model, "args": args})
        return router

    return vllm


def test_a_memory_fraction_is_reserved_and_not_packed_beside_another_model(fleet, vllm):
    router = vllm({**TWO_CARDS, "gpus": [0]}, big="--gpu-memory-utilization 0.95", small="").start()
    assert content(router.chat("small")) and content(router.chat("big"))
    assert router.row(public_id="small")["evictions"] == 1
    until(lambda: router.devices()[0]["reserved"] == pytest.approx(0.95 * 24 * GB))
    start = fleet.wait_for("start", model="big")
    assert (
        flag(start, "--gpu-memory-utilization") == "0.95"
        and start["argv"].count("--gpu-memory-utilization") == 1
    )


@pytest.mark.parametrize("args", ["--tensor-parallel-size 2 --served-model-name X", "--config own.conf"])
def test_tensor_parallelism_gets_its_gpus_and_the_model_keeps_its_name(fleet, vllm, args):
    router = vllm(M=args).start()
    assert (
        router.chat("M").json()["model"] == "M" and "is not used" in router.row(public_id="M")["warnings"][0]
    )
    start = fleet.wait_for("start")
    assert start["env"]["CUDA_VISIBLE_DEVICES"] == "0,1" and flag(start, "--tensor-parallel-size") in (
        "2",
        None,
    )


def test_two_models_that_each_take_under_half_of_two_gpus_share_them(vllm):
    router = vllm(**dict.fromkeys("AB", "-tp 2 --gpu-memory-utilization 0.45")).start()
    assert (
        content(router.chat("A"))
        and content(router.chat("B"))
        and len(router.rows(loaded=True, gpus=[0, 1])) == 2
    )


def test_check_reports_flags_with_the_key_of_their_own_file(fleet, vllm):
    router = vllm(wide="-tp 4", named="--served-model-name X")
    router.write_model("bare.model.yaml", {"weights": "Qwen/Qwen3-8B-GGUF"})
    router.write_model("drafter", {"model_param": str(write_gguf(fleet.home / "d.gguf", *KINDS["mtp"]))})
    router.write_model("lost", {"router_extra_args": ["--mmproj", "gone.gguf"]})
    router.write_config()
    status, printed = router.command("check")
    assert status == 1
    for line in (
        "wide.model.yaml: args: --tensor-parallel-size: needs 4 GPUs and can never fit",
        "named.model.yaml: args: --served-model-name is not used",
        "or write hf:Qwen/Qwen3-8B-GGUF if it is on the hub",
        "drafter.kcpps: model_param: d.gguf is a draft model",
        "lost.kcpps: router_extra_args: --mmproj: cannot read",
    ):
        assert line in printed


def test_a_remedy_names_what_a_document_can_do(fleet):
    router = fleet.standalone({"M.model.yaml": {"weights": fleet.weights("w"), "toolsets": "dev"}})
    assert "a file of its own" in router.post("/v1/embeddings", {"model": "M"}).text
    assert "router_" not in json.dumps(router.row(public_id="M")["tool_errors"])


def test_llama_servers_devices_are_those_that_it_is_given_also_in_the_nodes_arguments(fleet):
    model = {"weights": fleet.weights("w"), "memory": "30GB", "args": "-sm none -mg 1"}
    router = fleet.standalone(
        {"M.model.yaml": model}, backend=TWO_CARDS, llama={"extra_args": ["-dev", "CUDA0,CUDA1"]}
    )
    content(router.chat("M"))
    start = fleet.wait_for("start")
    assert (len(start["env"]["CUDA_VISIBLE_DEVICES"]), flag(start, "-mg"), flag(start, "-dev")) == (
        1,
        "0",
        "CUDA0",
    )


def test_a_pasted_flag_does_no_more_than_it_did_where_its_key_would(fleet):
    embedder = write_gguf(fleet.home / "e.gguf", "qwen3", {"pooling_type": 3})
    models = {
        "chat.model.yaml": {"weights": fleet.weights("w"), "args": "-c 8192 -np 4"},
        "embedder.model.yaml": {"weights": str(embedder), "args": "-c 32768"},
    }
    router = fleet.standalone(models)
    for name in ("chat", "embedder"):
        router.admin("load", model=name).raise_for_status()
    chat, embedding = fleet.events("start")
    assert flag(chat, "--parallel") == "4" and "--kv-unified" not in chat["argv"]
    assert (flag(embedding, "--ctx-size"), flag(embedding, "--ubatch-size")) == ("32768", None)


def test_a_draft_model_is_counted_however_it_is_named(fleet):
    weights = str(write_gguf(fleet.home / "m.gguf", tensors={"a": GB}))
    arguments = {"none": "", "short": f"-md {weights}", "long": f"--spec-draft-model {weights}"}
    models = {f"{name}.model.yaml": {"weights": weights, "args": args} for name, args in arguments.items()}
    router = fleet.standalone(models, backend=TWO_CARDS)
    needs = [router.row(public_id=name)["memory"] // GB for name in arguments]
    assert needs == [1, 2, 2]


def test_a_flag_that_asks_for_a_drafter_gets_one_from_the_commit_that_the_weights_have(fleet, hub):
    files = {"m-Q8_0.gguf": gguf_bytes(*KINDS["model"]), "MTP/m-Q8_0-MTP.gguf": gguf_bytes(*KINDS["mtp"])}
    commit = hub.publish("a/b", files)
    router = fleet.router(
        "solo", "standalone", {"own.model.yaml": {"weights": "hf.co/a/b:Q8_0"}}, env=hub.env
    )
    router.start(models={"from_master": "any"})
    status, printed = router.command("model", "apply", "a/b:Q8_0", "--name", "declared")
    assert status == 0 and "\n  m-Q8_0.gguf\n" in printed
    router.row(public_id="own", available=True)
    hub.publish("a/b", {"m-Q8_0.gguf": b"newer"})
    drafting = {"weights": "hf:a/b:Q8_0", "args": "--spec-type draft-mtp"}
    assert router.apply("declared", **drafting)["commit"] == commit
    router.write_model("own.model.yaml", drafting)
    for name in ("own", "declared"):
        until(
            lambda name=name: (
                router.chat(name).is_success and flag(fleet.events("start", model=name)[-1], "--model-draft")
            )
        )


def test_a_commands_name_and_home_are_understood_and_an_open_port_is_not(fleet):
    command = " ".join(fleet.server_command("--port", "{port}", "--served-model-name", "X", "-m", "~/w.gguf"))
    opened = fleet.server_command("--port", "{port}", "--served-model-name", "X", "--everywhere")
    models = {
        f"{name}.model.yaml": {"engine": "command", "command": each}
        for name, each in (("M", command), ("open", opened))
    }
    router = fleet.standalone(models, env={"HOME": str(fleet.home)})
    assert router.chat("M").json()["model"] == "M"
    assert flag(fleet.wait_for("start"), "-m") == str(fleet.home / "w.gguf")
    assert "listens on 0.0.0.0 with no key" in router.chat("open").text


def test_the_master_spreads_load_by_the_slots_that_the_engine_reports(fleet):
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"M": {}}).behave(total_slots=16)
    master.admin("load", model="M", node_id="a").raise_for_status()
    held = [fleet.later(master.chat, "M", {"gate": "end"}, "a") for _ in range(8)]
    fleet.wait_for("request", 8)
    assert [content(master.chat("M", {"pause": pause}, "a")) for pause in (0, SPILL_AFTER_SECONDS, 0)] == [
        "a"
    ] * 3
    fleet.open("end")
    assert all(each.result().is_success for each in held) and fleet.loads() == ["M"]
