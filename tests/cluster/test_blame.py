"""One bad request or model costs the others nothing."""

import resource
from contextlib import ExitStack

import psutil
import pytest

from tests.support.fleet import tool
from tests.support.processes import spawned, until
from tests.support.router import content, tokens

UNLOADABLE = {"router_extra_args": ["--no-flash-attn"]}
SOUND = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]}]


def test_a_model_that_cannot_load_evicts_on_one_node_however_often_it_is_asked_for(fleet):
    master, _ = fleet.replicas("abc", {"good": {}, "bad": UNLOADABLE}, load="good")
    replies = [master.chat("bad")]
    master.row(public_id="bad", state="stopped", loads=1)
    assert len(master.rows(public_id="good", loaded=True)) == 2
    replies += [master.chat("bad") for _ in range(4)]
    assert all(reply.status_code == 502 and "invalid argument" in reply.text for reply in replies)
    assert master.metric("evictions_total") == 1


def test_a_load_that_fails_on_one_node_alone_moves_to_a_node_that_must_evict(fleet):
    master = fleet.master()
    fleet.node("broken", {"M": {}}).behave(fail_start=True)
    fleet.node("busy", {"M": {}, "other": {}})
    content(master.chat("other"))
    assert content(master.chat("M")) == "busy"


def test_failed_loads_back_off_and_give_their_cause_until_an_edit(fleet):
    router = fleet.standalone({"good": {}, "bad": UNLOADABLE})
    for _ in range(5):
        content(router.chat("good"))
        reply = router.chat("bad")
        assert reply.status_code == 502 and "invalid argument: --no-flash-attn" in reply.text
    assert fleet.loads() == ["good", "bad", "good"] and "unless its file is edited" in reply.text
    router.write_model("bad")
    router.row(public_id="bad", error=None)
    assert content(router.chat("bad")) == "solo"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_crashes_its_backend_is_replayed_once_and_marks_no_replica(fleet, stream):
    master, _ = fleet.replicas("abc", {"M": {}}, load="M")
    assert master.chat("M", {"die": True}, stream=stream).status_code == 502
    assert len(fleet.events("request")) == 2
    until(lambda: len(master.rows(loaded=True)) == 1)
    for _ in range(4):
        master.chat("M", {"die": True}, stream=stream)
    assert not master.rows(resting=True)


@pytest.mark.parametrize(("mistake", "status"), [({"messages": SOUND}, 400), ({"status": 500}, 500)])
def test_a_callers_mistake_that_the_engine_answers_with_500_marks_nothing(fleet, mistake, status):
    master, _ = fleet.replicas("ab", {"text": {}, "other": {}}, load="other")
    home = content(master.chat("text"))
    assert [master.chat("text", **mistake).status_code for _ in range(4)] == [status] * 4
    assert not master.rows(resting=True) and content(master.chat("text")) == home
    assert fleet.loads() == ["other", "other", "text"]


def test_a_500_counts_against_a_replica_once_another_serves_the_same_request(fleet):
    master, (bad, _) = fleet.replicas("ab", {"M": {}}, load="M")
    assert master.chat("M", messages=SOUND).status_code == 400 and len(fleet.events("request")) == 1
    bad.behave(status=500)
    assert {content(master.chat("M", messages=[{"content": str(number)}])) for number in range(8)} == {"b"}
    assert [row["node_id"] for row in master.rows(resting=True)] == ["a"]


def test_tool_failures_and_inference_failures_count_apart(fleet):
    broken, working = fleet.with_tools(fleet.server(mode="exit")), fleet.with_tools(router_gpus=0)
    router = fleet.standalone({"broken": broken, "working": working})
    assert [router.mcp("broken", "tools/list").status_code for _ in range(4)] == [502] * 4
    assert not router.rows(resting=True)
    router.behave(status=503)
    for _ in range(3):
        router.call("working", "echo")
        router.chat("working")
    assert router.rows(public_id="working", resting=True)


@pytest.mark.parametrize(("host", "name"), [("llama", "S_echo"), ("kobold", "echo")])
@pytest.mark.parametrize("is_listed_first", [False, True])
def test_a_server_that_dies_while_its_backend_starts_is_started_again(fleet, host, name, is_listed_first):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(mode="exit-once"), host=host)})
    if is_listed_first:
        content(router.chat("M"))
        assert "S" in until(lambda: router.rows()[0]["tool_errors"])
        assert name in router.tool_names("M")
    assert router.call_json("M", name, {"a": 1}) == {"a": 1} and len(fleet.loads()) == 2


def test_a_server_that_dies_at_a_later_start_too_is_started_again(fleet):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(mode="exit-once"), host="kobold")})
    router.call("M", "echo")
    router.admin("unload", model="M").raise_for_status()
    (fleet.home / "shared/exited-once").unlink()
    assert router.call_json("M", "echo", {"a": 1}) == {"a": 1} and len(fleet.loads()) == 4


def test_a_server_that_never_starts_costs_its_backend_one_restart(fleet):
    router = fleet.standalone({"M": fleet.with_tools(fleet.server(mode="exit"), host="kobold")})
    assert [router.tools("M") for _ in range(3)] == [[]] * 3 and len(fleet.loads()) == 2
    assert "failed to start" in until(lambda: router.rows()[0]["tool_errors"])["S"]


def test_a_clash_of_tool_names_does_not_load_the_model_on_every_node(fleet):
    servers = [fleet.server(name, tools=[tool("same")]) for name in "AB"]
    master = fleet.master()
    for name in "ab":
        fleet.node(name, {"M": fleet.with_tools(*servers, host="kobold")})
    assert "same is offered by" in master.mcp("M", "tools/list").text and len(fleet.loads()) == 1


@pytest.mark.processes
def test_a_node_goes_on_reading_its_devices_after_it_had_no_descriptor(fleet):
    _, node = fleet.cluster({"M": {}})
    process = psutil.Process(node.process.pid)
    usual = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, usual[1]))
    until(lambda: node.log.count("their last reading stands") > 1)
    process.rlimit(psutil.RLIMIT_NOFILE, usual)


@pytest.mark.processes
def test_a_node_short_of_descriptors_refuses_only_the_surplus(fleet):
    master, node = fleet.cluster({"M": {}}, limits={"probe_timeout": 0.5, "keepalive": 60})
    content(master.chat("M"))
    process = psutil.Process(node.process.pid)
    process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 40,) * 2)
    with ExitStack() as stack:
        replies = [stack.enter_context(master.stream("M", "one", {"gate": "end"}, "two")) for _ in range(60)]
        running = [reply for reply in replies if reply.is_success]
        assert running[:20] == replies[:20] and 35 <= len(running) < 45
        for reply in replies[len(running) :]:
            assert reply.is_success or (reply.status_code == 503 and b"Too many open files" in reply.read())
        until(lambda: master.nodes()[0]["error"])  # so a scan of the folder has met the shortage too
        fleet.open("end")
        assert all(list(tokens(reply.iter_lines())) == ["one", "two"] for reply in running)
    assert content(master.chat("M")) == "a" and fleet.loads() == ["M"] and not master.rows(resting=True)


@pytest.mark.processes
def test_the_soft_limit_on_descriptors_is_raised_at_start(fleet):
    def with_low_limit(*arguments):
        return spawned(*arguments, prefix=["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh"])

    node = fleet.router("a", "node", cluster={"master": "127.0.0.1:1"}, launch=with_low_limit).launch()
    until(lambda: "will keep trying" in node.log, 60)
    soft, _ = psutil.Process(node.process.pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65_536)
