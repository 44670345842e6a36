from hypothesis import given
from hypothesis import strategies as st

from hostler_common import route_pb2
from hostler_master.fleet.pool import Lease
from hostler_master.fleet.registry import LONG_GONE_SECONDS, Registry
from hostler_master.fleet.replicas import Member


def snapshot(state="ready", identity="i"):
    return route_pb2.Snapshot(models=[route_pb2.Model(local_id="M", identity=identity, state=state)])


def joined(registry, name):
    member = Member(name, "instance", "1", "here", snapshot())
    registry.join(member)
    return member


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["acquire", "release", "again", "report", "edit", "rejoin"]), st.integers(0, 9)
        )
    )
)
def test_lease_counts_never_drift_whatever_the_nodes_report(steps):
    registry = Registry(lambda: 0)
    members = [joined(registry, name) for name in "ab"]
    held, ended = [], []
    for step, pick in steps:
        member = registry.members["ab"[pick % 2]]
        if step == "acquire":
            pool = list(registry.pools.values())[pick % len(registry.pools)]
            held.append(Lease(pool.choose(0), pool))
        elif step == "release" and held:
            ended.append(held.pop(pick % len(held)))
            ended[-1].release()
        elif step == "again" and ended:  # a cancel that races the reply's end
            ended[pick % len(ended)].release()
        elif step == "report":
            member.heartbeat = route_pb2.Heartbeat(active={"M": pick})
            registry.update(members[pick % len(members)], snapshot("stopped"))
        elif step == "edit":
            registry.update(member, snapshot(identity=str(pick)))
        elif step == "rejoin":
            members.append(joined(registry, member.node_id))
        assert sum(member.leases for member in members) == len(held)
        for lease in held + ended:
            assert lease.replica.leases == lease.replica.busy == sum(x.replica is lease.replica for x in held)


def test_long_departed_nodes_drop_out():
    now = [0]
    registry = Registry(lambda: now[0])
    registry.leave(joined(registry, "gone"))
    joined(registry, "here")
    assert registry.drop_long_gone() == []
    now[0] = LONG_GONE_SECONDS + 1
    assert registry.drop_long_gone() == ["gone"] and list(registry.members) == ["here"]


def test_an_overloaded_replica_loses_its_conversation():
    registry = Registry(lambda: 0)
    for name in "ab":
        joined(registry, name)
    pool = registry.pools["M", "i"]
    chosen = [Lease(pool.choose(0, conversation=1), pool).replica for _ in range(3)]
    assert chosen[0] is chosen[1] is not chosen[2]
