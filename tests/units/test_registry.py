import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.config.timings import Timings
from hostler_common.rpc import route_pb2
from hostler_master.fleet.peer_masters import LONG_GONE_SECONDS
from hostler_master.fleet.pool import SPILL_AFTER_SECONDS, Lease
from hostler_master.fleet.refused import RefusedNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection


def snapshot(state="ready", identity="i", fits=True, slots=1):
    model = route_pb2.Model(local_id="M", identity=identity, state=state, fits=fits, slots=slots)
    return route_pb2.Snapshot(models=[model])


def joined(registry, name, **report):
    node = NodeConnection(name, "instance", "1", "here", snapshot(**report))
    registry.join(node)
    return node


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["acquire", "release", "again", "report", "edit", "rejoin"]), st.integers(0, 9)
        )
    )
)
def test_lease_counts_never_drift_whatever_the_nodes_report(steps):
    registry = Registry(lambda: 0, Timings())
    nodes = [joined(registry, name) for name in "ab"]
    held, ended = [], []
    for step, pick in steps:
        node = registry.nodes["ab"[pick % 2]]
        if step == "acquire":
            pool = list(registry.pools.values())[pick % len(registry.pools)]
            held.append(Lease(pool.choose(0, bool), pool))
        elif step == "release" and held:
            ended.append(held.pop(pick % len(held)))
            ended[-1].release()
        elif step == "again" and ended:  # a cancel that races the reply's end
            ended[pick % len(ended)].release()
        elif step == "report":
            node.heartbeat = route_pb2.Heartbeat(active={"M": pick})
            registry.update(nodes[pick % len(nodes)], snapshot("stopped"))
        elif step == "edit":
            registry.update(node, snapshot(identity=str(pick)))
        elif step == "rejoin":
            nodes.append(joined(registry, node.node_id))
        assert sum(node.leases for node in nodes) == len(held)
        for lease in held + ended:
            assert lease.replica.leases == lease.replica.busy == sum(x.replica is lease.replica for x in held)


def test_long_departed_nodes_drop_out():
    now = [0]
    registry = Registry(lambda: now[0], Timings())
    registry.leave(joined(registry, "gone"))
    joined(registry, "here")
    assert registry.drop_long_gone() == []
    now[0] = LONG_GONE_SECONDS + 1
    assert registry.drop_long_gone() == ["gone"] and list(registry.nodes) == ["here"]


def saturated():
    """A registry and a pool whose one loaded replica has been full since the time 0."""
    registry = Registry(lambda: 0, Timings())
    joined(registry, "full")
    pool = registry.pools["M", "i"]
    Lease(pool.choose(0, bool), pool)
    return registry, pool


def chosen_nodes(pool, *times):
    return [Lease(pool.choose(now, bool), pool).replica.node.node_id for now in times]


def test_only_lasting_saturation_spills_and_only_one_replica_loads_at_a_time():
    registry, pool = saturated()
    for name in "ab":
        joined(registry, name, state="stopped")
    assert chosen_nodes(pool, 0, SPILL_AFTER_SECONDS - 0.1, SPILL_AFTER_SECONDS) == ["full", "full", "a"]
    assert "b" not in chosen_nodes(pool, *range(10, 100, 10))
    registry.update(registry.nodes["a"], snapshot("ready"))
    assert chosen_nodes(pool, 100) == ["b"]


@pytest.mark.parametrize(
    ("fits", "other_requests", "expected"), [(False, 1, "full"), (False, 0, "cold"), (True, 1, "cold")]
)
def test_a_spill_never_evicts_on_a_node_that_is_serving(fits, other_requests, expected):
    registry, pool = saturated()
    joined(registry, "cold", state="stopped", fits=fits).leases = other_requests
    assert chosen_nodes(pool, 0, SPILL_AFTER_SECONDS) == ["full", expected]


def test_a_guess_at_the_slots_is_worth_no_eviction():
    registry = Registry(lambda: 0, Timings())
    joined(registry, "full", slots=0)
    pool = registry.pools["M", "i"]
    chosen_nodes(pool, *[0] * 20)
    joined(registry, "cold", state="stopped", fits=False)
    assert chosen_nodes(pool, 0, SPILL_AFTER_SECONDS) == ["full", "full"]


def test_refused_nodes_cost_few_log_lines_and_bounded_memory():
    now = [0]
    refused = RefusedNodes(lambda: now[0])

    def lines(names):
        return sum(bool(refused.add("here", route_pb2.Hello(node_id=name), "no")) for name in names)

    assert lines("a" * 50) == 1
    assert lines(map(str, range(1000))) == 9 and len(refused.recent()) == 100
    now[0] = 61
    assert not refused.recent() and lines("aa") == 1
    assert refused.add("there", route_pb2.Hello(node_id="forged\nline"), "no").node_id == ""
