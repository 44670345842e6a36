"""Several masters on one real PostgreSQL server."""

import signal
from concurrent.futures import wait

import pytest
import sqlalchemy as sql

from hostler_master.store.migrations import create_responses
from tests.cluster.test_examples import TOOLS, correct, written
from tests.support.fleet import toolset
from tests.support.load import steady
from tests.support.processes import Forked, free_port, until
from tests.support.router import bearer, content
from tests.support.stored_responses import check_bounds


@pytest.fixture
def masters(postgres, fleet):
    """They start at once, so each has a process: FastAPI changes the warning filters as it builds an app."""
    store = {"store_url": postgres.url}
    masters = [fleet.router(name, "master", launch=Forked, cluster=store) for name in ("m1", "m2")]
    for started in [fleet.later(master.start) for master in masters]:
        started.result()
    return masters


@pytest.mark.processes
def test_masters_agree_on_conflicting_nodes_and_one_serves_on_when_the_other_is_killed(fleet, masters):
    shared = fleet.with_tools()
    for size, name in enumerate("abcd", 1):
        # Each dials the masters in its own order, so that they hear of the nodes in different orders.
        order = [master.settings["cluster"]["bind"] for master in masters][:: (-1) ** size]
        fleet.router(name, "node", {"M": {"contextsize": size}, "T": shared}, cluster={"master": order})
    for node in fleet.routers[2:]:
        node.launch()
    until(lambda: all(len(master.ids()) == 8 for master in masters))
    ids = masters[0].ids()
    assert masters[1].ids() == ids and set(ids.values()) == {"T", "M", "M-2", "M-3", "M-4"}
    calls = [fleet.later(master.call_json, "T", "whoami") for master in masters * 4]
    assert sorted(call.result()["calls"] for call in calls) == list(range(1, 9))
    masters[0].admin("disable", model="M-4")
    masters[1].row(public_id="M-4", disabled=True)

    masters[0].stop(signal.SIGKILL)
    assert ids[f"{content(masters[1].chat('M-2'))}/M"] == "M-2"
    assert masters[1].call_json("T", "whoami")["calls"] == 9


def test_a_master_knows_of_a_node_that_reaches_only_the_other(fleet, masters):
    fleet.router("a", "node", {"M": {}}, cluster={"master": masters[0].settings["cluster"]["bind"]}).start()
    masters[0].row(public_id="M")
    until(lambda: masters[1].chat("M").status_code == 503)
    fleet.node("b", {"M": {"contextsize": 1}})  # it would inherit the ID if a counted as gone
    until(lambda: all(master.ids().get("b/M") == "M-2" for master in masters))
    assert masters[1].admin("forget", model="M").status_code == 409


def test_known_models_are_served_while_the_database_is_down(fleet, postgres, masters):
    node = fleet.node("a", {"M": fleet.with_tools()})
    fleet.node("b", {"M": fleet.with_tools()})
    postgres.stop()
    until(lambda: all(master.get("/router/v1/nodes").json()["store_error"] for master in masters))
    node.write_model("New")
    assert all(master.chat("M").is_success for master in masters)
    assert [master.call_json("M", "whoami")["calls"] for master in masters] == [1, 2]
    until(lambda: masters[0].chat("New").status_code == 503)
    assert masters[0].admin("disable", model="M").status_code == 503
    postgres.start()
    until(lambda: all(master.chat("New").is_success for master in masters))
    assert [master.call_json("M", "whoami")["calls"] for master in masters] == [3, 4]
    for router in (node, *masters):
        router.stop()
    assert not any("db-secret" in master.log for master in masters)


def test_keys_usage_and_a_daily_limit_are_shared_and_outlast_an_outage(fleet, postgres, masters):
    def statuses(key):
        return {master.get("/v1/models", key).status_code for master in masters}

    fleet.node("a", {"M": {}})
    ann, bob = masters[0].add_key("ann", tokens_per_day=32), masters[1].add_key("bob")
    until(lambda: statuses(ann) == statuses(bob) == {200}, 5)
    assert all(master.chat("M", key=ann).is_success for master in masters * 2)
    until(lambda: all(master.used("ann") == (4, 28, 4, 0) for master in masters))
    for master in masters:  # each has itself served only half of the limit
        until(lambda master=master: master.listed("keys")[1]["tokens_today"] == 32, 5)
        assert master.chat("M", key=ann).status_code == 429
    masters[0].revoke("ann").raise_for_status()
    until(lambda: statuses(ann) == {401}, 5)

    postgres.stop()
    until(lambda: all("usage is counted in memory" in master.log for master in masters))
    assert all(master.chat("M", key=bob).is_success for master in masters) and statuses(ann) == {401}
    assert masters[0].revoke("bob").status_code == 503 and len(masters[0].listed("keys")) == 4
    postgres.start()
    until(lambda: all(master.get("/router/v1/usage").is_success for master in masters))
    assert masters[0].used("bob") == (2, 14, 2, 0)


