"""Where the tool calls of models that share toolsets go."""

import asyncio

from hostler_common.config.timings import Timings
from hostler_common.rpc import route_pb2
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.routing.job import Job
from hostler_master.routing.record import RequestRecord
from hostler_master.routing.shared_homes import plan_homes
from tests.support.embedded import embedded_master

USES = {"dev": ["dev"], "ops": ["ops"], "A": ["dev"], "B": ["dev", "ops"], "C": ["ops"], "solo": ["solo"]}


def node(node_id, names, *, is_faulty=False):
    models = [
        route_pb2.Model(
            local_id=name,
            identity="i",
            mcp=True,
            toolsets=USES[name],
            toolset_digest="d" if name.islower() else "",
            tool_errors={"S": "is missing"} if is_faulty else {},
        )
        for name in names.split()
    ]
    return NodeConnection(node_id, "", "", "", route_pb2.Snapshot(models=models))


def plan(asked, nodes, homes=None, faulty=()):
    registry = Registry(lambda: 0, Timings())
    for node_id, names in nodes.items():
        registry.join(node(node_id, names, is_faulty=node_id in faulty))
    group = registry.toolset_groups[asked, "i"]
    homes = {key: (homes or {}).get(key[0], "") for key in group.members}
    anywhere = {key: set(pool.replicas) for key, pool in group.members.items()}
    moves = plan_homes((asked, "i"), group, homes, anywhere)
    return {name: node_id for (name, _), node_id in moves.items()}


def test_models_joined_through_another_go_to_the_node_that_has_them_all():
    nodes = {"x": "dev A solo", "y": "dev ops A B C solo", "z": "ops C"}
    assert plan("A", nodes) == dict.fromkeys(["dev", "ops", "A", "B", "C"], "y")


def test_a_newcomer_joins_the_state_that_there_is():
    for home, other in ("xy", "yx"):
        assert plan("A", dict.fromkeys("xy", "dev A"), {"dev": home, "A": other}) == {"A": home}


def test_a_first_home_avoids_a_node_whose_servers_cannot_start():
    for faulty, healthy in ("xy", "yx"):
        assert plan("dev", dict.fromkeys("xy", "dev"), faulty=[faulty]) == {"dev": healthy}


def test_where_no_node_has_them_all_a_model_follows_its_toolset_and_moves_no_other():
    nodes = {"x": "dev A", "y": "dev ops B", "z": "dev A ops C"}
    assert plan("A", nodes, {"dev": "x"}) == {"A": "x"}
    assert plan("B", nodes, {"dev": "x", "A": "x"}) == {"B": "y", "ops": "y"}
    assert plan("B", nodes, {"dev": "x", "A": "x", "B": "y", "ops": "y"}) == {}


async def test_a_restarted_master_moves_no_toolset_from_a_node_that_has_yet_to_rejoin(tmp_path):
    async def home_of(master, name):
        job = Job(RequestRecord("", "", "", 0), route_pb2.Request(call_tool={}, public_id=name))
        return (await master.picker.place(job))[1].node.node_id

    for node_id, names, asked in (("x", "dev", "dev"), ("y", "dev A", "A")):
        async with embedded_master(tmp_path) as master:
            master.registry.join(node(node_id, names))
            await master.ledger_cache.caught_up()
            assert await home_of(master, asked) == node_id and master.ledger_cache.by_id["dev"].home == "x"


async def test_a_load_just_after_a_restart_waits_for_the_tool_home_to_rejoin(tmp_path):
    async with embedded_master(tmp_path) as master:
        await master.join("home", weights="")
        assert await master.place("load") == "home"
    async with embedded_master(tmp_path) as master:
        await master.join("other", weights="")
        load = asyncio.create_task(master.place("load"))
        await master.ledger_cache.change(
            lambda ledger: None
        )  # the load is placed meanwhile, if it does not wait
        await master.join("home", weights="")
        assert await load == "home"
