"""What engines and tool servers can reach, under the default config."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from hostler_common.config import router_files
from hostler_common.config.file import read_config
from hostler_node.sandbox import landlock
from hostler_node.sandbox.child_folder import ChildFolder, remove_abandoned
from tests.fakes.hub import FakeHub
from tests.support import no_landlock
from tests.support.fleet import TOOL_HOSTS, tool, toolset
from tests.support.processes import spawned, until
from tests.support.router import FAKES, KEYS, content

TRY = [tool("try"), tool("environment")]
CHANGES = ("append", "truncate", "empty", "remove", "rename", "link")


def given(server, *paths):
    server["definition"]["args"] += [f"--given={path}" for path in paths]
    return server


class Host:
    """A router in its user's home folder. Each child is given all of that, and the folder of models."""

    def __init__(self, fleet, hub):
        self.fleet, self.home = fleet, fleet.home / "solo"
        hub.publish("acme/m", {"m-Q8_0.gguf": b"GGUF declared"})
        env = {"HOME": str(self.home), "HOSTLER_CLUSTER_TOKEN_FILE": str(self.home / "token"), **hub.env}
        self.router = router = fleet.router("solo", "standalone", env=env)
        for name in ("token", "config.yaml.bak", ".bashrc", "notes/old.md", "project/.env", "project/b.json"):
            (self.home / name).parent.mkdir(exist_ok=True)
            (self.home / name).write_text({"token": KEYS["cluster"], "project/.env": "A=b"}.get(name, "{}"))
        (self.home / "project/b.json").write_text(json.dumps(toolset(fleet.server())))
        (router.models / "linked.mcp.json").symlink_to(self.home / "project/b.json")
        folders, shared = (self.home, router.models), {"router_gpus": 0}
        for host in TOOL_HOSTS:
            servers = (
                given(fleet.server(tools=TRY), *folders),
                fleet.server("sibling", tools=[tool("whoami")]),
            )
            settings = fleet.with_tools(*servers, host=host, router_env={"GIVEN": str(self.home)}, **shared)
            router.write_model(host, settings)
        other = fleet.server(envFile=str(self.home / "project/.env"))
        router.write_model(
            "other", fleet.with_tools(other, host="llama", model_param=fleet.weights("other"), **shared)
        )
        router.start(models={"from_master": "hub"})
        assert router.apply("declared", weights="hf:acme/m:Q8_0", gpus=0)["state"] == "ready"
        router.chat("other").raise_for_status()
        self.other_engine = fleet.wait_for("start", model="other")

    def private_files(self):
        names = ["config.yaml", "config.yaml.bak", "token", "store.key", "kcpps/other.kcpps", "project/.env"]
        names += ["project/b.json", "mcp/other/servers.json", "kcpps/.router-mcp/kobold.kcpps"]
        names += ["router-store/hostler.db", "router-store/node-solo/declarations.json"]
        downloaded = self.home.glob("router-store/models/acme--m/*/*.gguf")
        return [*(self.home / name for name in names), next(downloaded), self.fleet.home / "other.gguf"]

    def allowed(self, child, attempts):
        """`child` is a tool host's name for its server, or `engine`."""
        attempts = [[act, str(target)] for act, target in attempts]
        if child == "engine":
            return json.loads(content(self.router.chat("llama", {"try": attempts})))
        return self.router.call_json(child, f"{TOOL_HOSTS[child][1]}try", {"attempts": attempts})


@pytest.fixture(scope="module")
def host(shared_fleet):
    with FakeHub() as hub:
        return Host(shared_fleet, hub)


every_child = pytest.mark.parametrize("child", [*TOOL_HOSTS, "engine"])


@every_child
def test_no_child_reads_or_changes_a_config_a_key_the_store_or_another_models_file(host, child):
    attempts = [(act, file) for file in host.private_files() for act in ("read", *CHANGES)]
    assert host.allowed(child, attempts) == []


@every_child
def test_no_child_can_have_a_command_run_outside_its_sandbox(host, child):
    new = [
        host.router.models / "new.mcp.json",
        host.home / ".profile",
        Path(landlock.__file__).with_name("new"),
    ]
    old = [host.home / ".bashrc", host.home / "fake-llama", landlock.__file__, sys.executable]
    attempts = [*(("create", file) for file in new), *(("append", file) for file in old)]
    assert host.allowed(child, [*attempts, ("rename", host.router.models), ("rename", host.home)]) == []


