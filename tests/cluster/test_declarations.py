"""Models that are declared on a master: who takes them, how many stay loaded, and how they change."""

import json
import shutil
import signal

import pytest

from hostler_node.downloads.cache import keys_in
from tests.support.load import steady
from tests.support.processes import free_port, until
from tests.support.router import bearer, content, tokens

WEIGHTS = {"weights": True}
FILES = {
    f"{name}-Q{bits}_0.gguf": f"GGUF {name}".encode() for bits, name in enumerate(["one", "two", "broken"], 1)
}
ONE, TWO, BROKEN = (f"hf:acme/m:Q{bits}_0" for bits in (1, 2, 3))


@pytest.fixture
def start(fleet, hub):
    """Starts a master, if there is none, and these nodes."""
    hub.publish("acme/m", FILES)

    def start(names, from_master="hub", env=None, **changes):
        master = fleet.routers[0] if fleet.routers else fleet.master(env=hub.env)
        nodes = [fleet.router(name, "node", env=hub.env | (env or {}), **changes) for name in names]
        for node in nodes:
            node.launch(models={"from_master": from_master})
        until(lambda: all(master.nodes(node_id=name, state="up") for name in names))
        return master, *nodes

    return start


def states(row):
    return {node["node_id"]: node["state"] for node in row["nodes"]}


def test_the_command_follows_a_download_during_which_clients_are_told_to_wait(fleet, hub, start):
    master, _ = start("a")
    gate = hub.hold()
    (shown := fleet.home / "shown").touch()
    applying = fleet.later(
        master.command, "model", "apply", ONE, "--name", "M", "--context", 512, stderr=shown
    )
    early = until(lambda: "50% of" in (reply := master.chat("M")).text and reply)
    assert (early.status_code, early.json()["error"]["code"]) == (503, "model_downloading")
    assert 2 <= int(early.headers["Retry-After"]) <= 60 and not fleet.loads()
    assert master.get("/v1/models", "inference").json()["data"] == []
    until(lambda: "a: downloading" in shown.read_text())
    gate.set()
    status, printed = applying.result()
    assert status == 0 and printed.removesuffix(shown.read_text()).endswith("M is ready on a\n")


def test_a_later_node_gets_the_same_bytes_until_the_declaration_is_refreshed(fleet, hub, start):
    master, _ = start("a")
    first = master.apply("M", weights=ONE, context=512, replicas=1)
    hub.publish("acme/m", {"newer-Q1_0.gguf": b"GGUF newer"})
    (file := fleet.home / "M.model.yaml").write_text(f"weights: {ONE}\ncontext: 512\nreplicas: 2\nargs: []")
    start("b")
    assert master.command("model", "apply", file)[0] == 0
    assert {start["argv"][start["argv"].index("--model") + 1][-13:] for start in fleet.events("start")} == {
        "one-Q1_0.gguf"
    }
    assert master.ids() == {"a/M": "M", "b/M": "M"} and fleet.loads() == ["M", "M"]
    assert [master.declaration("M")[key] for key in ("version", "commit")] == [
        first["version"],
        first["commit"],
    ]
    assert master.command("model", "apply", file, "--refresh")[0] == 0
    assert content(master.chat("M", WEIGHTS)) == "newer-Q1_0.gguf"


def test_the_command_lists_and_removes_a_declaration(fleet, start):
    master, _ = start("a")
    master.apply("M", weights=ONE, replicas=1)
    assert master.command("model", "list")[1].split("\n")[1].split()[:5] == ["M", "M", "ready", "1", "1"]
    assert master.command("model", "remove", "M") == (0, "removed M\n")
    assert master.chat("M").status_code == 404 and not master.rows()
    until(lambda: not fleet.survivors())


def test_the_command_fails_with_the_cause_if_the_model_cannot_load(start):
    master, _ = start("a")
    status, printed = master.command("model", "apply", BROKEN)
    assert status == 1 and "error loading model" in printed


