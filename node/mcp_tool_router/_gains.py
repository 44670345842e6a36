"""What past calls add to a question's scores, and the guard that keeps them from hiding a tool."""

from collections.abc import Callable, Mapping
from heapq import nlargest
from typing import NamedTuple

from mcp_tool_router._fusion import add, best_first, leading, lift
from mcp_tool_router._postings import Scores
from mcp_tool_router._sums import OTHERS, Sums

UNSEEN_CALLS = 3.5  # a word is trusted as if it had also led nowhere this often
CATALOG_DOUBT = 0.25  # and this often for each tool whose own text has it
MAX_DOUBT = 50  # past this, a word that has led to many tools tells next to nothing, and is slow
GUARDED_PLACES = 5
SELDOM_CALLED = 1.5  # so that one stray call does not take a tool's guard away
MIN_GAIN_A_WORD = 0.1  # about half of what a word gains from its first call
MIN_COVERAGE = 0.3  # the share of a question that must have been taught
MIN_EVIDENCE = 0.3  # two words that were taught once, or one that was taught twice


class Scored(NamedTuple):
    """A question's scores. Each is empty for no match."""

    learned: Scores
    unlearned: Scores


def word_gains(
    sums: Sums, words: Mapping[str, float], positions: Mapping[str, int], in_catalog: Mapping[str, int]
) -> Scores:
    """Scores each tool by its share of the calls that followed each word.

    Only the tools in `positions` count, so one that is gone or hidden takes nothing from the others.
    """
    scores: Scores = {}
    for word, weight in words.items():
        counts = sums.words.get(word, {})
        doubt = UNSEEN_CALLS + counts.get(OTHERS, 0.0) + CATALOG_DOUBT * in_catalog.get(word, 0)
        if counts and (OTHERS not in counts or doubt <= MAX_DOUBT):
            present = {positions[tool]: count for tool, count in counts.items() if tool in positions}
            add(scores, present, weight / (sum(present.values()) + doubt))
    return scores


def is_match_alone(sums: Sums, words: Mapping[str, float], tool: str, gain: float) -> bool:
    """Returns whether learning alone makes a match of the tool that gained most, when nothing else matches.

    Failing open finds any tool, so a word or two among many strange ones must not put an end to it.
    """
    strange = sum(weight for word, weight in words.items() if tool not in sums.words.get(word, ()))
    whole = sum(words.values())
    if gain < MIN_GAIN_A_WORD * whole:
        return False
    return not strange or (1 - strange / whole >= MIN_COVERAGE and gain >= MIN_EVIDENCE)


def with_gains(unlearned: Scores, gains: Scores, calls: Callable[[int], float], limit: int | None) -> Scored:
    """Guards the best tool, and the seldom called ones of the first five, but four tools at most.

    Each stays among the first five, and falls one place at most. A tool that is not shown is never called,
    so without this, what has been called would bury the rest.
    """
    # Gains are never negative, so a tool that neither leads nor gains cannot come among the first.
    head = leading(unlearned, max(limit, GUARDED_PLACES)) if limit and limit > 0 else unlearned
    leaders = best_first(head, GUARDED_PLACES)
    scores = head | {tool: unlearned.get(tool, 0.0) + gain for tool, gain in gains.items()}
    risers = nlargest(GUARDED_PLACES, sorted(gains), key=scores.__getitem__)
    contenders = {tool: scores[tool] for tool in (*leaders, *risers)}
    guarded = [
        (place, tool) for place, tool in enumerate(leaders, 1) if place == 1 or calls(tool) < SELDOM_CALLED
    ][: GUARDED_PLACES - 1]
    for lowest, (place, tool) in enumerate(guarded, GUARDED_PLACES - len(guarded) + 1):
        lift(contenders, tool, min(place + 1, lowest))
    return Scored(scores | contenders, head)