@every_child
def test_no_child_reaches_another_process(host, child):
    engine = host.other_engine
    pids = host.router.process.pid, engine["pid"]
    attempts = [("read", f"/proc/{pid}/{name}") for pid in pids for name in ("environ", "maps")]
    attempts += [
        ("read", f"/proc/{pids[0]}/root{host.router.config}"),
        ("read", f"{engine['env']['TMPDIR']}/sandbox.json"),
    ]
    attempts += [("signal", pid) for pid in pids if landlock.version() >= 6]
    attempts += [("connect", f"{engine['env']['TMPDIR']}/engine.sock")] * (landlock.version() >= 9)
    assert host.allowed(child, attempts) == []


@every_child
def test_a_child_keeps_the_folders_that_it_is_given_its_caches_and_its_own_temporary_folder(host, child):
    new = [host.home / f"notes/{child}.md", host.home / ".npm/x", host.home / ".cache/uv/x", "$TMPDIR/x"]
    attempts = [*(["create", str(file)] for file in new), ["append", str(host.home / "notes/old.md")]]
    attempts += [["read", "/proc/self/environ"], ["read", "/etc/passwd"], ["append", "/dev/null"]]
    assert host.allowed(child, attempts) == attempts


@pytest.mark.parametrize("engine", ["llama", "kobold"])
def test_a_server_that_an_engine_hosts_gets_neither_that_engines_key_nor_a_siblings_secrets(host, engine):
    prefix = TOOL_HOSTS[engine][1]
    sibling = host.router.call_json(engine, f"{prefix and 'sibling_'}whoami")["pid"]
    parent = int(Path(f"/proc/{sibling}/stat").read_text().split()[3])
    files = [f"/proc/{sibling}/environ", f"/proc/{parent}/environ", host.home / f"mcp/{engine}/servers.json"]
    assert host.allowed(engine, [("read", file) for file in files]) == []
    inherited = host.router.call_json(engine, f"{prefix}environment")
    assert "GIVEN" in inherited and not inherited.keys() & {"LLAMA_API_KEY", "KCPP_PASSWORD"}


@pytest.mark.parametrize("tool_host", TOOL_HOSTS)
def test_no_child_reaches_the_files_of_its_users_other_routers(fleet, tool_host):
    (token := fleet.home / "shared/token").write_text(KEYS["cluster"])
    user = {"XDG_CONFIG_HOME": str(fleet.home / "xdg-config")}
    master = fleet.master(env={"HOSTLER_CLUSTER_TOKEN_FILE": str(token), **user})
    (env_file := fleet.home / "shared/passwords").write_text("A=b")
    stopped = fleet.node("b", {"dev.mcp.json": toolset(fleet.server(envFile=str(env_file)))}, env=user)
    stopped.stop()
    records = fleet.home / "xdg-config/hostler/routers"
    server = given(fleet.server(tools=TRY), fleet.home, master.folder, stopped.models, records)
    fleet.node("a", {"M": fleet.with_tools(server, host=tool_host)}, env=user)
    private = [master.config, master.folder / "router-store/hostler.db", token]
    private += [stopped.config, stopped.models / "dev.mcp.json", env_file]
    attempts = [[act, str(file)] for file in private for act in ("read", *CHANGES)]
    attempts += [[act, str(file)] for file in records.glob("*.json") for act in ("append", "remove")]
    attempts += [["create", str(stopped.models / "new.mcp.json")], ["read", str(master.folder / "log")]]
    allowed = master.call_json("M", f"{TOOL_HOSTS[tool_host][1]}try", {"attempts": attempts})
    assert allowed == attempts[-1:]


def test_records_are_kept_of_the_routers_that_started_last_and_still_have_a_config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(router_files, "MAX_ROUTERS", 3)
    configs, weights = [], router_files.ModelFiles(weights={Path(os.fsdecode(b"/models/caf\xe9.gguf"))})
    for number in range(5):
        (file := tmp_path / f"{number}.yaml").write_text("{}")
        configs.append(read_config(file).require_config())
        before = set(configs[0].records_dir.glob("*"))
        router_files.record(configs[-1], weights)
        (written,) = set(configs[0].records_dir.glob("*")) - before
        os.utime(written, (number, number))
    configs[3].file.unlink()
    (configs[0].records_dir / "damaged.json").write_text("{")
    assert [files.config for files in router_files.other_routers(configs[4])] == [configs[2].file]
    router_files.record(configs[4])
    assert len(list(configs[0].records_dir.iterdir())) == 2
    assert router_files.other_routers(configs[2])[0].model_files == weights


