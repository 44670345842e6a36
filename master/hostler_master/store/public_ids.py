"""Decides which model owns which public ID. No I/O.

A model is a local ID together with an identity. An ID leaves its model in three ways only:

1. Edit: every node that held the model now holds one other model under the same name.
2. Inheritance: a never-seen model has the same name and weights, and the replicas are all gone.
3. `forget`, by an operator.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from typing import NamedTuple

import msgspec

from hostler_common.errors import Conflict, NotFound

ModelKey = tuple[str, str]  # local ID, identity

MAX_REMEMBERED = 100  # former identities of one name


class Offer(NamedTuple):
    identity: str  # empty while the node's file is broken, which changes nothing here
    weights: str


class Record(msgspec.Struct):
    """A stored format: see `store.FORMAT` before changing it."""

    local_id: str
    identity: str
    weights: str
    ids: list[str] = []  # the public ID, then its aliases; none for a model that lost them
    holders: list[str] = []  # nodes that offered it when last seen
    leavers: list[str] = []  # nodes that offered it, and no longer do
    disabled: bool = False
    home: str = ""  # the node that takes its tool calls

    @property
    def key(self) -> ModelKey:
        return self.local_id, self.identity

    def rank(self, public_id: str | None = None) -> float:
        """1 for the bare name, 2 for `name-2`, and so on."""
        if public_id is None and not self.ids:
            return float("inf")
        suffix = (public_id or self.ids[0]).removeprefix(self.local_id)
        return int(suffix[1:]) if suffix else 1


class Ledger(msgspec.Struct):
    records: list[Record] = []
    drained: list[str] = []

    def find(self, public_id: str) -> Record:
        for record in self.records:
            if public_id in record.ids:
                return record
        raise NotFound(f'model "{public_id[:200]}" was not found')


@dataclass(frozen=True)
class View:
    """The cluster as one master sees it."""

    offers: Mapping[str, Mapping[str, Offer]]  # by connected node, then by local ID
    settled: bool = True  # the master has been up long enough for running nodes to have joined
    is_long_gone: Callable[[str], bool] = lambda node_id: False

    def is_live(self, record: Record) -> bool:
        return any(node in self.offers for node in record.holders)


def reconcile(ledger: Ledger, view: View) -> None:
    namesakes: dict[str, list[Record]] = defaultdict(list)
    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for record in ledger.records:
        namesakes[record.local_id].append(record)
    for node in sorted(view.offers):
        for name, offer in view.offers[node].items():
            offers[name][node] = offer

    names = sorted(namesakes.keys() | offers.keys())
    for name in names:
        records = namesakes[name]
        newcomers = _track_holders(name, records, offers[name], view)
        _follow_edits(records)
        _inherit(records, newcomers, view)

    taken = {public_id for records in namesakes.values() for record in records for public_id in record.ids}
    stems = {name for name in names if offers[name] or any(record.ids for record in namesakes[name])}
    ledger.records = []
    for name in names:
        for record in namesakes[name]:
            if record.holders and not record.ids:
                suffixed = (candidate for n in count(2) if (candidate := f"{name}-{n}") not in stems)
                record.ids = [next(free for free in chain([name], suffixed) if free not in taken)]
                taken.update(record.ids)
        former = [record for record in namesakes[name] if not record.ids]
        ledger.records += [record for record in namesakes[name] if record.ids] + former[-MAX_REMEMBERED:]


def heir(ledger: Ledger, public_id: str, view: View) -> Record | None:
    """The running model that would have had this ID, had it been free."""
    owner = ledger.find(public_id)
    waiting = [
        record
        for record in ledger.records
        if record is not owner
        and view.is_live(record)
        and (
            record.local_id == public_id
            or (record.local_id == owner.local_id and record.rank() > owner.rank(public_id))
        )
    ]
    return min(waiting, key=lambda record: (record.local_id != public_id, record.rank()), default=None)


def forget(ledger: Ledger, public_id: str, view: View) -> Record | None:
    """Free an ID, and return the model that it was handed to, if any."""
    owner = ledger.find(public_id)
    if public_id == owner.ids[0] and view.is_live(owner):
        raise Conflict(f"{public_id} still has replicas on connected nodes; remove its .kcpps there first")
    successor = heir(ledger, public_id, view)
    if public_id == owner.ids[0]:
        _strip(owner)
    else:
        owner.ids.remove(public_id)
    if successor is not None:
        successor.ids = sorted([*successor.ids, public_id], key=successor.rank)
    return successor


def _track_holders(name: str, records: list[Record], offers: Mapping[str, Offer], view: View) -> list[Record]:
    """Note what each connected node now holds. Returns the models never seen before."""
    known = {record.identity: record for record in records}
    newcomers = []
    unchanged = {node for node, offer in offers.items() if not offer.identity}
    present: dict[str, set[str]] = defaultdict(set)
    for node, offer in offers.items():
        if offer.identity and offer.identity not in known:
            if not view.settled and any(_may_yet_return(record, offer, view) for record in records):
                unchanged.add(node)  # whether it inherits depends on nodes that have not had time to join
                continue
            known[offer.identity] = Record(name, offer.identity, offer.weights)
            newcomers.append(known[offer.identity])
        present[offer.identity].add(node)
    records += newcomers
    for record in records:
        here = present[record.identity]
        left = {node for node in record.holders if node in view.offers} - here - unchanged
        holders = (set(record.holders) | here) - left
        leavers = (set(record.leavers) | left) - here
        if here:  # with no live replica, even a long-gone holder may be its last
            holders = {node for node in holders if not view.is_long_gone(node)}
            leavers = {node for node in leavers if not view.is_long_gone(node)}
        record.holders, record.leavers = sorted(holders), sorted(leavers)
    return newcomers


def _may_yet_return(record: Record, offer: Offer, view: View) -> bool:
    absent = any(node not in view.offers for node in record.holders)
    served = any(
        view.offers.get(node, {}).get(record.local_id) == (record.identity, record.weights)
        for node in record.holders
    )
    return bool(record.ids) and record.weights == offer.weights and absent and not served


def _follow_edits(records: list[Record]) -> None:
    for record in records:
        if record.ids and not record.holders:
            successors = [other for other in records if not set(other.holders).isdisjoint(record.leavers)]
            if len(successors) == 1:
                _hand_over(record, successors[0])


def _inherit(records: list[Record], newcomers: list[Record], view: View) -> None:
    for newcomer in newcomers:
        gone = [r for r in records if r.ids and r.weights == newcomer.weights and not view.is_live(r)]
        if gone and not newcomer.ids:
            _hand_over(min(gone, key=Record.rank), newcomer)


def _hand_over(giver: Record, taker: Record) -> None:
    if giver.rank() < taker.rank():
        taker.disabled = giver.disabled  # it belongs to the ID that clients use
        taker.home = taker.home or giver.home
    taker.ids = sorted(taker.ids + giver.ids, key=taker.rank)
    _strip(giver)


def _strip(record: Record) -> None:
    """What remains only says that this model has been seen."""
    record.ids, record.holders, record.leavers, record.disabled, record.home = [], [], [], False, ""