def test_a_bad_declaration_is_refused_with_its_key_and_stores_nothing(start):
    (master,) = start("")
    for name, document, error in [
        ("M", {}, "weights: is missing"),
        ("M", {"weights": ONE, "replica": 1}, "replica: unknown key; did you mean replicas?"),
        ("M", {"weights": ONE, "replicas": -1, "ttl": "soon"}, "ttl: must be a duration"),
        ("M", {"weights": ONE, "nodes": [["a"], 1]}, "nodes: must be"),
        ("M", {"weights": ONE, "args": ["x" * 70_000]}, "up to 64 KiB"),
        ("M", {"weights": "model.gguf"}, "a full path that each node has"),
        ("M", {"weights": "hf:acme/m:Q9_0"}, "choose from Q1_0, Q2_0, Q3_0"),
        ("M", {"weights": "hf:acme/typo"}, "check the name"),
        ("-M", {"weights": ONE}, "a model's name has"),
    ]:
        reply = master.declare(name, **document)
        assert reply.status_code == 400 and error in reply.text, reply.text
    for body in ("[]", '{"weights": "\\ud83d"}', "{"):
        assert (
            master.http.put("/router/v1/declarations/M", content=body, headers=bearer("admin")).status_code
            == 400
        )
    assert master.listed("declarations") == [] and master.command("model", "remove", "M")[0] == 1
    assert "no node is connected" in master.apply("M", weights=ONE)["error"]


def test_each_node_takes_what_its_owner_allows_and_a_file_wins(fleet, start):
    master, closed = start("c", "none")
    _, hub_only = start("h", models={"M": {}})
    _, anything = start("a", "any", cluster={"labels": {"gpu": "h100"}})
    row = master.apply("M", weights=ONE)
    assert states(row) == {"a": "stopped", "c": "refused", "h": "clash"} and row["public_id"] == "M-2"
    assert content(master.chat("M")) == "h" and content(master.chat("M-2")) == "a"
    printed = master.command("status")[1]
    assert "c: the declaration of M: its models.from_master is none" in printed
    assert "h: the declaration of M: it has a file of this name" in printed
    until(lambda: "does not take the declaration of M" in closed.log)
    (hub_only.models / "M.kcpps").unlink()
    until(lambda: master.ids() == {"a/M": "M", "h/M": "M"})

    secrets = {"args": ["--hf-token", "planted-1", "--x-key=planted-2"], "env": {"TOKEN": "planted-3"}}
    assert states(master.apply("S", weights=ONE, **secrets)) == {
        "a": "stopped",
        "c": "refused",
        "h": "refused",
    }
    assert content(master.chat("S")) == "a" and fleet.events("start")[-1]["env"]["TOKEN"] == "planted-3"
    assert "planted" not in json.dumps(master.listed("declarations")) + master.log + anything.log
    assert not any(b"planted" in file.read_bytes() for file in hub_only.folder.rglob("*.json"))
    assert states(master.apply("L", weights=ONE, nodes={"gpu": "h100"})) == {"a": "stopped"}
    master.declare("L", weights=ONE, nodes=["h"])
    until(lambda: states(master.declaration("L")) == {"h": "stopped"})

    master.stop()
    anything.stop()
    anything.launch(models={"from_master": "hub"})
    master.start()
    until(lambda: master.rows(node_id="a", public_id="M"))
    assert master.chat("S").status_code == 404


