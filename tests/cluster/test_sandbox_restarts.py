"""A sandbox is fixed when its child starts, so a child restarts once it can reach what is now protected."""

import json

import pytest

from tests.cluster.test_sandbox import TRY, every_child, given
from tests.support.fleet import TOOL_HOSTS, tool, toolset
from tests.support.processes import hostler, is_alive, until
from tests.support.router import KEYS, content


class Running:
    """A router with one child, which is a tool host's server or an engine, and is given `project`."""

    def __init__(self, fleet, child):
        self.fleet, self.child = fleet, child
        self.user = {"XDG_CONFIG_HOME": str(fleet.home / "xdg-config")}
        self.project = fleet.home / "shared/project"
        self.project.mkdir()
        server = given(fleet.server(tools=[*TRY, tool("wait")]), self.project)
        settings = {} if child == "engine" else fleet.with_tools(server, host=child)
        settings |= {"router_env": {"GIVEN": str(self.project)}, "router_gpus": 0}
        self.router = fleet.standalone({"M": settings}, env=self.user)
        assert self.can("create", self.project / "notes")
        self.pid = fleet.wait_for("start" if child == "engine" else "server")["pid"]

    def call(self, name, arguments):
        return self.router.call_json("M", TOOL_HOSTS[self.child][1] + name, arguments)

    def can(self, act, path):
        attempts = [[act, str(path)]]
        if self.child == "engine":
            return json.loads(content(self.router.chat("M", {"try": attempts}))) == attempts
        return self.call("try", {"attempts": attempts}) == attempts

    def name_env_file(self, file):
        file.write_text("A=b")
        self.router.write_model("other.mcp.json", toolset(self.fleet.server("other", envFile=str(file))))


@every_child
def test_a_router_that_starts_later_is_hidden_from_running_children(fleet, child):
    running = Running(fleet, child)
    master = fleet.router("shared/project/master", "master", env=running.user, cluster={"node_id": "master"})
    master.start()
    until(lambda: not running.can("read", master.config))
    assert not running.can("create", master.models / "new.mcp.json")
    assert running.can("append", running.project / "notes")


@pytest.fixture(autouse=True)
def quick_checks(fleet):
    fleet.shorten(sandbox_check=0.2)


@pytest.mark.parametrize("command", ["init", "join"])
def test_a_config_is_hidden_once_it_is_written_though_its_router_has_never_run(fleet, command):
    running = Running(fleet, "node")
    arguments = [command, "--config", config := running.project / "new/config.yaml"]
    if command == "join":
        arguments += [fleet.master().settings["cluster"]["bind"], "--token", KEYS["cluster"]]
    assert hostler(*arguments, env=running.user).returncode == 0
    until(lambda: not is_alive(running.pid))
    assert config.exists() and not running.can("read", config)


@every_child
def test_an_env_file_that_is_named_later_is_hidden_from_running_children(fleet, child):
    running = Running(fleet, child)
    running.name_env_file(file := running.project / "passwords")
    until(lambda: not running.can("read", file))


def test_a_toolset_that_is_linked_later_is_hidden_from_running_children(fleet):
    running = Running(fleet, "node")
    (file := running.project / "servers.json").write_text(json.dumps(toolset(fleet.server("other"))))
    assert running.can("append", file)
    (running.router.models / "linked.mcp.json").symlink_to(file)
    until(lambda: not running.can("read", file))


def test_a_later_routers_toolset_is_hidden_though_only_that_file_was_within_reach(fleet):
    running = Running(fleet, "node")
    (file := running.project / "dev.mcp.json").write_text("{}")
    running.name_env_file(running.project / "passwords")  # so the folder's entries are granted one by one
    until(lambda: not running.can("read", running.project / "passwords"))
    (config := running.project / "new/config.yaml").parent.mkdir()
    config.write_text(json.dumps({"models": {"config_dir": str(running.project)}}))
    assert running.can("append", file) and not running.can("read", config)
    assert hostler("init", "--config", config, env=running.user).returncode == 0
    until(lambda: not running.can("read", file))