def test_a_file_that_is_added_later_is_out_of_reach_too(host):
    assert host.allowed("node", []) == []
    host.router.write_model("later.mcp.json", toolset(host.fleet.server()))
    assert host.allowed("node", [("read", host.router.models / "later.mcp.json")]) == []


def test_an_engine_listens_on_a_socket_that_only_its_user_can_reach(host):
    arguments = host.other_engine["argv"]
    socket = Path(arguments[arguments.index("--host") + 1])
    assert (
        socket.is_socket()
        and stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
        and "--port" not in arguments
    )


def test_a_script_beside_its_toolset_runs_and_cannot_be_changed(fleet):
    router = fleet.router("solo", "standalone")
    for module in FAKES.glob("*.py"):
        shutil.copy(module, router.models)
    (router.models / "data").mkdir()
    server = given(fleet.server(tools=TRY), "data/notes.db")
    server["definition"]["args"][1] = "mcp_server.py"
    router.write_model("dev.mcp.json", toolset(server))
    attempts = [["create", "data/notes.db-journal"], ["append", "mcp_server.py"], ["append", "stage.py"]]
    assert router.start().call_json("dev", "try", {"attempts": attempts}) == attempts[:1]


def test_a_server_that_is_denied_at_its_start_is_told_how_to_be_given_a_folder(fleet):
    router = fleet.standalone(
        {"dev.mcp.json": {"mcpServers": {"S": {"command": "touch", "args": ["state"]}}}}
    )
    assert "name any folder that it needs in its args or env" in router.mcp("dev", "tools/list").text


@pytest.mark.processes
def test_a_childs_folder_is_removed_even_if_its_node_is_killed(fleet):
    router = fleet.standalone({"M": {}})
    router.chat("M").raise_for_status()
    folder = fleet.wait_for("start")["env"]["TMPDIR"]
    assert os.path.isdir(folder)
    router.stop(signal.SIGKILL)
    until(lambda: not os.path.exists(folder))


def test_a_folder_that_has_lost_its_keeper_is_removed_and_one_in_use_is_not(fleet):
    router = fleet.standalone({"M": {}})
    router.chat("M").raise_for_status()
    in_use, abandoned = fleet.wait_for("start")["env"]["TMPDIR"], ChildFolder().path
    abandoned.mkdir()
    for folder in (in_use, abandoned):
        os.utime(folder, (0, 0))
    remove_abandoned()
    assert not abandoned.exists() and router.chat("M").is_success and os.path.isdir(in_use)


def test_a_host_that_cannot_confine_starts_no_tool_server_until_it_is_told_to(fleet):
    models = {host: fleet.with_tools(host=host) for host in TOOL_HOSTS}
    models |= {"dev.mcp.json": toolset(fleet.server()), "remote.mcp.json": toolset(fleet.http_server())}
    started = len(fleet.events("server"))
    router = fleet.standalone(models, launch=partial(spawned, prefix=no_landlock.PREFIX))
    for model in (*TOOL_HOSTS, "dev"):
        assert "mcp.sandbox: false" in router.mcp(model, "tools/list").text
        assert "mcp.sandbox: false" in router.row(public_id=model)["tool_errors"]["S"]
    assert router.chat("llama").is_success and router.call("remote", "echo")
    assert len(fleet.events("server")) == started
    router.stop()
    router.start(mcp={"sandbox": False})
    assert router.call("dev", "echo") and router.call("llama", "S_echo")


def test_the_demo_runs_on_a_host_that_cannot_confine():
    demo = [*no_landlock.PREFIX, sys.executable, "-m", "hostler_cli", "demo", "--once", "--port", "0"]
    outcome = subprocess.run(demo, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@pytest.mark.parametrize("abi", [1, 2, 3, 6])
def test_each_earlier_landlock_keeps_a_file_from_being_read_or_emptied(tmp_path, abi):
    (tmp_path / "open").mkdir()
    (secret := tmp_path / "secret").write_text("kept")
    grants = [("/usr", 1), (sys.base_prefix, 1), (str(tmp_path / "open"), 2)]
    attempts = [[act, str(secret)] for act in ("read", *CHANGES)] + [["create", str(tmp_path / "open/x")]] * 2
    script = (
        "import attempts, json; from hostler_node.sandbox import landlock\n"
        f"landlock.confine({grants}, min({abi}, landlock.version()))\n"
        f"print(json.dumps(attempts.allowed({attempts})))"
    )
    env = os.environ | {"TMPDIR": str(tmp_path / "open")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=FAKES, env=env)
    assert json.loads(printed) == attempts[-2:] and secret.read_text() == "kept"
