"""Logs the changes that admins make in the store."""

from collections.abc import Iterator
from contextlib import contextmanager

from hostler_common.errors import Unconfirmed
from hostler_common.logs import audit
from hostler_master.accounts.caller import Caller


@contextmanager
def audited(caller: Caller, action: str, **details: object) -> Iterator[dict[str, object]]:
    """Logs the block's change if it was saved, or may have been. The block can add to the details."""
    try:
        yield details
    except Unconfirmed:
        audit(caller.name, action, **details, outcome="unconfirmed")
        raise
    audit(caller.name, action, **details)
