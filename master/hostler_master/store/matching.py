"""Decides which model of the ledger a replica belongs to. No I/O.

An offer's identity comes from samples of its files, so two different models may have the same one. They are
told apart by the offer's `settings`, which a node knows at once, and by its `contents`, which it knows once
it has hashed every file. Until then a replica takes requests only while no other replica of the model does.
The ledger names it as `provisional`, so that every master picks the same one.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import count

from hostler_master.store.ledger import VARIANT_MARK, ClusterView, LedgerEntry, Offer


def routing_identity(node: str, offer: Offer, entries: Iterable[LedgerEntry]) -> str:
    """Returns the identity of the entry whose requests a replica may take, or one that no entry has."""
    alike = [entry for entry in entries if entry.sampled_identity == offer.identity]
    if not offer.settings or not alike:
        return offer.identity
    same = [entry for entry in alike if entry.settings == offer.settings]
    verified = (entry for entry in same if _is_verified(offer, entry))
    trusted = (each for each in same if each.provisional == node and None in (offer.contents, each.contents))
    entry = next(verified, None) or next(trusted, None)
    return entry.identity if entry else offer.identity + VARIANT_MARK


def match(
    name: str,
    entries: list[LedgerEntry],
    offers: Mapping[str, Offer],
    view: ClusterView,
    out_of_service: Collection[str],
) -> dict[str, LedgerEntry]:
    """Returns the entry that each node holds, as far as is known. It is a new one for a never-seen model.

    A node whose file is broken, or that must wait for others to rejoin, is left out.
    """

    def precedence(node: str) -> tuple[bool, bool, bool, str]:
        return node not in provisional, node not in holders, offers[node].contents is None, node

    provisional = {entry.provisional for entry in entries}
    holders = {node for entry in entries for node in entry.holders}
    known, held = list(entries), {}
    for node in sorted(offers, key=precedence):
        offer = offers[node]
        if not offer.identity:
            continue
        if (entry := _likeliest(node, offer, known, view)) is None:
            known.append(entry := _new_entry(name, node, offer, known))
        elif offer.settings and entry.contents is None and _must_wait(node, entry, view):
            continue
        held[node] = entry
        if offer.settings:
            entry.settings = offer.settings
            if entry.contents is None and not _is_served_unverified(
                entry, node, offers, view, out_of_service
            ):
                entry.contents = offer.contents
    for entry in known:
        if entry.settings is not None:
            _note_verification(entry, held, offers)
            _choose_provisional(entry, held, offers, view, out_of_service)
    return held


def differ_in_bytes_alone(one: LedgerEntry, other: LedgerEntry) -> bool:
    """Returns whether whole hashes have told apart two models that samples and settings could not."""
    is_alike = (one.sampled_identity, one.settings) == (other.sampled_identity, other.settings)
    return is_alike and None not in (one.contents, other.contents) and one.contents != other.contents


def _is_verified(offer: Offer, entry: LedgerEntry) -> bool:
    return offer.contents is not None and offer.contents == entry.contents


def _likeliest(node: str, offer: Offer, entries: list[LedgerEntry], view: ClusterView) -> LedgerEntry | None:
    if not offer.settings:  # Its identity is all there is to it.
        return next((entry for entry in entries if entry.identity == offer.identity), None)
    possible = [
        entry
        for entry in entries
        if entry.sampled_identity == offer.identity
        and entry.settings in (None, offer.settings)
        and (None in (offer.contents, entry.contents) or _is_verified(offer, entry))
    ]

    def distance(entry: LedgerEntry) -> tuple[bool, bool, bool, float]:
        return (
            not _is_verified(offer, entry),
            node not in entry.holders,
            not view.is_live(entry),
            entry.rank(),
        )

    return min(possible, key=distance, default=None)


def _new_entry(name: str, node: str, offer: Offer, entries: list[LedgerEntry]) -> LedgerEntry:
    taken = {entry.identity for entry in entries}
    candidates = (f"{offer.identity}{VARIANT_MARK}{number}" for number in count(2))
    identity = (
        offer.identity if offer.identity not in taken else next(c for c in candidates if c not in taken)
    )
    return LedgerEntry(name, identity, offer.weights, provisional=node if offer.contents is None else "")


def _must_wait(node: str, entry: LedgerEntry, view: ClusterView) -> bool:
    """A stranger must not say what a model's bytes are while its own holders may be about to rejoin."""
    return node not in entry.holders and any(map(view.may_yet_join, entry.holders))


def _is_served_unverified(
    entry: LedgerEntry,
    asking: str,
    offers: Mapping[str, Offer],
    view: ClusterView,
    out_of_service: Collection[str],
) -> bool:
    """Returns whether another node serves the model while it hashes, so that its bytes will decide."""
    node = entry.provisional
    if node in ("", asking) or node in out_of_service:
        return False
    if node not in view.offers:
        return view.is_up(node) or view.may_yet_join(node)
    offer = offers.get(node)
    if offer is None or offer.contents is not None:
        return False
    return (offer.identity, offer.settings) == (entry.sampled_identity, entry.settings)


def _note_verification(
    entry: LedgerEntry, held: Mapping[str, LedgerEntry], offers: Mapping[str, Offer]
) -> None:
    """Keeps `unverified`. One that proves to differ was never a holder, so its leaving is no edit."""
    unverified = set(entry.unverified) & set(entry.holders)
    for node, its_entry in held.items():
        if its_entry is not entry:
            if node in unverified and differ_in_bytes_alone(entry, its_entry) and entry.holders != [node]:
                entry.holders.remove(node)
            unverified.discard(node)
        elif _is_verified(offers[node], entry):
            unverified.discard(node)
        elif node not in entry.holders:
            unverified.add(node)
    entry.unverified = sorted(unverified)


def _choose_provisional(
    entry: LedgerEntry,
    held: Mapping[str, LedgerEntry],
    offers: Mapping[str, Offer],
    view: ClusterView,
    out_of_service: Collection[str],
) -> None:
    here, current = [node for node, its_entry in held.items() if its_entry is entry], entry.provisional
    verified = [node for node in here if _is_verified(offers[node], entry)]
    if entry.contents is not None:
        unsure = {current, *entry.unverified, *view.offers}
        verified += [node for node in entry.holders if node in view.elsewhere and node not in unsure]
    if any(node not in out_of_service for node in verified):
        entry.provisional = ""
    elif current in view.offers or not _is_served_unverified(entry, "", offers, view, out_of_service):
        hashing = (node for node in here if offers[node].contents is None)
        entry.provisional = min(
            hashing, key=lambda node: (node in out_of_service, node != current, node), default=""
        )
