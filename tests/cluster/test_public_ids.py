import shutil
import signal

import pytest

from tests.support.processes import hostler, until
from tests.support.router import KEYS, content


def await_ids(master, expected):
    until(lambda: master.ids() == expected)


def test_a_node_that_sorts_first_does_not_take_the_bare_id(fleet):
    master = fleet.master()
    fleet.node("z", {"M": {}})
    fleet.node("a", {"M": {"model_param": fleet.weights("other")}})
    assert master.ids() == {"z/M": "M", "a/M": "M-2"}
    assert [content(master.chat(model)) for model in ("M", "M-2")] == ["z", "a"]


def test_replicas_on_unlike_hosts_are_one_model_before_and_after_a_load(fleet):
    master = fleet.master()
    copy = shutil.copy(fleet.home / "weights.gguf", fleet.home / "elsewhere.gguf")
    fleet.node("a", {"M": {"threads": 2, "gpulayers": 0}})
    fleet.node("b", {"M": {"model_param": str(copy), "threads": 8, "port": 1, "router_ttl": 600}})
    assert master.ids() == {"a/M": "M", "b/M": "M"}
    content(master.chat("M"))
    assert master.ids() == {"a/M": "M", "b/M": "M"}


def test_a_suffix_never_collides_with_a_real_stem(fleet):
    master = fleet.master()
    fleet.node("a", {"M": {}, "M-2": {}})
    late = fleet.node("b", {"M": {"contextsize": 2}})
    late.write_model("M-3")
    await_ids(master, {"a/M": "M", "a/M-2": "M-2", "b/M": "M-3", "b/M-3": "M-3-2"})


def test_different_tools_make_different_models_and_only_the_field_is_named(fleet):
    master = fleet.master()
    for node in "ab":
        definition = {"command": "/bin/true", "args": [f"/secret/path/{node}"]}
        fleet.node(node, {"M": fleet.with_tools({"name": "S", "definition": definition})})
    assert [row["differs"] for row in master.rows()] == [{"M-2": ["mcp_servers"]}, {"M": ["mcp_servers"]}]
    assert "secret" not in str(master.rows())


@pytest.mark.processes
def test_an_id_outlives_its_replicas_and_the_master_until_it_is_forgotten(fleet):
    fleet.shorten(rejoin=1)
    master = fleet.master()
    first = fleet.node("a", {"M": {}})
    fleet.node("b", {"M": {"model_param": fleet.weights("other")}})
    assert master.admin("forget", model="M").status_code == 409
    first.stop(signal.SIGKILL)
    master.stop(signal.SIGKILL)
    master.start()
    await_ids(master, {"b/M": "M-2"})
    reply = master.chat("M")
    assert reply.status_code == 503 and "hostler forget M" in reply.text and reply.headers["retry-after"]
    assert master.mcp("M", "tools/list").status_code == 503
    assert master.admin("forget", model="M").json() == {"ok": True, "handed_to": "M-2"}
    assert [content(master.chat(model)) for model in ("M", "M-2")] == ["b", "b"]


def test_editing_a_model_node_by_node_keeps_its_id_and_leaves_an_alias(fleet):
    master = fleet.master()
    nodes = [fleet.node(name, {"M": {}}) for name in "ab"]
    edited = {"model_param": fleet.weights("newer")}
    nodes[0].write_model("M", edited)
    await_ids(master, {"a/M": "M-2", "b/M": "M"})
    nodes[1].write_model("M", edited)
    await_ids(master, {"a/M": "M", "b/M": "M"})
    assert master.row(node_id="a")["aliases"] == ["M-2"] and master.chat("M-2").json()["model"] == "M-2"


def test_a_disabled_model_is_404_across_restarts(fleet):
    router = fleet.standalone({"M": fleet.with_tools()})
    router.admin("disable", model="M")
    router.stop()
    router.start()
    assert [router.chat("M").status_code, router.mcp("M", "ping").status_code] == [404, 404]
    assert router.get("/v1/models", "inference").json()["data"] == []
    router.admin("enable", model="M")
    assert content(router.chat("M")) == "solo"


@pytest.mark.processes
@pytest.mark.parametrize("a_is", ["drained", "killed"])
def test_an_edit_of_the_last_replica_that_takes_requests_keeps_the_id_serving(fleet, a_is):
    master = fleet.master()
    a, b = (fleet.node(name, {"M": {}}) for name in "ab")
    if a_is == "drained":
        master.admin("drain", node_id="a")
    else:
        a.stop(signal.SIGKILL)
        until(lambda: master.nodes(state="down"))
    b.write_model("M", {"model_param": fleet.weights("newer")})
    master.row(node_id="a", public_id="M-2")
    assert content(master.chat("M", {"weights": True})) == "newer.gguf"


def test_a_node_refused_for_its_token_shows_in_the_log_in_status_and_to_clients(fleet):
    master, node = fleet.cluster({"M": {}})
    node.stop()
    node.launch(cluster={"token": "another-token-5e1f"})

    def refused():
        return master.get("/router/v1/nodes").json()["refused"]

    (row,) = until(lambda: [row for row in refused() if row["attempts"] >= 4])
    assert (row["node_id"], row["address"]) == ("a", "127.0.0.1") and "cluster.token differs" in row["reason"]
    assert "a at 127.0.0.1 is refused: cluster.token" in hostler("status", "--config", master.config).stdout
    assert master.log.count("refused node a at 127.0.0.1") == 1 and "another-token" not in master.log
    reply = master.chat("M")
    assert reply.status_code == 503 and "cluster.token differs" in reply.text and "forget" not in reply.text
    node.stop()
    node.start(cluster={"token": KEYS["cluster"]})
    until(lambda: not refused())
