"""The time by which old rows are deleted. Blocking.

A host's clock can be wrong by years, and a deletion cannot be undone. So the store has a time of its own,
which follows the clock at a bounded speed. A clock that is wrong for an hour then costs only the ten
hours of data that were next to go.
"""

import sqlalchemy as sql

from hostler_master.store.revisions import next_revision, set_counter

CATCH_UP_SPEED = 10  # It is above 1, to make up for the time when no master ran.
_COUNTER = "retention_time"


def advance(connection: sql.Connection, now: float, seconds_run: float) -> float:
    """Returns the time to delete by. `seconds_run` have passed on a monotonic clock since the last call."""
    stored = next_revision(connection, _COUNTER) - 1  # This also locks it.
    most = CATCH_UP_SPEED * seconds_run
    moved = stored + min(max(now - stored, -most), most)
    set_counter(connection, _COUNTER, int(moved))
    return min(moved, now)
