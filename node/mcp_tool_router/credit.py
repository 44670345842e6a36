"""Decides which recent questions a tool call answers. No I/O.

`serve` and Hostler's node share this module. It is not part of the library's documented API.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mcp_tool_router._imprint import Imprint

FOLLOW_SECONDS = 600  # a person may be asked before a call is made
RETRY_SECONDS = 60
MAX_QUESTIONS = 8  # for each caller
MAX_CALLERS = 1000
MAX_TOOLS_A_QUESTION = 8
MAX_REPEATS = 3
MAX_COUNTED_REPEATS = 10_000
REPEAT_SECONDS = 86_400


class Review(NamedTuple):
    """One ranking of one question."""

    ranked: Sequence[str]
    unlearned: Sequence[str] = ()  # as it would be had nothing been learned
    imprint: Imprint = Imprint({})


@dataclass(eq=False)
class Question:
    review: Review
    shown: Collection[str] | None  # None if every tool was
    pinned: Collection[str]
    is_search: bool
    asked_at: float
    first_try: "Question | None" = None  # of the searches that this one repeats in other words
    called: set[str] = field(default_factory=set)


class RecentQuestions:
    """Holds each caller's last few questions, as imprints. Use it from one thread."""

    def __init__(self) -> None:
        self._by_caller: OrderedDict[Hashable, deque[Question]] = OrderedDict()  # the latest to ask is last

    def note(self, caller: Hashable, question: Question) -> None:
        recent = self._by_caller.setdefault(caller, deque(maxlen=MAX_QUESTIONS))
        self._by_caller.move_to_end(caller)
        if recent and question.is_search and (last := recent[-1]).is_search and not last.called:
            first = last.first_try or last
            if not first.called and question.asked_at - first.asked_at <= RETRY_SECONDS:
                question.first_try = first
        recent.append(question)
        while len(self._by_caller) > MAX_CALLERS or self._oldest_is_stale(question.asked_at):
            self._by_caller.popitem(last=False)

    def credit(self, caller: Hashable, tool: str, now: float) -> list[Question]:
        """Returns the questions that a call answers, in the order they were asked.

        1. It answers the newest question that showed the tool. If none did, the caller knew of the tool
           by itself, and it answers the newest question, unless that has been answered already.
        2. It answers nothing if it is of a pinned tool, or of one that the question has led to before.
        3. After a retried search it also answers the first try, whose words were the caller's own.
        """
        recent = [q for q in reversed(self._by_caller.get(caller, ())) if now - q.asked_at <= FOLLOW_SECONDS]
        question = next((q for q in recent if q.shown is None or tool in q.shown or tool in q.pinned), None)
        if question is None and recent and not recent[0].called:
            question = recent[0]
        if question is None or tool in question.pinned or tool in question.called:
            return []
        if len(question.called) >= MAX_TOOLS_A_QUESTION:
            return []
        first = question.first_try
        is_reworded = (
            first and not first.called and first.review.imprint.words != question.review.imprint.words
        )
        answered = [first, question] if first and is_reworded else [question]
        for each in answered:
            each.called.add(tool)
        return answered

    def _oldest_is_stale(self, now: float) -> bool:
        return now - next(iter(self._by_caller.values()))[-1].asked_at > FOLLOW_SECONDS


class Repeats:
    """Lets one caller teach the same words for the same tool only a few times a day."""

    def __init__(self) -> None:
        self._day = 0.0
        self._counts: Counter[int] = Counter()

    def admit(self, caller: Hashable, imprint: Imprint, tool: str, now: float) -> bool:
        if now // REPEAT_SECONDS != self._day or len(self._counts) >= MAX_COUNTED_REPEATS:
            self._day, self._counts = now // REPEAT_SECONDS, Counter()
        lesson = hash((caller, frozenset(imprint.words), tool))
        self._counts[lesson] += 1
        return self._counts[lesson] <= MAX_REPEATS
