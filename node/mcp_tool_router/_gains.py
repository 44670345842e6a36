"""What past calls add to a question's scores, and the guard that keeps them from hiding a tool."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from mcp_tool_router._fusion import add, best_first, lift
from mcp_tool_router._keywords import Scores
from mcp_tool_router._sums import OTHERS, Sums

UNSEEN_CALLS = 4  # a word is trusted as if it had also led nowhere this often
CATALOG_DOUBT = 0.5  # and this often for each tool whose own text has it
GUARDED_PLACES = 4
SELDOM_CALLED = 1.5  # so that one stray call does not take a tool's guard away
MIN_COVERAGE = 0.3
MIN_EVIDENCE = 0.3  # two words that were taught once, or one that was taught twice


class WordGains(NamedTuple):
    scores: Scores
    is_match: bool  # they are enough by themselves, for a question that matches nothing else


def word_gains(
    sums: Sums, words: Mapping[str, float], positions: Mapping[str, int], in_catalog: Mapping[str, int]
) -> WordGains:
    """Each word gives each tool its share of the calls that followed the word.

    Only the tools in `positions` count, so one that is gone or hidden takes nothing from the others.
    """
    scores: Scores = {}
    covered: Scores = {}
    for word, weight in words.items():
        counts = sums.words.get(word, {})
        present = {positions[tool]: count for tool, count in counts.items() if tool in positions}
        total = sum(present.values()) + counts.get(OTHERS, 0.0)
        add(scores, present, weight / (total + UNSEEN_CALLS + CATALOG_DOUBT * in_catalog.get(word, 0)))
        add(covered, dict.fromkeys(present, weight), 1)
    if not scores:
        return WordGains(scores, False)
    best = best_first(scores, 1)[0]
    coverage = covered[best] / sum(words.values())
    return WordGains(scores, coverage > 0.99 or (coverage >= MIN_COVERAGE and scores[best] >= MIN_EVIDENCE))


def with_gains(unlearned: Scores, gains: Scores, calls: Callable[[int], float]) -> Scores:
    """The best tool falls one place at most, and so does each of the first four that is seldom called.

    A tool that is not shown is never called, so without this, what has been called would bury the rest.
    """
    leaders = best_first(unlearned, GUARDED_PLACES + 1)
    # Gains are never negative, so no other tool can be among the first five.
    contenders = add({tool: unlearned.get(tool, 0.0) for tool in (*leaders, *gains)}, gains, 1)
    for place, tool in enumerate(leaders[:GUARDED_PLACES], 1):
        if place == 1 or calls(tool) < SELDOM_CALLED:
            lift(contenders, tool, place + 1)
    return unlearned | contenders
