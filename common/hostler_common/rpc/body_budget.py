"""Counts the bodies that a master or a node holds against `limits.memory_budget_mb`. No I/O."""

from dataclasses import dataclass

from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, Blame, Phase, Unavailable
from hostler_common.sizes import MB

REQUEST_BYTES = 24 * 1024  # measured: a waiting request's task, socket and record
SLACK = 1.125  # a growing buffer is allocated an eighth too large
KEY_SHARE = 0.75


@dataclass(slots=True)
class HeldBody:
    """One request's part of the budget."""

    key: str = ""  # the name of its key
    size: int = 0
    charge: int = 0


class BodyBudget:
    """A key may hold KEY_SHARE of what the other keys leave free, so there is always room for one more."""

    def __init__(self, limits: Limits, holder: str, copies: int = 1) -> None:
        """`copies` is how many times this process holds each body."""
        self._limits = limits
        self._holder = holder
        self._copies = copies
        self._total = 0
        self._by_key: dict[str, int] = {}

    def take(self, body: HeldBody, size: int) -> None:
        """Reserves `size` more bytes for a request. Raises Unavailable."""
        if not size:
            return
        budget, size = self._limits.memory_budget_mb * MB, body.size + size
        room = self._room_for(body)
        charge = (int(size * SLACK) + REQUEST_BYTES) * self._copies
        # A body that is alone may be as large as the budget. It then counts for its key's share and no more.
        if charge > room and (self._total > body.charge or size > budget):
            raise Unavailable(
                f"the {self._holder} is holding all the request bodies that limits.memory_budget_mb "
                "allows this key"
            )
        self._set(body, size, min(charge, room))

    def take_for_reply(self, body: HeldBody, size: int) -> None:
        """Reserves a reply that its client may be slow to read. Raises BackendFailed if no room is left."""
        if (room := self._room_for(body)) <= body.charge and self._by_key.get(body.key, 0) > body.charge:
            raise BackendFailed(
                "the request has run, but its reply was dropped, as this key's other requests and unread "
                "replies hold all that limits.memory_budget_mb allows it",
                phase=Phase.RUNNING,
                blame=Blame.REQUEST,
            )
        self._set(body, body.size + size, min(body.charge + size, room))

    def give_back(self, body: HeldBody) -> None:
        if body.size:
            self._set(body, 0, 0)

    def _room_for(self, body: HeldBody) -> int:
        """Returns the most that a request may be charged."""
        of_key = self._by_key.get(body.key, 0)
        left_by_others = self._limits.memory_budget_mb * MB - self._total + of_key
        return int(KEY_SHARE * left_by_others) - of_key + body.charge

    def _set(self, body: HeldBody, size: int, charge: int) -> None:
        self._total += charge - body.charge
        if of_key := self._by_key.pop(body.key, 0) + charge - body.charge:
            self._by_key[body.key] = of_key
        body.size, body.charge = size, charge