@pytest.mark.processes
def test_masters_share_declarations_and_keep_replicas_without_undoing_each_other(fleet, masters):
    one, two = masters
    for name, known in (("a", masters), ("b", masters), ("c", [two])):
        route = [master.settings["cluster"]["bind"] for master in known]
        fleet.router(name, "node", cluster={"master": route}).launch(models={"from_master": "any"})
    until(lambda: len(one.nodes()) == 2 and len(two.nodes()) == 3)
    two.apply("M", weights=fleet.weights("old"), replicas=2)
    kept = two.loaded_on("M")
    with steady(
        *(lambda _, m=m: content(m.chat("M", {"weights": True}, {"pause": 0.02})) for m in masters)
    ) as outcomes:
        version = one.apply("M", weights=fleet.weights("new"), replicas=2)["version"]
        until(lambda: {status["version"] for status in two.settled("M")["nodes"]} == {version})
    assert set(outcomes) == {"old.gguf", "new.gguf"} and set(two.ids().values()) == {"M"}
    assert [row["node_id"] for row in two.rows(kept=True)] == kept and len(kept) == 2

    one.stop(signal.SIGKILL)
    next(router for router in fleet.routers if router.name == kept[0]).stop(signal.SIGKILL)
    until(lambda: two.loaded_on("M") == sorted(set("abc") - {kept[0]}), 40)


def test_a_sqlite_store_is_carried_over_whole_and_never_silently_left(fleet, postgres):
    master = fleet.master()
    fleet.router("a", "node", {"chat": {}, "off": {}}).start(models={"from_master": "any"})
    master.row(public_id="off")
    key, url = master.add_key("ann"), {"store_url": postgres.url}
    master.apply("declared", weights=fleet.weights("d"), env={"TOKEN": "secret-of-a-model"})
    master.admin("disable", model="off").raise_for_status()
    fleet.node("b", {"chat": {"model_param": fleet.weights("other")}})
    master.record_of(master.chat("chat", key=key))
    ids, store = master.ids(), master.folder / "router-store"
    master.stop()
    master.start(cluster=url)
    until(lambda: master.ids() == ids)
    assert master.chat("off", key=key).status_code == 404 and master.used("ann") == (1, 7, 1, 0)
    assert master.declaration("declared") and not (store / "hostler.db").exists()
    master.stop()

    assert master.launch(cluster={"store_url": ""}).wait() == 1 and "has moved to PostgreSQL" in master.log
    (store / "hostler.db.moved").rename(store / "hostler.db")
    assert master.launch(cluster=url).wait() == 1 and "both " in master.log.splitlines()[-1]


def test_a_change_that_a_frozen_database_did_not_confirm_never_takes_effect_unseen(fleet, postgres):
    master = fleet.master(cluster={"store_url": postgres.url})
    fleet.node("a", {"M": {}})
    with postgres.frozen():
        replies = [
            fleet.later(master.admin, "disable", model="M"),
            fleet.later(master.admin, "keys", name="ann", allow="tools"),
        ]
        wait(replies)
    until(
        lambda: (
            master.admin("resume", node_id="a").is_success
            and master.admin("keys", name="bob", allow="tools").is_success
        )
    )
    took_effect = [
        master.row(public_id="M")["disabled"],
        "ann" in [row["name"] for row in master.listed("keys")],
    ]
    until(lambda: "key=bob" in master.log)
    for reply, action, is_saved in zip(
        replies, ("disable", "key_add caller=admin key=ann"), took_effect, strict=True
    ):
        is_unconfirmed = reply.result().json()["error"]["code"] == "change_unconfirmed"
        assert (f"action={action}" in master.log) == is_unconfirmed and (is_unconfirmed or not is_saved)


