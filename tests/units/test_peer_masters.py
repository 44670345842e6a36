"""Masters that share a store, and that do not reach the same nodes."""

import pytest

from hostler_common.config.timings import Timings
from hostler_common.rpc import route_pb2
from hostler_master.fleet.peer_masters import DEAD_MASTER_SECONDS, LONG_GONE_SECONDS, PeerMasters
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.replicas import NodeConnection
from hostler_master.store.heartbeats import MasterHeartbeat
from hostler_master.store.ledger import Ledger
from hostler_master.store.public_ids import reconcile


class TwoMasters:
    """Node a reaches both, and node b only the first."""

    def __init__(self):
        self.now, self.ledger = 0, Ledger()
        self.registries = [Registry(lambda: self.now, Timings()) for _ in range(2)]
        snapshot = route_pb2.Snapshot(models=[route_pb2.Model(local_id="M", identity="i", weights="w")])
        for registry, names in zip(self.registries, ("ab", "a"), strict=True):
            for name in names:
                registry.join(NodeConnection(name, "", "", "", snapshot))

    def holders_after_each_turn(self, *, with_heartbeats=True):
        holders = []
        for registry, other in (self.registries, self.registries[::-1]) * 3:
            self.now += 1
            if with_heartbeats:
                registry.peers.apply_heartbeats(
                    [MasterHeartbeat("other", self.now, other.connected())], self.now
                )
            registry.peers.follow(self.ledger, self.now)
            reconcile(self.ledger, registry.view())
            registry.peers.follow(self.ledger, self.now)
            holders.append("".join(self.ledger.find("M").holders))
        return holders


def test_masters_do_not_undo_each_others_writes():
    masters = TwoMasters()
    masters.holders_after_each_turn()
    masters.now += 2 * LONG_GONE_SECONDS
    assert masters.holders_after_each_turn() == ["ab"] * 6


def test_beside_a_release_that_lists_no_nodes_a_write_is_undone_once_an_hour_at_most():
    masters = TwoMasters()
    masters.holders_after_each_turn(with_heartbeats=False)
    masters.now += 2 * LONG_GONE_SECONDS
    assert masters.holders_after_each_turn(with_heartbeats=False) == ["ab", "a", "ab", "ab", "ab", "ab"]


def test_a_node_that_no_master_has_had_for_an_hour_is_forgotten():
    masters = TwoMasters()
    masters.holders_after_each_turn()
    masters.registries[0].leave(masters.registries[0].nodes["b"])
    assert masters.holders_after_each_turn() == ["ab"] * 6
    masters.now += LONG_GONE_SECONDS
    assert masters.holders_after_each_turn() == ["a"] * 6


@pytest.mark.parametrize(("beat", "elsewhere", "dead"), [(2, {"b": False}, []), (1, {}, ["other"])])
def test_a_master_whose_beat_has_stopped_vouches_for_no_node(beat, elsewhere, dead):
    peers = PeerMasters()
    peers.apply_heartbeats([MasterHeartbeat("other", 1, {"b": False})], 0)
    peers.apply_heartbeats([MasterHeartbeat("other", beat, {"b": False})], DEAD_MASTER_SECONDS)
    assert (peers.elsewhere, peers.dead_masters) == (elsewhere, dead)
