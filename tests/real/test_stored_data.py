"""What users stored with a release opens whole. Each fixture in `tests/data/stored` was written by one."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from hostler_common.config.file import read_config
from hostler_master.store import usage
from hostler_master.store.store import Store
from tests.support.fleet import tool, toolset
from tests.support.processes import until

STORED = Path(__file__).parents[1] / "data/stored"
KEYS = json.loads((STORED / "keys.json").read_text())
TYPED_SECRET = "typed-in-a-declaration-5e1f"


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    return request.param


@pytest.fixture
def master_on(fleet, database, request):
    """Gives a master that has yet to start, on the store of a format."""

    def restore(name):
        script = (STORED / f"{name}.{database}.sql").read_text()
        if database == "postgresql":
            (postgres := request.getfixturevalue("postgres")).query(script)
            return fleet.router("master", "master", cluster={"store_url": postgres.url})
        master = fleet.router("master", "master")
        (master.folder / "router-store").mkdir()
        with closing(sqlite3.connect(master.folder / "router-store/hostler.db")) as connection:
            connection.executescript(script)
        return master

    return restore


def node_with_stored_state(fleet):
    """It has no hub, so its models can come only from its download cache."""
    models = {"own": {"model_param": "hf:acme/own:Q8_0"}}
    node = fleet.router("c", "node", models, env={"HF_ENDPOINT": "http://127.0.0.1:9"})
    shutil.copytree(STORED / "node", node.folder / "router-store")
    return node.start(models={"from_master": "any"})


@pytest.mark.parametrize("name", ["ledger-only", "six-steps"])
def test_a_store_keeps_its_ids_and_what_was_disabled_or_drained(fleet, master_on, name):
    master = master_on(name).start()
    fleet.node("a", {"twin": {"contextsize": 1}})  # in a new store, the first to join would be `twin`
    fleet.node("b", {"twin": {}, "off": {}})
    fleet.router("drained", "node").start()
    assert master.ids() == {"a/twin": "twin-2", "b/twin": "twin"}
    assert master.rows(public_id="off", disabled=True)
    until(lambda: master.nodes(node_id="drained", state="drained"))


def test_a_store_keeps_its_keys_declarations_and_learning(fleet, master_on, database):
    master = master_on("six-steps").start(ranking={"learn": True})
    dev = toolset(fleet.server(tools=[tool("apple"), tool("bean")]))
    fleet.node("b", {"twin": {}, "dev.mcp.json": dev})
    node_with_stored_state(fleet)
    ann, bob = KEYS[database].values()
    assert [master.chat(model, key=ann).status_code for model in ("twin", "own")] == [200, 404]
    assert master.chat("twin", key=bob).status_code == 401
    assert master.search("dev", "orchard") == ["apple"]
    declared, cloud = master.settled("declared"), master.settled("cloud")
    assert (declared["version"], declared["document"]["context"]) == ("c4b01941c0e6", 512)
    # A version is a digest of the whole document, so the same one again shows that the key was kept.
    again = master.declare(
        "cloud", engine="external", url="http://127.0.0.1:9/v1", api_key=TYPED_SECRET, nodes=["c"]
    )
    assert again.json()["version"] == cloud["version"] and master.chat("declared").is_success


def test_a_secret_that_was_stored_as_typed_is_gone_from_every_file(fleet, master_on, database, request):
    master, node = master_on("six-steps").start(), node_with_stored_state(fleet)
    files = [file for router in (master, node) for file in (router.folder / "router-store").rglob("*")]
    if database == "postgresql":
        postgres = request.getfixturevalue("postgres")
        postgres.query("CHECKPOINT")
        query = "SELECT current_setting('data_directory'), pg_relation_filepath('hostler_declarations')"
        files.append(Path(*postgres.query(query)[0]))
    stored = b"".join(file.read_bytes() for file in files if file.is_file())
    assert b"cloud" in stored and TYPED_SECRET.encode() not in stored


def test_a_store_keeps_its_usage(master_on):
    """No master is started, as it would drop usage of this age some day."""
    (master := master_on("six-steps")).write_config()
    query = usage.UsageQuery(["model"], 0, "ann", "")
    with closing(Store(read_config(master.config).require_config())) as store:
        totals = {}
        store.transact(lambda connection: usage.add_to_totals(connection, usage.HOURS >= 0, query, totals))
        assert "ann" in store.transact(lambda connection: usage.read_activity(connection, 0, 0)).last_uses
    assert totals == {("dev",): (1, 0, 0, 1), ("twin",): (1, 7, 2, 0)}


def test_a_ledger_is_found_although_its_release_ignored_the_schema_in_the_url(fleet, postgres):
    postgres.query((STORED / "ledger-only.postgresql.sql").read_text() + "CREATE SCHEMA ours")
    master = fleet.master(cluster={"store_url": f"{postgres.url}?options=-c%20search_path%3Dours"})
    fleet.node("b", {"off": {}})
    master.row(public_id="off", disabled=True)
    master.admin("enable", model="off").raise_for_status()
    master.stop()
    master.start().row(public_id="off", available=True)


def test_a_node_serves_from_its_saved_state_and_download_cache(fleet):
    master = fleet.master()
    node_with_stored_state(fleet)
    for model, file in (("declared", "m-Q8_0.gguf"), ("own", "own-Q8_0.gguf")):
        reply = until(lambda model=model: master.chat(model, {"weights": True}).json().get("choices"))
        assert reply[0]["message"]["content"] == file
    master.row(local_id="cloud")
