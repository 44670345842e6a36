"""Learning from tool calls, through a master and its nodes."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support.fleet import tool, toolset
from tests.support.processes import until
from tests.support.router import bearer

TOOLS = [tool("apple"), tool("bean"), tool("cherry"), tool("fail")]
QUICK = {"learn": True, "publish_every": "100ms"}


def feedback(master, model, query, tools, key="admin"):
    body = {"model": model, "query": query, "tools": tools}
    return master.post("/router/v1/tools/feedback", body, headers=bearer(key))


def learned(master, name):
    [row] = master.listed("learning", name=name)
    return row


def reset(master, name, key="admin"):
    return master.http.delete(f"/router/v1/learning/{name}", headers=bearer(key))


def stored(master, statement="SELECT lines FROM hostler_lessons"):
    with closing(sqlite3.connect(master.folder / "router-store/hostler.db")) as database, database:
        return [row[0] for row in database.execute(statement)]


@pytest.fixture(scope="module")
def master(shared_fleet):
    """Each test has a model of its own. Only the master has `ranking.learn`."""
    server = shared_fleet.server(tools=TOOLS)
    models = {name: shared_fleet.with_tools(server) for name in ("Search", "Select", "Told", "Reset")}
    models["shared.mcp.json"] = toolset(server)
    models["User"] = shared_fleet.with_tools(
        shared_fleet.server("own", tools=[tool("date")]), router_toolsets=["shared"]
    )
    master = shared_fleet.master(ranking=QUICK)
    shared_fleet.node("a", models)
    return master


def test_a_call_after_a_retried_search_teaches_both_questions_and_only_that_keys(master):
    ann, bob = master.add_key("ann"), master.add_key("bob")
    assert master.search("Search", "orchard", key=ann) == []
    assert master.search("Search", "apple pie", key=ann) == ["apple"]
    master.call("Search", "bean", key=bob)
    assert master.call("Search", "fail", key=ann)["isError"]
    master.call("Search", "call_tool", {"name": "apple"}, mode="search", key=ann)
    assert until(lambda: master.search("Search", "orchard")) == master.search("Search", "pie") == ["apple"]
    assert master.search("Select", "orchard") == []

    master.search("Search", "orchards", key=bob)
    master.call("Search", "apple", key=bob)
    periods = learned(master, "Search")["periods"]
    assert sum(period["calls"] for period in periods) == 2
    assert sum(period["calls"] * period["learned"]["first"] for period in periods) == 1
    assert not any(period["unlearned"]["first_five"] for period in periods)
    assert "% (0%)" in master.command("learning", "Search", "--by", "Hour")[1]
    assert (master.folder / "router-store/hostler.db").stat().st_mode & 0o077 == 0
    assert not any("orchard" in text for text in (master.log, *stored(master)))


def test_a_call_after_a_selection_teaches_unless_its_tool_is_pinned(master):
    def select():
        reply = master.admin("tools/select", model="Select", query="legumes", always_include=["cherry"])
        return [each["name"] for each in reply.json()["tools"]]

    assert len(select()) == len(TOOLS)
    master.call("Select", "cherry")
    master.call("Select", "bean")
    until(lambda: select() == ["bean", "cherry"])
    assert master.search("Select", "legumes") == ["bean"]


def test_feedback_teaches_within_a_keys_patterns_and_a_repeat_stops_counting(master):
    key = master.add_key("carl", tools=["b*"], allow="tools,monitor", models=["Told"])
    assert [feedback(master, "Told", "soup", ["bean"], key).json()["taught"] for _ in range(4)] == [
        1,
        1,
        1,
        0,
    ]
    for query, tools in (("soup", ["apple"]), ("soup", []), ("", ["bean"]), ("soup", "bean")):
        assert feedback(master, "Told", query, tools, key).status_code == 400
    assert feedback(master, "Search", "soup", ["bean"], key).status_code == 404
    feedback(master, "Told", "soup", ["apple"]).raise_for_status()
    until(lambda: master.search("Told", "soup") == ["bean", "apple"])
    assert master.search("Told", "soup", key=key) == ["bean"]
    assert [row["name"] for row in master.listed("learning", key)] == ["Told"]


def test_a_toolset_keeps_what_any_of_its_models_learns(master):
    assert feedback(master, "User", "dessert", ["cherry", "date"]).json()["taught"] == 2
    until(lambda: master.search("User", "dessert") == ["cherry", "date"])
    assert master.search("shared", "dessert") == ["cherry"]
    reset(master, "shared").raise_for_status()
    assert master.search("User", "dessert") == ["date"]


def test_a_reset_takes_effect_at_once_and_mends_a_damaged_store(master):
    for _ in range(3):
        feedback(master, "Reset", "compote", ["apple"])
    until(lambda: master.search("Reset", "compote"))
    ours = "subject = 'Reset'"
    until(lambda: "\n" not in "\n".join(stored(master, f"SELECT lines FROM hostler_lessons WHERE {ours}")))
    stored(master, f"UPDATE hostler_lessons SET lines = 'junk' WHERE {ours}")
    feedback(master, "Reset", "jam", ["cherry"])
    assert "hostler learning Reset --reset" in until(lambda: learned(master, "Reset")["error"])
    assert master.search("Reset", "compote") == ["apple"]

    assert master.command("learning", "Reset", "--reset")[0] == 0
    until(lambda: master.search("Reset", "compote") == [])
    assert stored(master, f"SELECT lines FROM hostler_lessons WHERE {ours}") == []
    assert reset(master, "reset").status_code == 404
    assert feedback(master, "Reset", "compote", ["apple"]).json()["taught"] == 1


@pytest.mark.processes
def test_it_waits_for_its_step_and_outlives_the_node_and_the_master(fleet):
    models = {"M": fleet.with_tools(fleet.server(tools=TOOLS, stateless=True))}
    master = fleet.master(ranking={"publish_every": "100ms"})
    first = fleet.node("a", models, ranking={"learn": True})
    for dish in ("pie", "tart", "cider", "sauce", "crumble"):
        feedback(master, "M", dish, ["apple"]).raise_for_status()
    until(lambda: learned(master, "M")["lessons"] == 5)
    master.edit(ranking={"publish_every": "1h"})
    master.admin("reload").raise_for_status()
    feedback(master, "M", "soup", ["bean"])
    assert learned(master, "M")["waiting"] == 1 and master.search("M", "soup") == []

    first.stop(signal.SIGKILL)
    shutil.rmtree(first.models)
    feedback_is_off = fleet.node("b", models)
    assert master.search("M", "pie") == []
    assert "ranking.learn is off" in feedback(master, "M", "pie", ["apple"]).text
    master.stop()
    master.start(ranking={"learn": True})
    until(lambda: master.nodes(node_id=feedback_is_off.name, state="up"))
    assert master.search("M", "pie") == ["apple"] and learned(master, "M")["waiting"] == 1
