from contextlib import suppress

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from hostler_common.errors import Conflict, NotFound
from hostler_master.store.ledger import ClusterView, Ledger, Offer
from hostler_master.store.public_ids import forget, reconcile

OLD, TUNED, OTHER = Offer("old", "weights"), Offer("tuned", "weights"), Offer("other", "other weights")


def owners(ledger):
    return {public_id: record.key for record in ledger.entries for public_id in record.ids}


def view_of(step, **options):
    return ClusterView({node: {"M": offer} for node, offer in step.items()}, **options)


def after(*steps, settled=True):
    """Who owns each ID once the cluster has passed through these states, each a model `M` by node."""
    ledger = Ledger()
    for step in steps:
        reconcile(ledger, view_of(step, settled=settled))
    return {public_id: identity for public_id, (_, identity) in owners(ledger).items()}


def test_an_edit_on_all_nodes_at_once_keeps_the_id():
    assert after({"a": OLD, "b": OLD}, {"a": OTHER, "b": OTHER}) == {"M": "other"}


@pytest.mark.parametrize("a_is", ["drained", "stopping", "down"])
def test_an_edit_of_the_last_replica_that_takes_requests_carries_the_id(a_is):
    ledger = Ledger(drained=["a"] if a_is == "drained" else [])
    reconcile(ledger, view_of({"a": OLD, "b": OLD}))
    edited = {"b": OTHER} if a_is == "down" else {"a": OLD, "b": OTHER}
    reconcile(ledger, view_of(edited, stopping=["a"] if a_is == "stopping" else []))
    assert owners(ledger) == {"M": ("M", "other"), "M-2": ("M", "old")}
    reconcile(ledger, view_of({"a": OTHER, "b": OTHER}))
    assert owners(ledger) == {"M": ("M", "other"), "M-2": ("M", "other")}


def test_a_crash_after_an_earlier_edit_moves_nothing():
    steps = {"a": OLD, "b": OLD}, {"a": OLD, "b": OTHER}, {"b": OTHER}
    assert after(*steps) == {"M": "old", "M-2": "other"}


def test_an_edit_of_a_drained_replica_moves_nothing_while_the_other_is_down():
    ledger = Ledger(drained=["b"])
    for step in ({"a": OLD, "b": OLD}, {"b": OLD}, {"b": OTHER}):
        reconcile(ledger, view_of(step))
    assert owners(ledger)["M"] == ("M", "old")


@pytest.mark.parametrize("step", [{"b": OTHER}, {"b": OLD, "new": TUNED}, {"new": TUNED}])
def test_a_replica_that_only_another_master_reaches_keeps_its_id(step):
    ledger = Ledger()
    reconcile(ledger, view_of({"a": OLD, "b": OLD}))
    reconcile(ledger, view_of(step, elsewhere=["a"]))
    assert owners(ledger)["M"] == ("M", "old")


@pytest.mark.parametrize(("later", "owner"), [({"a": OLD, "b": OTHER}, "old"), ({"b": OTHER}, "other")])
def test_an_edit_found_just_after_a_start_waits_to_see_whether_it_was_the_last(later, owner):
    ledger = Ledger()
    reconcile(ledger, view_of({"a": OLD, "b": OLD}))
    reconcile(ledger, view_of({"b": OTHER}, settled=False))
    reconcile(ledger, view_of(later))
    assert owners(ledger)["M"] == ("M", owner)


def test_a_never_seen_model_with_the_same_weights_inherits_an_id_whose_replicas_are_gone():
    assert after({"a": OLD}, {}, {"new": TUNED}) == {"M": "tuned"}


def test_other_weights_or_a_model_seen_before_inherit_nothing():
    assert after({"a": OLD}, {}, {"new": OTHER}) == {"M": "old", "M-2": "other"}
    assert after({"a": OLD}, {"a": OLD, "b": TUNED}, {"b": TUNED}) == {"M": "old", "M-2": "tuned"}


def test_a_master_that_has_just_started_waits_for_the_old_replicas():
    assert after({"a": OLD}, {"b": TUNED}, {"a": OLD, "b": TUNED}, settled=False) == {
        "M": "old",
        "M-2": "tuned",
    }


nodes, stems = st.sampled_from("abc"), st.sampled_from(["M", "M-2"])


class Assignment(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger()
        self.files = {node: {} for node in "abc"}
        self.reported = {}  # the files of each node when it was last up
        self.up, self.seen = set(), set()
        self.ever_held = {}

    @rule(node=nodes, stem=stems, offer=st.sampled_from([OLD, TUNED, OTHER, None]))
    def edit(self, node, stem, offer):
        self.files[node] = {name: o for name, o in {**self.files[node], stem: offer}.items() if o}
        self.review()

    @rule(node=nodes)
    def join_or_leave(self, node):
        self.up ^= {node}
        self.review()

    @rule()
    def restart_the_master(self):
        self.ledger = msgspec.json.decode(msgspec.json.encode(self.ledger), type=Ledger)
        before = owners(self.ledger)
        reconcile(self.ledger, ClusterView({}, settled=False))
        self.review()
        assert owners(self.ledger) == before

    @rule(public_id=st.sampled_from(["M", "M-2", "M-3"]))
    def operator_forgets(self, public_id):
        before = owners(self.ledger)
        with suppress(NotFound, Conflict):
            forget(self.ledger, public_id, self.view())
            assert owners(self.ledger).get(public_id) != before[public_id]
        kept = {name: key for name, key in before.items() if key != before.get(public_id)}
        assert owners(self.ledger).items() >= kept.items()
        self.review()

    def view(self):
        return ClusterView({node: self.files[node] for node in self.up})

    def holders(self, key, among):
        return {
            node for node in among if (offer := self.reported[node].get(key[0])) and offer.identity == key[1]
        }

    def review(self):
        before = owners(self.ledger)
        held_before = {key: self.holders(key, self.up & self.reported.keys()) for key in before.values()}
        self.reported |= self.view().offers
        reconcile(self.ledger, self.view())
        now = owners(self.ledger)
        offered = {(stem, offer.identity) for node in self.up for stem, offer in self.files[node].items()}
        assert offered <= set(now.values()), "every running model has an ID"
        assert len(now) == sum(len(record.ids) for record in self.ledger.entries), "no ID is shared"
        for public_id, old in before.items():
            if (new := now[public_id]) != old:
                assert new[0] == old[0] and old not in offered, "an ID left a running model"
                inherited = new not in self.seen and {old[1], new[1]} == {"old", "tuned"}
                former = self.ever_held[old]
                edited = self.holders(new, former) and not self.holders(old, former)
                was_the_last = self.holders(new, held_before[old])
                assert inherited or edited or was_the_last, f"{public_id} moved against the rules"
        self.ever_held = {key: held for key, held in self.ever_held.items() if key in now.values()}
        for key in offered:
            self.ever_held[key] = self.ever_held.get(key, set()) | self.holders(key, self.up)
        self.seen |= offered


TestAssignment = Assignment.TestCase
TestAssignment.settings = settings(max_examples=150)