def test_a_master_works_through_pgbouncer(fleet, postgres, provided):
    with postgres.pooled(provided("PGBOUNCER", "PgBouncer's program")) as url:
        master = fleet.master(cluster={"store_url": url})
        fleet.node("a", {"M": {}})
        for number in range(12):  # The driver would prepare a statement at its fifth use.
            master.record_of(master.chat("M", key=master.add_key(f"key{number}")))
        assert master.used("key11") == (1, 7, 1, 0)
        master.stop()
    assert " ERROR " not in master.log


def test_the_url_may_name_several_hosts_and_options(fleet, postgres):
    postgres.query("CREATE SCHEMA staging")
    url = postgres.url.replace("@", f"@127.0.0.1:{free_port()},")
    url += "?target_session_attrs=read-write&options=-c%20search_path%3Dstaging"
    fleet.master(cluster={"store_url": url}).add_key("ann")
    schemas = postgres.query(
        "SELECT DISTINCT schemaname::text FROM pg_tables WHERE tablename LIKE 'hostler%'"
    )
    assert schemas == [("staging",)]


@pytest.mark.processes
def test_masters_share_what_is_learned_and_keep_lessons_through_an_outage(fleet, postgres, masters):
    fleet.node("a", {"M": fleet.with_tools()}, ranking={"learn": True})
    for master in masters:
        master.edit(ranking={"publish_every": "100ms"})
        master.admin("reload").raise_for_status()
    assert masters[0].search("M", "parrot") == []
    masters[1].call("M", "echo")
    until(lambda: all(master.search("M", "parrot") == ["echo"] for master in masters))
    postgres.stop()
    until(lambda: masters[0].get("/router/v1/learning").status_code == 503)
    masters[0].admin("tools/feedback", model="M", query="mynah", tools=["echo"]).raise_for_status()
    assert masters[1].search("M", "parrot") == ["echo"]
    postgres.start()
    until(lambda: masters[1].search("M", "mynah") == ["echo"])
    [row] = masters[1].listed("learning")
    assert row["lessons"] == sum(period["calls"] for period in row["periods"]) == 2
    masters[0].http.delete("/router/v1/learning/M", headers=bearer("admin")).raise_for_status()
    until(lambda: masters[1].search("M", "parrot") == [])


def test_a_chain_of_responses_goes_on_at_either_master_and_is_refused_while_the_store_is_down(
    fleet, postgres, masters
):
    def ask(master, previous):
        return master.post("/v1/responses", {"model": "M", "input": "Hi", "previous_response_id": previous})

    fleet.node("a", {"M.model.yaml": fleet.chat_only()})
    previous = None
    for master in masters * 5:
        master.row(public_id="M")
        previous = ask(master, previous).raise_for_status().json()["id"]
    assert len(fleet.chats()[-1]["messages"]) == 19
    postgres.stop()
    assert (ask(masters[0], None).status_code, ask(masters[0], previous).status_code) == (200, 503)
    postgres.start()


def test_the_bounds_on_stored_responses_hold(postgres, monkeypatch):
    engine = sql.create_engine(
        postgres.url.replace("://", "+psycopg://", 1), poolclass=sql.NullPool, client_encoding="utf8"
    )
    with engine.begin() as connection:
        create_responses(connection)
        check_bounds(connection, monkeypatch)


def test_examples_are_written_once_and_a_correction_reaches_the_other_masters_node(fleet, masters):
    own = {"Writer.model.yaml": fleet.ranking_model(), "shop.mcp.json": toolset(fleet.server(tools=TOOLS))}
    for name, master in zip("ab", masters, strict=True):
        cluster = {"master": master.settings["cluster"]["bind"]}
        fleet.router(name, "node", own, cluster=cluster, ranking={"examples_model": "Writer"}).start()
    first = masters[0]
    first.row(public_id="shop", node_id="a")
    until(lambda: first.search("shop", "orchard"))
    assert correct(masters[1], "apple", ["press cider"]).is_success
    assert until(lambda: first.search("shop", "cider")) == ["apple"] and written(fleet) == ["apple", "bean"]
    assert [(row["written"], row["corrected"]) for row in masters[1].listed("examples")] == [(1, 1)]
    assert masters[1].http.delete("/router/v1/examples/shop", headers=bearer("admin")).is_success
    until(lambda: first.search("shop", "orchard") and not first.search("shop", "cider"))
