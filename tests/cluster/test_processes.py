"""How children and their descendants end."""

import shlex
import signal

import psutil
import pytest

from tests.support.processes import is_alive, suspend, until
from tests.support.router import content


def with_strays(fleet):
    """A backend with a child that ignores SIGTERM and one in another session, and a tool server."""
    master, node = fleet.cluster({"M": fleet.with_tools()})
    node.behave(stubborn_child=True, daemon=True)
    content(master.chat("M"))
    master.call("M", "echo")
    assert len(fleet.survivors()) == 4
    return master, node


def keeper_of(event):
    return psutil.Process(event["pid"]).parent()


@pytest.mark.processes
def test_no_descendant_outlives_a_killed_node_by_more_than_a_few_seconds(fleet):
    _, node = with_strays(fleet)
    family = psutil.Process(node.process.pid).children(recursive=True)
    suspend(fleet.wait_for("server")["pid"])
    node.stop(signal.SIGKILL)
    until(lambda: not fleet.survivors() and not any(is_alive(process.pid) for process in family), 5)


@pytest.mark.processes
def test_a_restart_ends_what_is_left_when_the_keepers_were_killed_too(fleet):
    _, node = with_strays(fleet)
    suspend(node.process.pid)
    for event in ("start", "server"):
        keeper_of(fleet.wait_for(event)).kill()
    node.stop(signal.SIGKILL)
    until(lambda: len(fleet.survivors()) == 2)  # the backend and the server end with their keepers
    node.start()
    until(lambda: not fleet.survivors())


def test_a_backend_whose_keeper_is_killed_is_started_again(fleet):
    router = fleet.standalone({"M": {}})
    router.behave(stubborn_child=True)
    content(router.chat("M"))
    keeper_of(fleet.wait_for("start")).kill()
    until(lambda: not fleet.survivors())
    router.row(state="stopped")  # a killed process's last threads can still accept a request
    router.behave()
    assert content(router.chat("M")) == "solo"


def test_a_stray_that_drops_its_environment_still_ends_with_its_server(fleet):
    definition = fleet.server()["definition"]
    stray = f"(env -i setsid sleep 600 <&- >&- 2>&- & echo $! >{fleet.home}/shared/stray)"
    script = f"{stray}; exec {shlex.join([definition['command'], *definition['args']])}"
    router = fleet.standalone(
        {"M": fleet.with_tools({"name": "S", "definition": {"command": "sh", "args": ["-c", script]}})}
    )
    router.call("M", "echo")
    pid = int((fleet.home / "shared/stray").read_text())
    assert is_alive(pid)
    router.stop()
    assert not is_alive(pid)


@pytest.mark.parametrize(("host", "tool"), [("node", "echo"), ("llama", "S_echo"), ("kobold", "echo")])
def test_a_server_under_a_shell_sees_its_stdin_close_and_has_time_to_clean_up(fleet, host, tool):
    definition = fleet.server(mode="tidy")["definition"]
    script = f"{shlex.join([definition['command'], *definition['args']])}; true"
    server = {"name": "S", "definition": {"command": "sh", "args": ["-c", script]}}
    router = fleet.standalone({"M": fleet.with_tools(server, host=host)})
    router.call("M", tool)
    router.stop()
    assert fleet.events("cleaned_up", pid=fleet.wait_for("tool")["pid"])


def test_the_grace_period_lasts_until_the_whole_group_has_ended(fleet):
    definition = fleet.server()["definition"]
    done = fleet.home / "shared/cleaned"
    helper = f"(trap 'sleep 0.5; touch {done}; exit' TERM; while :; do sleep 0.1; done) <&- &"
    script = f"{helper} exec {shlex.join([definition['command'], *definition['args']])}"
    router = fleet.standalone(
        {"M": fleet.with_tools({"name": "S", "definition": {"command": "sh", "args": ["-c", script]}})}
    )
    router.call("M", "echo")
    router.stop()
    assert done.exists()
