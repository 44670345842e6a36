"""The `hostler` command, run as a user runs it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from hostler_common.config.file import read_config
from tests.support.driver import card
from tests.support.fleet import toolset
from tests.support.gguf import write_gguf
from tests.support.processes import hostler, is_alive, status_and_output, until
from tests.support.router import KEYS, bearer, chat_body, content


def test_the_demo_runs_until_ctrl_c_beside_another_and_leaves_nothing_behind(fleet):
    other = fleet.later(hostler, "demo", "--once")  # started together, they race for one port
    command = [sys.executable, "-u", "-m", "hostler_cli", "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as demo:
        try:
            text = ""
            while "Ctrl-C" not in text:
                line = demo.stdout.readline()
                assert line, text
                text += line
            server = json.loads(text[text.index('{\n  "mcpServers"') : text.rindex("}") + 1])["mcpServers"][
                "hostler"
            ]
            ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
            assert httpx.post(server["url"], headers=server["headers"], json=ping).json()["result"] == {}
            assert "2 of 16 tools" in text and "\n12\n" in text
            key = re.search(r"Dashboard key +(\S+)", text)[1]
            with httpx.Client(base_url=server["url"].partition("/router")[0], headers=bearer(key)) as http:
                until(lambda: http.get("/router/v1/usage?key=chat-app&model=parrot").json()["data"])
                said = http.post("/v1/chat/completions", json=chat_body("parrot"))
            assert content(said).endswith("You said: hello")
            children = psutil.Process(demo.pid).children(recursive=True)
        finally:
            os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait() == 0
    # Three routers, and two tool servers and an engine with their keepers.
    assert len(children) >= 9 and not any(is_alive(child.pid) for child in children)
    assert not Path(re.search(r"Logs are in (\S+)\.", text)[1]).exists()
    assert (other.result().returncode, other.result().stderr) == (0, "")


def test_the_demo_refuses_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output = status_and_output("demo", "--once", "--port", port)
    assert status == 1 and f"--port: cannot listen on {port} (Address already in use)" in output


@pytest.mark.parametrize("verb", ["revoke", "List", "rm"])
def test_keys_in_place_of_key_writes_nothing_and_fails(tmp_path, verb):
    result = hostler("keys", verb, "ann", cwd=tmp_path)
    assert result.returncode == 1 and "hostler key --help" in result.stderr and not list(tmp_path.iterdir())
    assert hostler("keys", f"./{verb}", cwd=tmp_path).returncode == 0 and (tmp_path / verb).exists()


def test_init_writes_keys_gpus_and_a_file_for_each_model_and_overwrites_nothing(tmp_path, driver):
    folder, bert = tmp_path / "gguf", {"context_length": 32768, "attention.causal": False}
    for name in (
        "Big-00001-of-00002.gguf",
        "Big-00002-of-00002.gguf",
        "Half-00001-of-00002.gguf",
        "v/Eyes.GGUF",
    ):
        write_gguf(folder / name)
    write_gguf(
        folder / "Chat.gguf",
        shape={"context_length": 2048},
        keys={"tokenizer.chat_template": "x.pooling_type"},
    )
    write_gguf(folder / "v/vision.gguf", "clip")
    write_gguf(
        folder / "Embed.gguf", "bert", {**bert, "pooling_type": 1}, keys={"words": ["long" * 100] * 3000}
    )
    write_gguf(folder / "Rank.gguf", "bert", bert, {"cls.weight": 4})
    write_gguf(folder / "lora.gguf", keys={"general.type": "adapter"})
    write_gguf(tmp_path / "elsewhere/Linked.gguf")
    (folder / "page.gguf").write_text("<html>")
    for link, target in {"more": "elsewhere", "up": "gguf", "unmounted": "nothing"}.items():
        (folder / link).symlink_to(tmp_path / target)
    (tmp_path / "llama-server").write_text("#!/bin/sh\n")
    (tmp_path / "llama-server").chmod(0o755)
    driver.report(*[card()] * 4)
    options = {"cwd": tmp_path, "env": {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3", **driver.env}}
    left_out = re.findall(r"left out \S+/(\S+): ", hostler("init", "gguf", **options).stdout)
    assert sorted(left_out) == ["Half-00001-of-00002.gguf", "lora.gguf", "page.gguf", "unmounted"]
    config = read_config(tmp_path / "config.yaml").require_config()
    assert (config.backend.gpus, config.mcp.host, len(set(config.credentials))) == ([2, 3], "node", 3)
    assert config.file.stat().st_mode & 0o077 == 0
    models = {file.stem: json.loads(file.read_text()) for file in config.models.config_dir.iterdir()}
    assert {settings["router_gpus"] for settings in models.values()} == {"auto"}
    assert (
        "mmproj" in models["Eyes"] and "mmproj" not in models["Chat"] and "embeddingsmodel" in models["Rank"]
    )
    assert (models["Chat"]["contextsize"], models["Embed"]["embeddingsmaxctx"]) == (2048, 8192)
    checked = hostler("check", **options).stdout
    assert checked.endswith("config.yaml is fine. Models: Big, Chat, Embed, Eyes, Linked, Rank\n")
    assert re.search(r"3 +RTX +24.0 GB.*Chat +30\d MB +estimated +1 device", checked, re.DOTALL)
    before = config.file.read_text()
    (tmp_path / "kcpps/Chat.kcpps").write_text("mine")
    assert hostler("init", "gguf", **options).stdout.count("kept") == 7
    assert (config.file.read_text(), (tmp_path / "kcpps/Chat.kcpps").read_text()) == (before, "mine")


def test_check_reports_every_problem_at_once_and_starts_nothing(fleet):
    absent = {"name": "S", "definition": {"command": "no-such-program"}}
    models = {"A": {"model_param": "gone.gguf"}, "B": {"contextsize": "big"}, "C": fleet.with_tools(absent)}
    router = fleet.router("solo", "standalone", models)
    router.config.write_text(
        json.dumps({**router.settings, "serve": {}, "llama": {"binary_path": "./nothing"}})
    )
    result = hostler("check", "--config", router.config)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 5
    for place in (
        "config.yaml: serve:",
        "A.kcpps: model_param:",
        "B.kcpps: contextsize:",
        "C.kcpps: mcp_servers[0]",
        "llama.binary_path:",
    ):
        assert place in result.stderr
    assert not fleet.loads() and not (router.folder / "mcp").exists()


def test_serve_refuses_a_bad_config_without_a_traceback(tmp_path):
    (tmp_path / "config.yaml").write_text("mcp:\n  enabled: true\n")
    result = hostler("serve", cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith(
        "error: config.yaml: auth.admin_keys: MCP is on"
    )


@pytest.fixture(scope="module")
def cluster(shared_fleet):
    fleet = shared_fleet
    model = fleet.with_tools(fleet.server(), fleet.server("[red]Exits", mode="exit"), backend_mode="kobold")
    return fleet.cluster({"M": model, "Broken": {"threads": "many"}}, backend={"gpus": [0, 1]})


def run(master, *arguments):
    result = hostler(*arguments, env={"HOSTLER_URL": master.url, "HOSTLER_ADMIN_TOKEN": KEYS["admin"]})
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_status_load_tools_and_logs(cluster):
    master, _ = cluster
    assert run(master, "load", "M") == "M is ready on a\n"
    assert [line.split()[0] for line in run(master, "tools", "M", "an image").splitlines()] == [
        "TOOL",
        "image",
        "1",
    ]
    status = run(master, "status")
    assert re.search(r"a +up +0, 1 +M ", status) and re.search(r"M +a +ready +0 ", status)
    assert "Broken.kcpps: threads" in status and "M on a: [red]Exits: exited" in status
    assert json.loads(hostler("status", "--json", "--config", master.config).stdout)["nodes"][0]["gpus"] == [
        0,
        1,
    ]
    assert "a: Namespace(" in run(master, "logs", "M")
    run(master, "unload", "M")
    assert not master.rows(loaded=True)


def test_a_narrow_terminal_keeps_ids_whole_and_a_new_key_is_shown_the_toolset(fleet):
    name, long = "A-model-with-a-long-name", {"name": "long", "description": "word " * 100, "inputSchema": {}}
    master, node = fleet.cluster({name: {"mcp_enabled": True, "mcp_servers": []}})
    (node.models / "dev.mcp.json").write_text(json.dumps(toolset(fleet.server(tools=[long]))))
    master.row(public_id="dev")

    def printed(*arguments, **env):
        return hostler(*arguments, "--config", master.config, env={"COLUMNS": "70", **env}).stdout

    assert f"\n{name} " in printed("status", FORCE_COLOR="1")
    assert re.search(f"{name} .* completion, tools", printed("status"))
    assert re.search(r"\nlong +(word ){12}\w*…\n", printed("tools", "dev", FORCE_COLOR="1"))
    assert "/router/mcp?model=dev" in printed("key", "add", "ann", "--allow", "tools")


def test_each_verb_reaches_its_route(cluster):
    master, _ = cluster
    for undo, verb, name in (("enable", "disable", "M"), ("resume", "drain", "a")):
        run(master, verb, name)
        assert not master.rows(available=True)
        run(master, undo, name)
        assert master.rows(available=True)
    assert "still has replicas" in hostler("forget", "M", "--config", master.config).stderr
    assert "HOSTLER_ADMIN_TOKEN" in hostler("status", "--url", master.url).stderr


def test_health_tells_a_joined_node_from_one_whose_master_is_gone(fleet):
    master, node = fleet.cluster({})

    def health(router):
        return hostler("health", "--config", router.config).returncode

    until(lambda: health(node) == 0)
    assert health(master) == 0
    run(master, "shutdown")
    assert master.wait() == 0 and health(master) == 1
    until(lambda: health(node) == 1)


def test_nothing_needs_a_posix_only_module_at_import():
    script = (
        "import sys, asyncio, subprocess, psutil\n"
        "sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'pwd', 'grp', 'termios', 'uvloop']))\n"
        "import hostler_cli.main, hostler_cli.serve, hostler_cli.local_node, hostler_cli.starter\n"
        "import hostler_master.api.app, hostler_master.http.port, hostler_node.uplink.masters"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_name_that_the_terminal_cannot_show_is_escaped(fleet):
    router = fleet.router("solo", "standalone", {"café": {}})
    router.config.write_text(json.dumps(router.settings))
    result = hostler("check", "--config", router.config, env={"PYTHONIOENCODING": "ascii"})
    assert result.stdout.endswith("Models: caf\\xe9\n"), result.stderr


def test_a_command_that_asks_a_master_imports_no_server(fleet):
    router = fleet.standalone()
    result = hostler("status", "--config", router.config, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    servers = {
        "hostler_master",
        "hostler_node",
        "fastapi",
        "uvicorn",
        "sqlalchemy",
        "aiohttp",
        "mcp",
        "numpy",
    }
    assert result.returncode == 0 and "httpx2" in imported and not imported & servers
