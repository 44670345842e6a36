"""Which replicas take a model's requests while, and after, their files are hashed."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_master.store.ledger import ClusterView, Ledger, LedgerEntry, Offer
from hostler_master.store.matching import routing_identity
from hostler_master.store.public_ids import reconcile

X, Y, HASHING = (Offer("sample", "weights", "flags", contents) for contents in ("x", "y", None))
OTHER_FLAGS = Offer("sample", "weights", "other flags", None)
NEW, NEW_HASHING = (Offer("new", "new weights", "flags", contents) for contents in ("z", None))


def served(*steps, ledger=None, **options):
    """The nodes that take each ID's requests after these states, each a model `M` by node."""
    ledger = ledger or Ledger()
    for step in steps:
        reconcile(ledger, ClusterView({node: {"M": offer} for node, offer in step.items()}, **options))
    pools = {node: routing_identity(node, offer, ledger.entries) for node, offer in sorted(steps[-1].items())}
    return {
        public_id: "".join(node for node, identity in pools.items() if identity == entry.identity)
        for entry in ledger.entries
        for public_id in entry.ids
    }


def stored(*holders):
    """A ledger as it was before whole files were hashed."""
    return Ledger([LedgerEntry("M", "sample", "weights", ["M"], list(holders))])


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([{"a": HASHING}], {"M": "a"}),
        ([{"b": HASHING}, {"a": HASHING, "b": HASHING}], {"M": "b"}),
        ([{"b": HASHING}, {"a": Y, "b": HASHING}], {"M": "b"}),
        ([{"b": HASHING}, {"a": Y, "b": HASHING}, {"a": Y, "b": X}], {"M": "b", "M-2": "a"}),
        ([{"a": X}, {"a": X, "b": HASHING}], {"M": "a"}),
        ([{"a": X}, {"a": X, "b": HASHING}, {"a": X, "b": X}], {"M": "ab"}),
        ([{"a": X}, {"a": X, "b": HASHING}, {"b": HASHING}], {"M": "b"}),
        ([{"a": X}, {"a": X, "b": OTHER_FLAGS}], {"M": "a", "M-2": "b"}),
    ],
)
def test_a_lone_replica_never_waits_and_two_serve_together_only_once_they_are_known_to_match(steps, expected):
    assert served(*steps) == expected


def test_other_bytes_do_not_take_the_id_of_a_replica_that_is_down():
    assert served({"a": X}, {"b": Y}) == served({"a": X}, {"b": HASHING}, {"b": Y}) == {"M": "", "M-2": "b"}
    assert served({"a": X}, {"b": HASHING}, {"a": X, "b": HASHING}) == {"M": "a"}


def test_an_edit_in_place_keeps_the_id():
    assert served({"a": X}, {"a": HASHING}) == served({"a": X}, {"a": HASHING}, {"a": Y}) == {"M": "a"}


def test_an_edit_node_by_node_leaves_no_gap_while_the_last_node_hashes():
    steps = {"a": X, "b": X}, {"a": NEW, "b": X}, {"a": NEW, "b": NEW_HASHING}
    assert served(*steps) == {"M": "a", "M-2": "a"}


def test_a_replica_that_hashes_stands_in_for_one_that_is_drained():
    assert "b" in served({"a": X}, {"a": X, "b": HASHING}, ledger=Ledger(drained=["a"]))["M"]


def test_a_replica_that_only_another_master_reaches_still_counts():
    served({"a": X}, ledger=(ledger := Ledger()))
    assert served({"b": HASHING}, ledger=ledger, elsewhere=["a"]) == {"M": ""}


def test_a_stored_id_serves_throughout_and_goes_to_its_own_holder():
    hashing = {"a": HASHING, "b": HASHING}
    assert served(hashing, ledger=stored("a", "b")) == {"M": "a"}
    assert served(hashing, {"a": X, "b": X}, ledger=stored("a", "b")) == {"M": "ab"}
    assert served(hashing, {"a": X, "b": Y}, ledger=stored("a", "b")) == {"M": "a", "M-2": "b"}
    assert served({"a": Y}, {"a": Y, "z": X}, ledger=stored("z"), settled=False) == {"M": "z", "M-2": "a"}


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from("abc"),
            st.sampled_from([X, Y, HASHING, OTHER_FLAGS, NEW, NEW_HASHING]),
            min_size=1,
        ),
        min_size=1,
    )
)
def test_no_id_ever_has_two_replicas_that_are_not_known_to_match_and_some_id_is_always_served(steps):
    ledger = Ledger()
    for step in steps:
        pools = served(step, ledger=ledger)
        for nodes in pools.values():
            offers = {step[node] for node in nodes}
            assert len(nodes) <= 1 or (len(offers) == 1 and offers.pop().contents is not None)
        kinds = {step[node][:3] for nodes in pools.values() for node in nodes}
        assert kinds == {offer[:3] for offer in step.values()}
        ledger = msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger)
        assert served(step, ledger=ledger) == pools
