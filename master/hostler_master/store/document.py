"""The ledger as stored JSON. No I/O."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from hostler_master.store.public_ids import Ledger

T = TypeVar("T")

# A released master refuses a higher format and erases fields that it does not know. So this stays
# at 1, the document gets no new fields, and new data goes in new tables: see `migrations`.
FORMAT = 1

_Fields = dict[str, msgspec.Raw]


def edited(document: str, edit: Callable[[Ledger], T]) -> tuple[str | None, Ledger, T]:
    """Applies `edit`. Gives the document to store, or None if the edit changed nothing."""
    ledger = msgspec.json.decode(document, type=Ledger)
    before = msgspec.json.encode(ledger)
    outcome = edit(ledger)
    after = msgspec.json.encode(ledger)
    if after == before:
        return None, ledger, outcome
    if before != document.encode():
        after = _with_unknown_fields(document, ledger)
    return after.decode(), ledger, outcome


def _with_unknown_fields(document: str, ledger: Ledger) -> bytes:
    """Encodes the ledger over the stored document, so that what another release put there stays."""
    stored = msgspec.json.decode(document, type=_Fields)
    keys = [entry.key for entry in msgspec.json.decode(document, type=Ledger).entries]
    entries = msgspec.json.decode(stored.get("records", b"[]"), type=list[_Fields])
    stored_entries = dict(zip(keys, entries, strict=True))
    records = [stored_entries.get(entry.key, {}) | msgspec.to_builtins(entry) for entry in ledger.entries]
    return msgspec.json.encode(stored | msgspec.to_builtins(ledger) | {"records": records})
