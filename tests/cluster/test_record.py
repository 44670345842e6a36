"""Each request's record, as the master's log shows it."""

import psutil
import pytest

from tests.support.fleet import TOOL_HOSTS
from tests.support.router import content

JSON_LOG = {"logging": {"format": "json"}}


def test_a_wait_is_told_apart_from_a_load_and_a_warm_request_has_neither(fleet):
    master, _ = fleet.cluster({"A": {}, "B": {}}, **JSON_LOG)
    busy = fleet.later(master.chat, "A", {"gate": "end"})
    fleet.wait_for("request")
    waiting = fleet.later(master.chat, "B", stream=True)
    master.row(public_id="B", queued=1)
    fleet.open("end")
    cold, queued, warm = map(master.logged, (busy.result(), waiting.result(), master.chat("B")))
    assert cold["queue_ms"] < cold["load_ms"] and "first_token_ms" not in cold
    assert queued["queue_ms"] > 0 and queued["load_ms"] > 0
    assert queued["queue_ms"] + queued["load_ms"] - 2 <= queued["first_token_ms"] <= queued["ms"]
    assert (warm["caller"], warm["model"], warm["node"], warm["status"]) == ("inference", "B", "a", 200)
    assert not {"queue_ms", "load_ms", "attempts", "error"} & warm.keys()


def test_a_failed_load_still_tells_how_long_it_took(fleet):
    router = fleet.standalone({"M": {}}, **JSON_LOG)
    router.behave(fail_start=True)
    line = router.logged(router.chat("M"))
    assert (line["status"], line["error"]) == (502, "backend_error") and line["load_ms"] > 0


def test_a_request_that_moved_names_each_attempt_and_counts_once(fleet):
    master, _ = fleet.cluster({"M": {}}, **JSON_LOG)
    reply = fleet.later(master.chat, "M", {"gate": "end"}, "answer")
    backend = psutil.Process(fleet.wait_for("request")["pid"])
    fleet.node("b", {"M": {}})
    backend.kill()
    fleet.wait_for("request", 2)
    fleet.open("end")
    line = master.logged(reply.result())
    assert (line["attempts"], line["node"], line["status"]) == ("a/backend_error,b", "b", 200)
    assert master.metric("requests_total", model="M") == master.metric("requests_total", node="b") == 1


@pytest.mark.parametrize("host", TOOL_HOSTS)
def test_a_call_is_logged_with_its_tool_and_never_with_a_clients_text(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(host=host)}, **JSON_LOG)
    echo, private = TOOL_HOSTS[host][1] + "echo", {"query": "private words"}
    replies = [
        router.try_call("M", echo, private),
        router.try_call("M", "call_tool", {"name": echo, "arguments": private}, mode="search"),
        router.try_call("M", "search_tools", private, mode="search"),
        router.try_call("M", "private words"),
    ]
    content(router.chat("M", "private words"))
    assert [router.logged(reply).get("tool") for reply in replies] == [echo, echo, "search_tools", None]
    assert router.logged(replies[0])["load_ms"] > 0 and "load_ms" not in router.logged(replies[1])
    assert router.logged(replies[0])["caller"] == "admin" and router.metric("ranking_seconds_count") == 1
    router.stop()
    assert "private words" not in router.log
