"""Starting, swapping and stopping backends."""

import os
import signal
from pathlib import Path

import pytest

from tests.cluster.test_memory import flag
from tests.support.fleet import TOOL_HOSTS
from tests.support.processes import is_alive, until
from tests.support.router import KEYS, content, tokens


def test_a_backend_gets_loopback_its_own_group_its_own_key_and_none_of_ours(fleet):
    env = {"HOSTLER_ADMIN_TOKEN": KEYS["admin"], "LLAMA_ARG_AGENT": "1", "CUDA_HOME": "/cuda", "LD_X": "lib"}
    router = fleet.standalone({"A": {}, "B": {"backend_mode": "kobold"}}, env=env)
    content(router.chat("A"))
    llama = fleet.wait_for("start")
    assert os.getpgid(llama["pid"]) == llama["pid"]
    content(router.chat("B"))
    kobold = fleet.wait_for("start", 2)
    assert kobold["argv"][kobold["argv"].index("--host") + 1] == "127.0.0.1"
    for start in (llama, kobold):
        assert {"PATH", "HOME", "CUDA_HOME", "LD_X"} <= start["env"].keys()
        assert "LLAMA_ARG_AGENT" not in start["env"]
        assert not any(key in str(start) for key in KEYS.values())
    assert llama["env"]["LLAMA_API_KEY"] != kobold["env"]["KCPP_PASSWORD"]
    assert kobold["env"]["KCPP_PASSWORD"] not in str([kobold["argv"], kobold["settings"]])


def test_extra_args_come_last_but_for_the_caches_flags(fleet):
    router = fleet.standalone({"M": {"contextsize": 512}}, llama={"extra_args": ["--ctx-size", "64"]})
    content(router.chat("M"))
    assert fleet.wait_for("start")["argv"][-8:-3] == ["--ctx-size", "512", "--ctx-size", "64", "--cache-ram"]


def test_kobold_starts_from_a_private_file_without_secrets_tunnels_or_other_ports(fleet):
    risky = {"remotetunnel": True, "launch": True, "admin": True, "hordekey": "horde-key", "port_param": 5002}
    settings = fleet.with_tools(
        fleet.server(env={"TOKEN": "tool-secret"}), host="kobold", unknown_to_us=7, **risky
    )
    router = fleet.standalone({"K": {**settings, "host": ""}})
    source = (router.models / "K.kcpps").read_bytes()
    content(router.chat("K"))
    start = fleet.wait_for("start")
    given = start["settings"]
    assert start["mode"] == 0o600 and "tool-secret" not in str(given) and given["unknown_to_us"] == 7
    assert not any(given[key] for key in ("remotetunnel", "launch", "admin", "hordekey"))
    assert given["host"] == "127.0.0.1" and given["port_param"] == given["port"] != 5002
    assert given["mcpfile"] == str(router.folder / "mcp/K/servers.json")
    router.admin("unload", model="K")
    assert not Path(start["file"]).exists() and (router.models / "K.kcpps").read_bytes() == source


def test_a_model_url_is_passed_to_the_backend(fleet):
    url = "https://models.invalid/m.gguf"
    router = fleet.standalone(
        {"L": {"model_param": url}, "K": {"model_param": url, "backend_mode": "kobold"}}
    )
    assert [content(router.chat(model)) for model in "LK"] == ["solo", "solo"]
    llama, kobold = fleet.events("start")
    assert flag(llama, "--model-url") == url and kobold["settings"]["model_param"] == url


