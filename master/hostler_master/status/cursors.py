"""Marks how far a client has read. No I/O."""

import secrets
from collections.abc import Iterable


class Cursors:
    """A number counts only in the process that gave it out, so a cursor names that process too.

    Behind a proxy, a client may reach any master. It sends the last cursor of each.
    """

    def __init__(self) -> None:
        self._prefix = f"{secrets.token_hex(4)}-"

    def at(self, number: int) -> str:
        return f"{self._prefix}{number}"

    def number_in(self, cursors: Iterable[str]) -> int:
        """Returns the number in this master's cursor, or 0 if none of the cursors is ours."""
        ours = (cursor.removeprefix(self._prefix) for cursor in cursors if cursor.startswith(self._prefix))
        return next((int(number) for number in ours if number.isdecimal()), 0)
