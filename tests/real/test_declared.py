"""Declared models on a real llama-server, from the real hub, and across two network namespaces."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.hub import files_in
from tests.support.load import steady
from tests.support.processes import until
from tests.support.router import FAKES, content

README = Path(__file__).parents[2] / "README.md"


@pytest.fixture
def program(provided):
    return provided("LLAMA_SERVER", "a llama-server")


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


TWO_HOSTS = """
mount -t tmpfs tmpfs /run
for n in 1 2; do ip netns add host$n; mkdir host$n; done
ip link add eth0 netns host1 type veth peer name eth0 netns host2
for n in 1 2; do
  ip -n host$n address add 10.0.0.$n/24 dev eth0; ip -n host$n link set eth0 up; ip -n host$n link set lo up
done
on() {{ (cd host$1 && ip netns exec host$1 sh -c "$2"); }}
await() {{ for _ in $(seq 600); do grep -qs "$1" $2 && return; sleep 0.1; done; cat $2; exit 1; }}
on 1 "python {hub} 10.0.0.1 8000 {weights}" >hub.log & await serving hub.log
on 1 "{0}" >init.log
on 1 "{1}" 2>host1.log & await serving host1.log
on 2 "$(grep 'hostler join' init.log)"
on 2 "{3}" 2>host2.log & await joined host2.log
on 1 "{4}"
"""


@pytest.mark.netns
@pytest.mark.timeout(300)
def test_the_readmes_five_commands_put_a_model_on_two_hosts(tmp_path, split_model, program):
    block = re.search(r"```sh\n([^`]*hostler join[^`]*)```", README.read_text())[1]
    commands = [line.partition("#")[0] for line in block.splitlines() if line.startswith("hostler")]
    assert len(commands) == 5 and commands[2].startswith("hostler join")
    commands[4] = re.sub(r"hf:\S+", "hf:acme/m:Q8_0", commands[4])
    path = f"{Path(sys.executable).parent}:{program.parent}:{os.environ['PATH']}"
    # With a PID namespace too, so that every process ends with the script.
    namespaces = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    result = subprocess.run(
        [*namespaces, "bash", "-ec", TWO_HOSTS.format(*commands, hub=FAKES / "hub.py", weights=split_model)],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "HF_ENDPOINT": "http://10.0.0.1:8000"},
        capture_output=True,
        text=True,
    )
    assert re.search(r"is ready on \S+, \S+\n$", result.stdout), result.stdout + result.stderr