def test_a_swap_waits_for_a_running_stream(fleet):
    master, _ = fleet.cluster({"A": {}, "B": {}}, limits={"swap_patience": 0.01})
    with master.stream("A", "one", {"gate": "end"}, "two") as reply:
        other = fleet.later(master.chat, "B")
        master.row(public_id="B", queued=1)
        assert fleet.loads() == ["A"]
        fleet.open("end")
        assert list(tokens(reply.iter_lines())) == ["one", "two"]
    assert content(other.result()) == "a" and not is_alive(fleet.wait_for("start")["pid"])


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_a_swap_waits_for_a_running_tool(fleet, host):
    router = fleet.standalone({"A": fleet.with_tools(host=host), "B": {}}, limits={"swap_patience": 0.01})
    call = fleet.later(router.call_json, "A", TOOL_HOSTS[host][1] + "wait", {"gate": "end"})
    fleet.wait_for("tool")
    other = fleet.later(router.chat, "B")
    router.row(public_id="B", queued=1)
    assert len(fleet.loads()) == 1
    fleet.open("end")
    assert call.result() == {"gate": "end"} and content(other.result()) == "solo"


def test_a_load_that_misses_its_deadline_fails_every_waiter_and_the_next_request_works(fleet):
    router = fleet.standalone({"M": {}}, limits={"load_timeout": 3})
    router.behave(load_gate="loaded")
    waiters = [fleet.later(router.chat, "M") for _ in range(3)]
    for reply in (waiter.result() for waiter in waiters):
        assert reply.status_code == 504 and "limits.load_timeout" in reply.text
    assert fleet.loads() == ["M"] and not fleet.survivors()
    fleet.open("loaded")
    assert content(router.chat("M")) == "solo"


def test_a_backend_that_cannot_start_gives_its_cause_and_the_next_request_tries_again(fleet):
    missing = fleet.home / "later.gguf"
    master, node = fleet.cluster(
        {"flag": {"router_extra_args": ["--no-flash-attn"]}, "late": {"model_param": str(missing)}}
    )
    for attempt in (1, 2):
        reply = master.chat("flag")
        assert reply.status_code == 502 and len(fleet.loads()) == attempt
        assert "exited with code 1" in reply.text and "invalid argument: --no-flash-attn" in reply.text
    assert "--no-flash-attn" in master.row(public_id="flag")["error"]
    reply = master.chat("late")
    assert reply.status_code == 502 and f"cannot read {missing}" in reply.text
    fleet.weights("later")
    assert content(master.chat("late")) == "a"
    (node.folder / "fake-llama").unlink()
    assert "llama.binary_path" in master.admin("load", model="flag").text


def test_a_llama_server_too_old_for_mcp_is_named_with_the_way_out(fleet):
    router = fleet.standalone({"M": fleet.with_tools(host="llama"), "N": fleet.with_tools(host="node")})
    router.behave(old=True)
    message = router.chat("M").json()["error"]["message"]
    assert "too old for --mcp-servers-config" in message and "router_mcp_host" in message
    assert content(router.chat("N")) == "solo"


def test_a_backend_that_dies_is_noticed_and_started_again_on_demand(fleet):
    router = fleet.standalone({"M": {}})
    content(router.chat("M"))
    os.kill(fleet.wait_for("start")["pid"], signal.SIGKILL)
    assert "killed by signal 9" in router.row(public_id="M", state="stopped")["error"]
    assert content(router.chat("M")) == "solo" and fleet.loads() == ["M", "M"]


@pytest.mark.parametrize("ending", ["unload", "SIGTERM", "SIGINT"])
def test_no_process_outlives_its_backend(fleet, ending):
    fleet.shorten(stop_request=0.3, stop_term=0.3)
    master, node = fleet.cluster({"M": fleet.with_tools(host="llama"), "T": fleet.with_tools()})
    node.behave(stubborn_child=ending != "SIGINT")
    master.call("M", "S_echo")
    if ending != "unload":
        master.call("T", "echo")
    assert len(fleet.survivors()) >= 3
    if ending == "unload":
        master.admin("unload", model="M")
    else:
        node.stop(getattr(signal, ending))
        assert node.wait() == 0
    until(lambda: not fleet.survivors(), 2)


