"""The ledger as stored JSON. No I/O."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from hostler_master.store.ledger import Ledger

T = TypeVar("T")

FORMAT = 1  # a master refuses a ledger of a higher one


def edited(document: str, edit: Callable[[Ledger], T]) -> tuple[str | None, Ledger, T]:
    """Applies `edit`. Gives the document to store, or None if the edit changed nothing."""
    ledger = msgspec.json.decode(document, type=Ledger)
    before = msgspec.json.encode(ledger)
    outcome = edit(ledger)
    after = msgspec.json.encode(ledger)
    return None if after == before else after.decode(), ledger, outcome