def test_weights_that_are_named_later_cannot_be_changed_by_running_children(fleet):
    running = Running(fleet, "node")
    weights = fleet.weights("shared/project/later")
    assert running.can("append", weights)
    running.router.write_model("later", {"model_param": weights})
    until(lambda: not running.can("append", weights))


@pytest.mark.parametrize("child", TOOL_HOSTS)
def test_a_running_call_finishes_before_its_child_restarts(fleet, child):
    running = Running(fleet, child)
    call = fleet.later(running.call, "wait", {"gate": "end"})
    fleet.wait_for("tool", name="wait")
    running.name_env_file(running.project / "passwords")
    until(lambda: "is now protected" in running.router.log)
    fleet.open("end")
    assert call.result() == {"gate": "end"}
    until(lambda: not is_alive(running.pid))


def test_an_engine_is_loaded_again_without_a_request(fleet):
    running = Running(fleet, "engine")
    running.name_env_file(running.project / "passwords")
    assert fleet.wait_for("start", 2)["pid"] != running.pid
    assert not running.can("read", running.project / "passwords") and fleet.loads() == ["M", "M"]


def test_an_edit_that_is_undone_does_not_keep_an_outdated_engine_loaded(fleet):
    running = Running(fleet, "engine")
    router, file = running.router, running.router.models / "M.kcpps"
    settings = json.loads(file.read_text())
    with router.stream("M", "one", {"gate": "end"}, "two"):
        running.name_env_file(running.project / "passwords")
        until(lambda: "is now protected" in router.log)
        for marker, changes in (("edited", {"contextsize": 1234}), ("undone", {})):
            router.write_model("M", settings | changes)
            router.write_model(f"{marker}.mcp.json", toolset(fleet.server(marker)))
            until(lambda marker=marker: router.mcp(marker, "tools/list").is_success)
        fleet.open("end")
    until(lambda: not is_alive(running.pid))


def test_an_env_file_stays_hidden_while_its_toolset_is_broken(fleet):
    running = Running(fleet, "node")
    router = running.router
    running.name_env_file(file := running.project / "passwords")
    until(lambda: not running.can("read", file))
    (router.models / "other.mcp.json").write_text("{")
    until(lambda: "other.mcp.json" in router.log)
    router.stop()
    router.start()
    assert not running.can("read", file)
    (router.models / "other.mcp.json").unlink()
    router.stop()
    router.start()
    assert running.can("read", file)


def test_a_child_that_starts_just_after_a_limit_is_lifted_runs_on(fleet):
    running = Running(fleet, "node")
    router = running.router
    running.name_env_file(file := running.project / "passwords")
    until(lambda: not running.can("read", file))
    (router.models / "other.mcp.json").unlink()
    router.write_model("dev.mcp.json", toolset(fleet.server("dev", tools=TRY)))
    until(lambda: router.mcp("dev", "tools/list").is_success)
    assert router.call_json("dev", "try", {"attempts": [["read", str(file)]]})
    assert "MCP server dev can reach" not in router.log


def test_a_child_that_cannot_reach_the_new_file_runs_on(fleet):
    running = Running(fleet, "engine")
    router = running.router
    running.name_env_file(router.models / "other.env")
    router.write_model("later", {"model_param": fleet.weights("later"), "router_gpus": 0})
    until(lambda: router.chat("later").is_success)
    # The restart of a second child shows that the first has been checked too.
    (private := router.models / "private.env.d").mkdir()
    router.write_model("dev.mcp.json", toolset(given(fleet.server("dev", tools=TRY), private)))
    until(lambda: router.mcp("dev", "tools/list").is_success)
    running.name_env_file(private / "passwords")
    fleet.wait_for("server", 2)
    assert running.can("append", running.project / "notes") and fleet.loads() == ["M", "later"]