def test_a_stopping_router_finishes_what_it_has_and_a_second_signal_aborts(fleet):
    router = fleet.standalone({"M": {}})
    finishing = fleet.later(router.chat, "M", {"gate": "end"}, "done")
    endless = fleet.later(router.chat, "M", {"gate": "never"})
    fleet.wait_for("request", 2)
    router.send_signal(signal.SIGTERM)
    until(lambda: "stopping once" in router.log)
    fleet.open("end")
    assert content(finishing.result()) == "done" and router.process.poll() is None
    router.send_signal(signal.SIGINT)
    assert endless.result().status_code == 503
    assert router.wait() == 0 and not fleet.survivors()


def test_models_run_side_by_side_each_seeing_only_its_own_gpus(fleet):
    kobold = {"backend_mode": "kobold", "usecuda": ["normal", "3", "mmq"], "maingpu": 3}
    router = fleet.standalone(
        {"A": kobold, "B": {"router_gpus": 2}, "C": {"router_gpus": 0}}, backend={"gpus": [4, 5, 6]}
    )
    for model in "ABC":
        content(router.chat(model))
    starts = fleet.events("start")
    for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"):
        assert [start["env"][variable] for start in starts] == ["4", "5,6", ""]
    assert (starts[0]["settings"]["usecuda"], starts[0]["settings"]["maingpu"]) == (["normal", "mmq"], 0)
    assert [(row["loaded"], row["gpus"]) for row in router.rows()] == [
        (True, [4]),
        (True, [5, 6]),
        (True, []),
    ]


def test_startup_model_ttl_and_pinning(fleet):
    models = {"pinned": {"router_pinned": True}, "brief": {"router_gpus": 0, "router_ttl": 0.2}, "other": {}}
    router = fleet.router("solo", "standalone", models).start(models={"startup_model": "pinned"})
    router.row(public_id="pinned", loaded=True)
    reply = router.chat("other")
    assert reply.status_code == 503 and "pinned" in reply.text and "retry-after" in reply.headers
    content(router.chat("brief"))
    router.row(public_id="brief", state="stopped")


def test_a_model_that_can_never_fit_says_so_at_once(fleet):
    assert "can never fit" in fleet.standalone({"M": {"router_gpus": 2}}).chat("M").text


def test_a_full_queue_refuses_with_retry_after(fleet):
    router = fleet.standalone({"M": {}}, limits={"max_queue": 2})
    router.behave(load_gate="loaded")
    waiters = [fleet.later(router.chat, "M") for _ in range(2)]
    router.row(public_id="M", queued=2)
    reply = router.chat("M")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "queue_full") and reply.headers[
        "retry-after"
    ]
    fleet.open("loaded")
    assert [content(waiter.result()) for waiter in waiters] == ["solo", "solo"]


def test_unloading_an_unknown_model_unloads_nothing(fleet):
    router = fleet.standalone({"M": {}})
    assert router.admin("load", model="M").json() == {"ok": True, "node_id": "solo"}
    assert router.admin("unload", model="typo").status_code == 404 and router.rows(loaded=True)
    assert router.admin("unload").json() == {"ok": True} and not router.rows(loaded=True)


def test_a_descendant_that_left_its_process_group_ends_with_its_backend(fleet):
    router = fleet.standalone({"M": {}})
    router.behave(daemon=True)
    content(router.chat("M"))
    daemon = fleet.wait_for("child")
    assert os.getpgid(daemon["child"]) != daemon["pid"]
    router.admin("unload", model="M")
    until(lambda: not is_alive(daemon["child"]), 5)


def test_a_replicas_status_is_the_word_that_the_command_and_the_dashboard_show(fleet):
    models = {
        **{name: {"router_gpus": 0} for name in ("idle", "loaded", "off")},
        "broken": {"model_param": fleet.weights("broken")},
        "dev.mcp.json": {"mcpServers": {"S": fleet.server()["definition"]}},
    }
    router = fleet.standalone(models)
    for name in ("loaded", "broken"):
        router.chat(name)
    router.admin("disable", model="off")
    expected = {
        "idle": "stopped",
        "loaded": "ready",
        "off": "disabled",
        "broken": "failed",
        "dev": "tools only",
    }
    until(lambda: {row["local_id"]: row["status"] for row in router.rows()} == expected)
