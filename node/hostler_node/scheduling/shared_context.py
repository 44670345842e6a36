"""Decides which requests may run together in a context that a backend's slots share. No I/O.

When such a context fills up, the engine fails every request in it. Most requests do not say how long their
reply will be, and reserving the whole context for each would run them one at a time. So there are two rules:

1. While every request can be resumed after such a failure, what they are expected to use must fit.
2. Otherwise the most that each could use must fit, and so the context cannot fill up.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

MAX_PASSED_OVER = 10  # turns that others may take before a waiting request


@dataclass(eq=False, slots=True)
class TokenClaim:
    """One request's part of the context. Its request raises `expected` as its reply grows."""

    expected: int
    most: int
    can_resume: bool
    key: str = ""
    priority: int = 0
    passed_over: int = 0
    is_paused: bool = False
    on_admitted: Callable[[], object] = lambda: None


class SharedContext:
    """Owns the claims of the requests that hold a slot. The scheduler calls `admit` after each change."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.running: list[TokenClaim] = []
        self.waiting: list[TokenClaim] = []
        self._last_key: str | None = None

    def add(self, claim: TokenClaim) -> None:
        if not self.waiting and self._fits(claim):
            self._start(claim)
        else:
            self.waiting.append(claim)

    def remove(self, claim: TokenClaim) -> None:
        (self.running if claim in self.running else self.waiting).remove(claim)

    def pause(self, claim: TokenClaim) -> None:
        """Has a request that the engine has failed wait until it cannot fail again."""
        self.running.remove(claim)
        claim.can_resume, claim.is_paused = False, True
        self.waiting.append(claim)

    def reserve_most(self, claim: TokenClaim) -> bool:
        """Puts a running request under the second rule, if that already holds. Returns whether it does."""
        is_safe = len(self.running) == 1 or sum(each.most for each in self.running) <= self.size
        claim.can_resume &= not is_safe
        return is_safe

    def admit(self, slot_holders: int) -> None:
        """Starts the waiters that fit, in their order.

        A request that has just been given a slot is about to claim its tokens, and may come before them.
        """
        while self.waiting and len(self.running) + len(self.waiting) >= slot_holders:
            if not self._fits(first := self._first_in_line()):
                return
            self.waiting.remove(first)
            for claim in self.waiting:
                claim.passed_over += 1
            self._start(first)

    def _first_in_line(self) -> TokenClaim:
        held = Counter(claim.key for claim in self.running)

        def place(claim: TokenClaim) -> tuple[int, ...]:
            if claim.is_paused:
                return 0, -claim.priority, claim.expected  # The one that filled the context goes last.
            if claim.passed_over >= MAX_PASSED_OVER:
                return 1, -claim.passed_over
            return 2, -claim.priority, held[claim.key], claim.key == self._last_key, claim.most

        return min(self.waiting, key=place)

    def _fits(self, newcomer: TokenClaim) -> bool:
        claims = [*self.running, newcomer]
        if all(claim.can_resume for claim in claims):
            needed = sum(min(claim.expected, claim.most) for claim in claims)
        else:
            needed = sum(claim.most for claim in claims)
        return needed <= self.size or not self.running

    def _start(self, claim: TokenClaim) -> None:
        self.running.append(claim)
        self._last_key = claim.key
        claim.on_admitted()
