"""The ways in which several sets of scores become one."""

from collections.abc import Sequence
from heapq import nlargest

from mcp_tool_router._postings import Scores

SENTENCE_EVENNESS = 0.25  # near 0, every sentence's best tool counts alike
SENTENCE_LEADERS = 12
HISTORY_WEIGHT = 0.6
HISTORY_DECAY = 0.7
HISTORY_PLACE = 3  # the last topic's best tool ranks no lower


def leading(scores: Scores, count: int) -> Scores:
    """Returns the best `count` scores, and any that tie with the last of them."""
    if not 0 < count < len(scores):
        return scores
    cutoff = nlargest(count, scores.values())[-1]
    return {position: score for position, score in scores.items() if score >= cutoff}


def best_first(scores: Scores, limit: int | None = None) -> list[int]:
    """Ties keep the catalog's order."""
    return sorted(sorted(leading(scores, limit or 0)), key=scores.__getitem__, reverse=True)[:limit]


def add(base: Scores, other: Scores, weight: float) -> Scores:
    for position, score in other.items():
        base[position] = base.get(position, 0.0) + weight * score
    return base


def reciprocal_ranks(rankings: Sequence[Sequence[int]], k: float) -> Scores:
    scores: Scores = {}
    for ranking in rankings:
        add(scores, {position: 1 / (k + rank) for rank, position in enumerate(ranking, 1)}, 1)
    return scores


def with_sentences(whole: Scores, sentences: Sequence[Scores]) -> Scores:
    """Lifts each sentence's best tools, so that a wordy request does not crowd out a terse one."""
    leaders = [found for scores in sentences if (found := leading(scores, SENTENCE_LEADERS))]
    if not leaders or not whole:
        return whole
    tops = [max(scores.values()) for scores in leaders]
    whole_top = max(whole.values())
    lifts: Scores = {}
    for top, scores in zip(tops, leaders, strict=True):
        scale = whole_top * (top / max(tops)) ** SENTENCE_EVENNESS / top
        for position, score in scores.items():
            lifts[position] = max(score * scale, lifts.get(position, 0.0))
    return add(whole, lifts, 1)


def with_history(current: Scores, substance: float, earlier: Sequence[Scores]) -> Scores:
    """`earlier` has the newest turn first. `substance` is under 1 for a question like "and last month?"."""
    if not earlier:
        return current
    carried: Scores = {}
    for age, scores in enumerate(earlier):
        scale = HISTORY_WEIGHT * HISTORY_DECAY**age / max(scores.values())
        for position, score in scores.items():
            # The best of its turns and not their sum, so no length of history outweighs the question.
            carried[position] = max(carried.get(position, 0.0), score * scale)
    top = max(current.values(), default=1.0)
    merged = {position: substance * score / top for position, score in current.items()}
    for position, score in carried.items():
        now = merged.get(position, 0.0)
        merged[position] = max(now, score) + 0.1 * min(now, score)
    lift(merged, best_first(earlier[0], 1)[0], HISTORY_PLACE)
    return merged


def lift(scores: Scores, tool: int, place: int) -> None:
    """Raises a tool to this place, unless it is as high already. The others keep their order."""
    *ahead, displaced = best_first(scores, place)
    if tool == displaced or tool in ahead:
        return
    scores[tool] = scores[displaced] * (1 + 1e-9)
    if ahead and scores[ahead[-1]] <= scores[tool]:
        for leader in ahead:
            scores[leader] *= 1 + 2e-9
