"""What example requests add to matching by meaning. It needs numpy."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from mcp_tool_router._examples import MISPLACED_RATIO
from mcp_tool_router._postings import Scores
from mcp_tool_router._vectors import Vectors, deviations, unit

EXAMPLES_WEIGHT = 1.3  # of their mean, beside the tool's own vector
RIVAL_COSINE = 0.25  # Examples that are nearer than this to no tool are in the team's own words, and stay.
GOOD_FIT = 3.0  # Examples from a large model are, on average, more deviations than this nearer to their tool.
ASSUMED_GOOD = 10  # The examples of a few tools are trusted whatever their fit.
LINK_DEVIATIONS = 2.5
LINKS_A_WORD = 6
ROWS_AT_ONCE = 256


def with_examples(tools: Vectors, examples: Vectors, counts: Sequence[int], scale: float) -> Vectors:
    """Moves each tool towards the mean of its examples, which come in the tools' order.

    One vector for each tool ranks better than one for each example, and makes a question no slower.
    `scale` is the calibration's.
    """
    ends = list(accumulate(counts))
    groups = {tool: examples[end - counts[tool] : end] for tool, end in enumerate(ends) if counts[tool]}
    means, fits = np.zeros_like(tools), []
    given = unit(np.array([group.sum(axis=0) for group in groups.values()]))
    for (tool, group), cosines in zip(groups.items(), _cosines(given, tools), strict=True):
        fits.append(float(deviations(cosines)[tool]))
        excess, rival = (cosines - cosines.mean()) * scale, int(cosines.argmax())
        is_misplaced = excess[rival] > RIVAL_COSINE and excess[tool] < MISPLACED_RATIO * excess[rival]
        means[tool] = unit(group[group @ tools[tool] > group @ tools[rival]] if is_misplaced else group).sum(
            0
        )
    means, has_examples = unit(means), means.any(axis=1)
    if has_examples.any():
        # Requests resemble each other more than descriptions, so a tool without any would fall behind.
        means[~has_examples] = means.sum(axis=0) / len(tools)
    trust = (sum(fits) / GOOD_FIT + ASSUMED_GOOD) / (len(fits) + ASSUMED_GOOD)
    return unit(tools + np.float32(EXAMPLES_WEIGHT * min(max(trust, 0), 1)) * means)


def word_links(words: Vectors, tools: Vectors) -> Iterator[Scores]:
    """Yields, for each word, the tools that are much nearer to it than the others are.

    The vector of a request with several steps lies between their tools, but each of its words points at one.
    """
    for cosines in _cosines(words, tools):
        excess = deviations(cosines) - LINK_DEVIATIONS
        near = np.flatnonzero(excess > 0)
        near = near[np.argsort(-excess[near], kind="stable")[:LINKS_A_WORD]]
        yield dict(zip(near.tolist(), excess[near].tolist(), strict=True))


def _cosines(vectors: Vectors, tools: Vectors) -> Iterator[Vectors]:
    """Yields each vector's cosines with the tools, and never holds the whole matrix."""
    for start in range(0, len(vectors), ROWS_AT_ONCE):
        yield from vectors[start : start + ROWS_AT_ONCE] @ tools.T