def test_a_node_resolves_for_a_master_without_the_hub_or_the_token_and_outlasts_both(fleet, hub, start):
    master = fleet.master(env={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert master.declare("M", weights=ONE).status_code == 503
    hub.tokens["acme/m"] = "hf_planted"
    _, node = start("a", env={"HF_TOKEN": "hf_planted"})
    start("b")
    row = master.apply("M", weights=ONE)
    assert states(row) == {"a": "stopped", "b": "failed"} and "set HF_TOKEN" in row["nodes"][1]["error"]
    assert content(master.chat("M")) == "a" and "HF_TOKEN" not in fleet.events("start")[0]["env"]

    hub.close()
    master.stop()
    node.stop()
    node.launch()
    shutil.rmtree(master.folder / "router-store")
    master.start()
    until(lambda: master.chat("M").is_success)
    assert "store lacks this declaration" in master.nodes(node_id="a")[0]["declaration_errors"]["M"]
    # A node that rejoins after the removal reports its failed download until the removal reaches it.
    until(lambda: any("M" in each["declaration_errors"] for each in master.nodes(node_id="b")))
    assert master.command("model", "remove", "M")[0] == 0 and master.chat("M").status_code == 404
    assert "planted" not in master.log + node.log


def test_replicas_stay_loaded_through_a_crash_a_drain_a_stop_and_a_restart_of_the_master(fleet, start):
    def assert_loaded_on(*names):
        until(
            lambda: master.loaded_on("M") == sorted(names) == [r["node_id"] for r in master.rows(kept=True)]
        )

    master, *nodes = start("abc")
    master.apply("M", weights=ONE, replicas=2, ttl="1ms")
    first, second = master.loaded_on("M")
    (third,), nodes = set("abc") - {first, second}, {node.name: node for node in nodes}
    master.post("/v1/chat/completions", {"model": "M", "script": [{"die": True}]})
    until(lambda: len(fleet.loads()) == 4)  # it was replayed once
    assert_loaded_on(first, second)
    master.admin("drain", node_id=first)
    assert_loaded_on(second, third)
    master.admin("resume", node_id=first)
    master.stop()
    master.start()
    until(lambda: len(master.nodes(state="up")) == 3 and master.declaration("M")["state"] == "ready")
    assert master.loaded_on("M") == sorted([second, third]) and len(fleet.loads()) == 5
    nodes[second].stop()
    assert_loaded_on(first, third)

    master.apply("M", weights=ONE, replicas=1, ttl="1ms")
    until(lambda: len(master.loaded_on("M")) == 1)
    master.apply("M", weights=ONE)
    status, printed = master.command("load", "M", "--all")
    assert (
        status == 0
        and master.loaded_on("M") == sorted([first, third])
        and f"on {second}, where it is down" in printed
    )


def test_a_replica_that_cannot_load_moves_to_another_node(fleet, start):
    master, failing = start("a")
    failing.behave(fail_start=True)
    assert "a: M: could not start" in master.apply("M", weights=ONE, replicas=1)["error"]
    start("b")
    until(lambda: master.loaded_on("M") == ["b"] and not master.rows(node_id="a", kept=True))


@pytest.mark.parametrize(("names", "replicas"), [("a", 1), ("abc", 2)])
def test_a_rollout_under_load_fails_no_request_and_one_that_cannot_load_changes_nothing(
    fleet, start, names, replicas
):
    def chat(number):
        return content(master.chat("M", WEIGHTS, {"pause": 0.03}, messages=[{"content": str(number)}]))

    master, *_ = start(names)
    master.apply("M", weights=ONE, replicas=replicas, parallel=2)
    with steady(*[chat] * 4) as outcomes:
        with master.stream("M", "the old backend outlasts the trial", {"gate": "never"}):
            stopped = master.apply("M", weights=BROKEN, replicas=replicas, parallel=2)
            assert "the rollout has stopped" in stopped["error"] and "error loading model" in stopped["error"]
            outcomes.await_more(10)
        assert set(outcomes) == {"one-Q1_0.gguf"}
        row = master.apply("M", weights=TWO, replicas=replicas, parallel=2)
    assert set(outcomes) == {"one-Q1_0.gguf", "two-Q2_0.gguf"} and outcomes[-1] == "two-Q2_0.gguf"
    assert {node["version"] for node in row["nodes"]} == {row["version"]}
    assert {(each["public_id"], *each["aliases"]) for each in master.rows()} == {("M",)}
    assert (
        len({start["node"] for start in fleet.events("start") if "broken-Q3" in " ".join(start["argv"])}) == 1
    )


def test_a_load_that_never_ends_holds_no_request_and_the_next_apply_replaces_it(fleet, hub, start):
    master, *nodes = start("ab")
    master.apply("M", weights=ONE, replicas=2)
    for node in nodes:
        node.behave(load_gate="never")
    gate = hub.hold()
    with master.stream("M", "before", {"gate": "end"}, "after") as running:
        master.declare("M", weights=TWO, replicas=2)
        until(lambda: sorted(states(master.declaration("M")).values()) == ["downloading", "staged"])
        assert len(fleet.loads()) == 2
        gate.set()
        stuck = fleet.wait_for("start", 3)["node"]
        assert {content(master.chat("M")) for _ in range(6)} == set("ab") - {stuck}
        for node in nodes:
            node.behave()
        assert states(master.apply("M", weights=ONE, replicas=2)) == {"a": "ready", "b": "ready"}
        fleet.open("end")
        assert list(tokens(running.iter_lines())) == ["before", "after"]


@pytest.mark.processes
def test_a_nodes_own_files_fetch_their_weights_and_resume_after_a_kill(fleet, hub):
    large = b"GGUF" + bytes(400_000)
    split = {f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf": large + bytes(n) for n in (1, 2)}
    hub.publish("acme/m", {**split, "mmproj-F16.gguf": b"GGUF eyes", **FILES})
    hub.publish("acme/folder", {"config.json": b"{}", "model.safetensors": b"tensors"})
    hub.hold()
    router = fleet.standalone({"M.model.yaml": {"weights": "hf:acme/m:q8_0"}}, env=hub.env)
    until(lambda: router.row(local_id="M", state="downloading")["download"]["bytes"] > 100_000)
    assert "M (to be downloaded)" in router.command("check")[1]
    router.stop(signal.SIGKILL)
    hub.publish("acme/m", FILES)
    router.start()
    until(lambda: router.chat("M").is_success)
    argv = fleet.events("start")[0]["argv"]
    assert argv[argv.index("--model") + 1].endswith(next(iter(split))) and "--mmproj" in argv
    assert hub.transfers[1][1] > 100_000 and len(hub.transfers) == 4

    gate = hub.hold()
    hub.faults.append(gate)  # for both downloads, as either may reach the hub first
    router.write_model("M.model.yaml", {"weights": TWO})
    router.write_model("K", {"model_param": ONE, "backend_mode": "kobold"})
    (router.folder / "vllm").symlink_to(router.fake("server"))
    path = {"PATH": f"{router.folder}:${{PATH}}"}
    until(lambda: router.row(public_id="M")["download"])
    assert content(router.chat("M", WEIGHTS)).startswith("m-Q8_0")
    gate.set()
    router.write_model("V.model.yaml", {"engine": "vllm", "weights": "hf:acme/folder", "env": path})
    until(lambda: content(router.chat("M", WEIGHTS)) == "two-Q2_0.gguf")
    until(lambda: router.chat("K").is_success and router.chat("V").is_success)
    # It tells any node that shares its cache that it needs all of that but the first weights.
    (claim,) = (router.folder / "router-store/models/.hostler/claims").iterdir()
    keys = {file.stem for file in (claim.parents[1] / "pins").iterdir()} - keys_in(argv)
    until(lambda: len(keys) == 3 and set(claim.read_text().split()) == keys)
    folder = next(start["argv"][1] for start in fleet.events("start") if start["argv"][0] == "serve")
    assert sorted(file.name for file in (router.folder / folder).iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


def test_a_replica_goes_to_the_gpu_that_holds_it_and_is_not_evicted_there(fleet, start):
    master, _ = start("a", backend={"gpus": [0], "gpu_memory": "4GB"})
    master.apply("M", weights=ONE, replicas=1, memory="6GB")
    assert master.row(public_id="M")["spills_to_ram"]
    start("b", backend={"gpus": [0], "gpu_memory": "8GB"}, models={"other": {}})
    until(lambda: master.loaded_on("M") == ["b"])
    assert "cannot fit beside the pinned M" in master.chat("other").text and fleet.loads() == ["M", "M"]
