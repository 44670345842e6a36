"""Decides which model owns which public ID. No I/O.

A model is a local ID together with an identity. An ID leaves its model in three ways only:

1. Edit: all its replicas, or the last that took requests, now hold one other model under the same name.
2. Inheritance: a never-seen model has the same name and weights, and the replicas are all gone.
3. `forget`, by an operator.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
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


class LedgerEntry(msgspec.Struct):
    """One model in the stored document, whose fields are fixed: see `document.FORMAT`."""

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
        """Returns 1 for the bare name, 2 for `name-2`, and so on."""
        if public_id is None and not self.ids:
            return float("inf")
        suffix = (public_id or self.ids[0]).removeprefix(self.local_id)
        return int(suffix[1:]) if suffix else 1


class Ledger(msgspec.Struct):
    entries: list[LedgerEntry] = msgspec.field(default_factory=list, name="records")
    drained: list[str] = []

    def find(self, public_id: str) -> LedgerEntry:
        for entry in self.entries:
            if public_id in entry.ids:
                return entry
        raise NotFound(f'model "{public_id[:200]}" was not found')


@dataclass(frozen=True)
class ClusterView:
    """The cluster as one master sees it."""

    offers: Mapping[str, Mapping[str, Offer]]  # by connected node, then by local ID
    settled: bool = True  # the master has been up long enough for running nodes to have joined
    is_long_gone: Callable[[str], bool] = lambda node_id: False  # no master has had it for long
    elsewhere: Collection[str] = ()  # nodes that are connected to other masters
    stopping: Collection[str] = ()
    departed: Collection[str] = ()  # nodes that this master has seen leave

    def is_up(self, node_id: str) -> bool:
        return node_id in self.offers or node_id in self.elsewhere

    def is_live(self, entry: LedgerEntry) -> bool:
        return any(map(self.is_up, entry.holders))


def reconcile(ledger: Ledger, view: ClusterView) -> None:
    namesakes: dict[str, list[LedgerEntry]] = defaultdict(list)
    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for entry in ledger.entries:
        namesakes[entry.local_id].append(entry)
    for node in sorted(view.offers):
        for name, offer in view.offers[node].items():
            offers[name][node] = offer

    out_of_service = {*ledger.drained, *view.stopping}
    names = sorted(namesakes.keys() | offers.keys())
    for name in names:
        entries = namesakes[name]
        last_edits, undecided = [], set()
        for entry in entries:
            if edited := _edited_last(entry, offers[name], view, out_of_service):
                unheard = (node for node in entry.holders if not (view.is_up(node) or node in view.departed))
                if view.settled or out_of_service.issuperset(unheard):
                    last_edits.append((entry, edited))
                else:
                    undecided |= edited  # another replica may be running, and not have had time to join
        newcomers = _track_holders(name, entries, offers[name], view, undecided)
        for entry, edited in last_edits:
            _follow_last_edit(entry, edited, entries)
        _follow_edits(entries)
        _inherit(entries, newcomers, view)

    taken = {public_id for entries in namesakes.values() for entry in entries for public_id in entry.ids}
    stems = {name for name in names if offers[name] or any(entry.ids for entry in namesakes[name])}
    ledger.entries = []
    for name in names:
        for entry in namesakes[name]:
            if entry.holders and not entry.ids:
                suffixed = (candidate for n in count(2) if (candidate := f"{name}-{n}") not in stems)
                entry.ids = [next(free for free in chain([name], suffixed) if free not in taken)]
                taken.update(entry.ids)
        former = [entry for entry in namesakes[name] if not entry.ids]
        ledger.entries += [entry for entry in namesakes[name] if entry.ids] + former[-MAX_REMEMBERED:]


def find_successor(ledger: Ledger, public_id: str, view: ClusterView) -> LedgerEntry | None:
    """Returns the running model that would have had this ID, had it been free."""
    owner = ledger.find(public_id)
    waiting = [
        entry
        for entry in ledger.entries
        if entry is not owner
        and view.is_live(entry)
        and (
            entry.local_id == public_id
            or (entry.local_id == owner.local_id and entry.rank() > owner.rank(public_id))
        )
    ]
    return min(waiting, key=lambda entry: (entry.local_id != public_id, entry.rank()), default=None)


def forget(ledger: Ledger, public_id: str, view: ClusterView) -> LedgerEntry | None:
    """Frees an ID, and returns the model that it was handed to, if any."""
    owner = ledger.find(public_id)
    if public_id == owner.ids[0] and view.is_live(owner):
        raise Conflict(f"{public_id} still has replicas on connected nodes; remove its .kcpps there first")
    successor = find_successor(ledger, public_id, view)
    if public_id == owner.ids[0]:
        _strip(owner)
    else:
        owner.ids.remove(public_id)
    if successor is not None:
        successor.ids = sorted([*successor.ids, public_id], key=successor.rank)
    return successor


def _track_holders(
    name: str, entries: list[LedgerEntry], offers: Mapping[str, Offer], view: ClusterView, undecided: set[str]
) -> list[LedgerEntry]:
    """Notes what each connected node holds, unless that is undecided, and returns the new models."""
    known = {entry.identity: entry for entry in entries}
    newcomers = []
    unchanged = {node for node, offer in offers.items() if not offer.identity} | undecided
    present: dict[str, set[str]] = defaultdict(set)
    for node, offer in offers.items():
        if node in unchanged:
            continue
        if offer.identity not in known:
            if not view.settled and any(_may_yet_return(entry, offer, view) for entry in entries):
                unchanged.add(node)  # whether it inherits depends on nodes that have not had time to join
                continue
            known[offer.identity] = LedgerEntry(name, offer.identity, offer.weights)
            newcomers.append(known[offer.identity])
        present[offer.identity].add(node)
    entries += newcomers
    for entry in entries:
        here = present[entry.identity]
        left = {node for node in entry.holders if node in view.offers} - here - unchanged
        holders = (set(entry.holders) | here) - left
        leavers = (set(entry.leavers) | left) - here
        if here:  # with no live replica, even a long-gone holder may be its last
            holders = {node for node in holders if not view.is_long_gone(node)}
            leavers = {node for node in leavers if not view.is_long_gone(node)}
        entry.holders, entry.leavers = sorted(holders), sorted(leavers)
    return newcomers


def _may_yet_return(entry: LedgerEntry, offer: Offer, view: ClusterView) -> bool:
    absent = any(node not in view.offers for node in entry.holders)
    served = any(
        view.offers.get(node, {}).get(entry.local_id) == (entry.identity, entry.weights)
        for node in entry.holders
    )
    return bool(entry.ids) and entry.weights == offer.weights and absent and not served


def _edited_last(
    entry: LedgerEntry, offers: Mapping[str, Offer], view: ClusterView, out_of_service: Collection[str]
) -> set[str]:
    """Returns the holders that take requests, if each of them now offers another model under the name."""
    serving = {node for node in entry.holders if view.is_up(node) and node not in out_of_service}
    all_edited = all(node in offers and offers[node].identity not in ("", entry.identity) for node in serving)
    return serving if entry.ids and all_edited else set()


def _follow_last_edit(entry: LedgerEntry, edited: set[str], entries: list[LedgerEntry]) -> None:
    """Moves an ID to the edited model. Replicas that are drained or down get another ID."""
    successors = [other for other in entries if not edited.isdisjoint(other.holders)]
    if len(successors) == 1 and edited.isdisjoint(entry.holders):
        holders = entry.holders
        _hand_over(entry, successors[0])
        entry.holders = holders


def _follow_edits(entries: list[LedgerEntry]) -> None:
    for entry in entries:
        if entry.ids and not entry.holders:
            successors = [other for other in entries if not set(other.holders).isdisjoint(entry.leavers)]
            if len(successors) == 1:
                _hand_over(entry, successors[0])


def _inherit(entries: list[LedgerEntry], newcomers: list[LedgerEntry], view: ClusterView) -> None:
    for newcomer in newcomers:
        gone = [r for r in entries if r.ids and r.weights == newcomer.weights and not view.is_live(r)]
        if gone and not newcomer.ids:
            _hand_over(min(gone, key=LedgerEntry.rank), newcomer)


def _hand_over(source: LedgerEntry, target: LedgerEntry) -> None:
    if source.rank() < target.rank():
        target.disabled = source.disabled  # it belongs to the ID that clients use
        target.home = target.home or source.home
    target.ids = sorted(target.ids + source.ids, key=target.rank)
    _strip(source)


def _strip(entry: LedgerEntry) -> None:
    """Keeps the empty entry, so that this model cannot come back as a never-seen one and inherit an ID."""
    entry.ids, entry.holders, entry.leavers, entry.disabled, entry.home = [], [], [], False, ""
