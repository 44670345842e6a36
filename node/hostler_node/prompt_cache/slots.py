"""Decides which slot a prompt runs in, and what is saved, cleared or restored first. No I/O."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from hostler_node.prompt_cache.cached import Cached, Costs, Prompt
from hostler_node.prompt_cache.index import SavedConversation

ESTIMATE_MARGIN = 1.2
# A longer save is not begun beside running replies. Reading the conversation again would hold them up for
# longer still, so this only guards against a disk that is far too slow.
MAX_PAUSE_SECONDS = 5


class Match(NamedTuple):
    tokens: int = 0  # So many of a prompt's are cached.
    is_later_turn: bool = False


@dataclass(eq=False)
class Slot:
    number: int
    is_empty: bool = True
    scope: str | None = None  # All its tokens are of this scope. With None, they may be anyone's.
    cached: Cached | None = None
    is_saved: bool = False
    is_busy: bool = False
    tokens: int = 0  # It has so many in the context. While it is busy, it is expected to.
    used_at: float = -inf
    unanswered_since: float = -inf  # A request was sent then, and given up before any reply.

    def match(self, prompt: Prompt) -> Match:
        if self.cached is None:
            return Match()
        is_later_turn = self.cached.is_continued_by(prompt)
        return Match(
            self.cached.tokens if is_later_turn else self.cached.tokens_shared_with(prompt), is_later_turn
        )

    def has_short_text_like(self, prompt: Prompt) -> bool:
        """A bare text that is shorter than a block has no prefixes, and may still begin like the last."""
        if self.cached is None or self.cached.prompt.scope != prompt.scope:
            return False
        return not (self.cached.prompt.prefixes.size or prompt.prefixes.size)

    def clear(self) -> None:
        self.is_empty, self.scope, self.cached, self.tokens = True, None, None, 0


@dataclass
class Plan:
    slot: Slot
    tokens: int  # The request is expected to take so many.
    restore: SavedConversation | None = None
    save: list[Slot] = field(default_factory=list)
    erase: list[Slot] = field(default_factory=list)  # These make room in a shared context.


class SlotTable:
    """Knows what each of a backend's slots holds. That is true while every request names its slot."""

    def __init__(self, count: int, shared_context: int, costs: Costs, *, can_save: bool) -> None:
        self.slots = [Slot(number) for number in range(count)]
        self._shared_context = shared_context
        self._costs = costs
        self._can_save = can_save

    @property
    def idle(self) -> list[Slot]:
        """The slots that run nothing, with the one that is least missed first."""
        idle = (slot for slot in self.slots if not slot.is_busy)
        return sorted(idle, key=lambda slot: (not slot.is_empty, slot.cached is not None, slot.used_at))

    def plan(self, prompt: Prompt, claimed: int, file: SavedConversation | None, now: float) -> Plan | None:
        """Returns None if no slot is idle. `file` is the best on disk, and `claimed` the request's tokens.

        1. A later turn takes the slot of its conversation.
        2. A prompt that only begins like a slot's takes that slot, once it is saved, if that is quicker.
        3. Any other takes the slot that is least missed.

        The file is restored there if it spares enough more than the slot does.
        """
        if not (idle := self.idle):
            return None
        slot = max(idle, key=lambda each: each.match(prompt))
        shared, is_continued = slot.match(prompt)
        if file is not None and not self._is_worth_restoring(file.cached, prompt, shared, now):
            file = None
        if not (is_continued or (file is None and self._may_fork(slot, shared, now))):
            slot = next((each for each in idle if each.has_short_text_like(prompt)), idle[0])
        tokens = max(claimed, int(prompt.prefixes.size * self._costs.tokens_per_byte))
        plan = Plan(slot, int(tokens * ESTIMATE_MARGIN), file)
        if not is_continued and self.is_worth_saving(slot, now, 0 if file else slot.match(prompt).tokens):
            plan.save.append(slot)
        self._make_room(plan, now)
        return plan

    def is_worth_saving(self, slot: Slot, now: float, tokens_kept: int = 0) -> bool:
        """`tokens_kept` are those that stay in the slot for its next prompt, and so are not lost."""
        if slot.is_saved or slot.cached is None or not slot.cached.prompt.prefixes.size:
            return False
        return self._may_save(slot, now) and self._costs.is_worth_copying(
            slot.cached, slot.tokens - tokens_kept, now
        )

    def _may_save(self, slot: Slot, now: float) -> bool:
        """The engine writes a file between two tokens of its other replies."""
        is_brief = self._costs.seconds_to_copy(slot.tokens, now) <= MAX_PAUSE_SECONDS
        return self._can_save and (is_brief or not any(each.is_busy for each in self.slots))

    def _may_fork(self, slot: Slot, shared: int, now: float) -> bool:
        if slot.cached is None or not (slot.is_saved or self._may_save(slot, now)):
            return False
        return self._costs.is_worth_copying(slot.cached, shared, now)

    def _is_worth_restoring(self, saved: Cached, prompt: Prompt, in_slot: int, now: float) -> bool:
        usable = saved.tokens if saved.is_continued_by(prompt) else saved.tokens_shared_with(prompt)
        return self._costs.is_worth_copying(saved, usable - in_slot, now)

    def _make_room(self, plan: Plan, now: float) -> None:
        """The engine would otherwise clear idle slots by itself, unsaved, and refuse a restore."""
        if not self._shared_context:
            return
        needed = max(plan.tokens, plan.restore.cached.tokens if plan.restore else 0)
        needed += sum(slot.tokens for slot in self.slots if slot is not plan.slot)
        for slot in self.idle:
            if needed > self._shared_context and slot is not plan.slot and slot.tokens:
                needed -= slot.tokens
                plan.erase.append(slot)
                if self.is_worth_saving(slot, now):
                    plan.save.append(slot)
