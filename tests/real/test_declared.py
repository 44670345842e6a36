"""Declared models on a real llama-server, and from the real hub."""

import hashlib
import os
from pathlib import Path

import pytest

from tests.fakes.hub import files_in
from tests.support.load import steady
from tests.support.processes import until
from tests.support.router import content


@pytest.fixture
def program(provided):
    return provided("LLAMA_SERVER", "a llama-server")


@pytest.mark.engines
def test_three_nodes_serve_a_split_model_from_a_bad_hub_and_change_it_under_load(
    fleet, hub, split_model, program
):
    def start(name):
        llama = {"binary_path": str(program), "extra_args": ["--threads", "1", "--no-warmup"]}
        node = fleet.router(name, "node", env=hub.env, llama=llama, limits={"hub_timeout": "1s"})
        node.start(models={"from_master": "hub"})

    def chat(number):
        reply = master.post("/v1/completions", {"model": "smol", "prompt": f"{number}", "max_tokens": 1})
        return reply.headers["X-Hostler-Node"] if reply.is_success else reply.text

    hub.publish("acme/m", files_in(split_model))
    hub.faults += ["cut", "stall", "corrupt", "cut"]
    master = fleet.master(env=hub.env)
    start("a"), start("b")
    master.declare("smol", weights="hf:acme/m:Q8_0", replicas=3, context=256, parallel=1)
    assert master.settled("smol", 90)["loaded"] == 2 and not hub.faults
    hub.publish("acme/m", {"other-Q8_0.gguf": b"GGUF"})
    start("c")
    until(lambda: master.loaded_on("smol") == ["a", "b", "c"], 90)
    assert len({row["model_hash"] for row in master.rows()}) == 1

    with steady(chat, chat) as outcomes:
        master.declare("smol", weights="hf:acme/m:Q8_0", replicas=3, context=512, parallel=1)
        row = master.settled("smol", 90)
    assert set(outcomes) == {"a", "b", "c"} and {site["version"] for site in row["nodes"]} == {row["version"]}
    assert [(each["public_id"], each["aliases"], each["loads"]) for each in master.rows()] == [
        ("smol", [], 2)
    ] * 3
    assert content(master.chat("smol", max_tokens=2))


@pytest.mark.model
@pytest.mark.timeout(900)
def test_a_repository_is_fetched_from_the_real_hub(fleet):
    router = fleet.router("solo", "standalone", env={"PATH": f"{fleet.home / 'solo'}:{os.environ['PATH']}"})
    (router.folder / "vllm").symlink_to(router.fake("server"))
    router.start(models={"from_master": "hub"}, limits={"hub_timeout": "5m"})
    router.declare(
        "smol", engine="vllm", weights="hf:HuggingFaceTB/SmolLM2-135M-Instruct", replicas=1
    ).raise_for_status()
    assert router.settled("smol", 800)["state"] == "ready"
    folder = Path(fleet.wait_for("start")["argv"][1])
    assert {"config.json", "tokenizer.json"} < {file.name for file in folder.iterdir()}
    with (folder / "model.safetensors").open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    assert digest == "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
