"""Decides which model owns which public ID. No I/O.

A model is a local ID together with an identity. An ID leaves its model in three ways only:

1. Edit: all its replicas, or the last that took requests, now hold one other model under the same name.
2. Inheritance: a never-seen model has the same name and weights, and the replicas are all gone.
3. `forget`, by an operator.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import chain, count

from hostler_common.errors import Conflict
from hostler_master.store import matching
from hostler_master.store.ledger import ClusterView, Ledger, LedgerEntry, Offer, by_local_id

MAX_REMEMBERED = 100  # former identities of one name


def reconcile(ledger: Ledger, view: ClusterView) -> None:
    namesakes = by_local_id(ledger.entries)
    offers: dict[str, dict[str, Offer]] = defaultdict(dict)
    for node in sorted(view.offers):
        for name, offer in view.offers[node].items():
            offers[name][node] = offer

    out_of_service = {*ledger.drained, *view.stopping}
    names = sorted(namesakes.keys() | offers.keys())
    for name in names:
        entries = namesakes[name]
        held = matching.match(name, entries, offers[name], view, out_of_service)
        offers[name] = {
            node: offer._replace(identity=held[node].identity if node in held else "")
            for node, offer in offers[name].items()
        }
        last_edits, undecided = [], set()
        for entry in entries:
            if edited := _edited_last(entry, offers[name], view, out_of_service):
                unheard = (node for node in entry.holders if not (view.is_up(node) or node in view.departed))
                if view.settled or out_of_service.issuperset(unheard):
                    last_edits.append((entry, edited))
                else:
                    undecided |= edited  # another replica may be running, and not have had time to join
        newcomers = _track_holders(entries, held, view, undecided | offers[name].keys() - held.keys())
        for entry, edited in last_edits:
            _follow_last_edit(entry, edited, entries)
        _follow_edits(entries)
        _inherit(entries, newcomers, view)
        for entry in entries:
            _note_tools(entry, offers[name])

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
        raise Conflict(f"{public_id} still has replicas on connected nodes; remove its file there first")
    successor = find_successor(ledger, public_id, view)
    if public_id == owner.ids[0]:
        _strip(owner)
    else:
        owner.ids.remove(public_id)
    if successor is not None:
        successor.ids = sorted([*successor.ids, public_id], key=successor.rank)
    return successor


def _track_holders(
    entries: list[LedgerEntry], held: Mapping[str, LedgerEntry], view: ClusterView, unchanged: set[str]
) -> list[LedgerEntry]:
    """Notes what each connected node holds, unless it is in `unchanged`, and returns the new models."""
    known = {entry.identity for entry in entries}
    newcomers = []
    present: dict[str, set[str]] = defaultdict(set)
    for node, model in sorted(held.items()):
        if node in unchanged:
            continue
        if model.identity not in known:
            if not view.settled and any(_may_yet_return(entry, model, held, view) for entry in entries):
                unchanged.add(node)  # whether it inherits depends on nodes that have not had time to join
                continue
            known.add(model.identity)
            newcomers.append(model)
        present[model.identity].add(node)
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


def _note_tools(entry: LedgerEntry, offers: Mapping[str, Offer]) -> None:
    """Remembers each node's copy of the tools, which a move is compared with once that node is away."""
    digests, holders = dict(entry.tools_digests), set(entry.holders)
    for node, offer in offers.items():
        if offer.identity == entry.identity and (offer.tools_digest or node != entry.home):
            digests[node] = offer.tools_digest
    entry.tools_digests = {
        node: digest
        for node, digest in sorted(digests.items())
        if digest and (node in holders or node == entry.home)
    }


def _may_yet_return(
    entry: LedgerEntry, newcomer: LedgerEntry, held: Mapping[str, LedgerEntry], view: ClusterView
) -> bool:
    absent = any(node not in view.offers for node in entry.holders)
    served = any(held.get(node) is entry for node in entry.holders)
    return bool(entry.ids) and _have_same_weights(entry, newcomer) and absent and not served


def _have_same_weights(one: LedgerEntry, other: LedgerEntry) -> bool:
    return one.weights == other.weights and not matching.differ_in_bytes_alone(one, other)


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
        gone = [r for r in entries if r.ids and _have_same_weights(r, newcomer) and not view.is_live(r)]
        if gone and not newcomer.ids:
            _hand_over(min(gone, key=LedgerEntry.rank), newcomer)


def _hand_over(source: LedgerEntry, target: LedgerEntry) -> None:
    if source.rank() < target.rank():
        target.disabled = source.disabled  # it belongs to the ID that clients use
        # The tools' state is where the ID's clients have left it.
        target.home = source.home or target.home
        target.tools_digests = source.tools_digests | target.tools_digests
    target.ids = sorted(target.ids + source.ids, key=target.rank)
    _strip(source)


def _strip(entry: LedgerEntry) -> None:
    """Keeps the empty entry, so that this model cannot come back as a never-seen one and inherit an ID."""
    entry.ids, entry.holders, entry.leavers, entry.disabled, entry.home = [], [], [], False, ""
