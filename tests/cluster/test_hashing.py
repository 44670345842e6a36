"""Files that differ only where no sample looks, on real nodes."""

import os

from hostler_common.sizes import MB
from tests.support.processes import until
from tests.support.relay import Relay
from tests.support.router import content

UNSAMPLED = 1_768_622  # where SmolLM2 has its chat template


def weights(fleet, name, mark=b"\0"):
    with (file := fleet.home / f"{name}.gguf").open("wb") as handle:
        handle.truncate(8 * MB)
    patch(file, mark)
    return {"M": {"model_param": str(file)}}


def patch(file, mark):
    """Changes one byte, and keeps the file's size and its time."""
    before = file.stat()
    with file.open("r+b") as handle:
        handle.seek(UNSAMPLED)
        handle.write(mark)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_replica_waits_for_the_hashes_and_one_that_differs_is_another_model(fleet):
    master = fleet.master()
    marks = {"b": b"\0", "a": b"\0", "c": b"\1"}
    nodes = [fleet.node(name, weights(fleet, name, mark)) for name, mark in marks.items()]
    until(lambda: len(master.rows(public_id="M")) == 3)
    assert (
        master.ids() == {"b/M": "M"}
        and "once the nodes have hashed" in master.row(node_id="c")["warnings"][0]
    )
    assert {content(master.chat("M", messages=[{"content": str(number)}])) for number in range(4)} == {"b"}
    assert master.admin("load", model="M", node_id="a").status_code == 503
    fleet.shorten(file_settle=0)
    for node in nodes:
        node.stop()
        node.timings = fleet.timings
        node.start()
    until(lambda: len(master.ids()) == 3)
    assert master.ids()["a/M"] == master.ids()["b/M"] != master.ids()["c/M"]


def test_a_hash_outlasts_a_restart_and_only_a_real_change_restarts_the_backend(fleet):
    fleet.shorten(file_settle=0)
    master, node = fleet.cluster(weights(fleet, "a"))
    until(lambda: list(node.folder.rglob("hashes.json")))
    node.stop()
    node.start()
    fleet.node("b", weights(fleet, "b"))
    until(lambda: master.ids() == {"a/M": "M", "b/M": "M"})
    master.admin("load", model="M", node_id="a").raise_for_status()
    assert node.log.count("a.gguf (8 MB)") == 1

    (fleet.home / "a.gguf").touch()
    until(lambda: node.log.count("a.gguf (8 MB)") == 2 and master.rows(node_id="a", available=True))
    assert master.row(node_id="a", public_id="M")["loaded"]
    patch(fleet.home / "a.gguf", b"\1")
    assert master.row(public_id="M-2", loaded=False)["differs"] == {"M": ["file_contents"]}


def test_a_flag_on_one_node_is_named_as_the_difference(fleet):
    master = fleet.master()
    fleet.node("a", {"M": {}})
    fleet.node("b", {"M": {"router_extra_args": ["--pooling", "cls", "-t", "2"]}})
    assert master.row(public_id="M-2")["differs"] == {"M": ["--pooling"]}


def test_an_edited_replica_answers_nothing_under_its_old_id_while_its_report_is_delayed(fleet):
    master, other = fleet.master(), {"router_extra_args": ["--chat-template", "chatml"]}
    with Relay(master.settings["cluster"]["bind"]) as relay:
        node = fleet.node("a", {"M": {}}, cluster={"master": relay.address})
        content(master.chat("M"))
        with relay.stalled(0):  # Reports use a node's first connection.
            node.write_model("M", other)
            until(lambda: not fleet.survivors())
            assert master.chat("M").status_code == 503 and fleet.loads() == ["M"]


def test_a_declared_model_is_not_served_by_a_node_whose_copy_differs(fleet):
    master, takes_any = fleet.master(), {"from_master": "any"}
    for name, extra_args in (("a", ["--chat-template", "chatml"]), ("b", []), ("c", ["-t", "2"])):
        node = fleet.router(name, "node", llama={"extra_args": extra_args})
        node.start(models=takes_any)
    until(lambda: len(master.nodes(state="up")) == 3)
    master.declare("M", weights=fleet.weights("weights")).raise_for_status()
    until(lambda: len(master.rows(public_id="M")) == 3)
    assert master.ids() == {"b/M": "M", "c/M": "M"} and "differ" in master.row(node_id="a")["warnings"][0]
    master.admin("drain", node_id="b")
    assert content(master.chat("M")) == "c"
