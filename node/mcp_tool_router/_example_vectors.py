"""What example requests add to matching by meaning. It needs numpy."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from mcp_tool_router._examples import MISPLACED_RATIO, MISPLACED_WEIGHT
from mcp_tool_router._postings import Scores
from mcp_tool_router._vectors import Vectors, deviations, unit

EXAMPLES_WEIGHT = 1.1  # of their mean, beside the tool's own vector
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
    ends = accumulate(counts)
    means = unit(
        np.array([examples[end - count : end].sum(0) for count, end in zip(counts, ends, strict=True)])
    )
    described = np.flatnonzero(counts)
    weights, fits = np.zeros((len(tools), 1), np.float32), 0.0
    for tool, cosines in zip(described, _cosines(means[described], tools), strict=True):
        fits += float(deviations(cosines)[tool])
        excess = (cosines - cosines.mean()) * scale
        fit = excess[tool] / (MISPLACED_RATIO * best) if (best := excess.max()) > RIVAL_COSINE else 1
        weights[tool] = min(max(fit, MISPLACED_WEIGHT), 1)
    # Requests resemble each other more than descriptions, so a tool without examples would fall behind.
    means = weights * means + (1 - weights) * means.mean(axis=0)
    trust = (fits / GOOD_FIT + ASSUMED_GOOD) / (len(described) + ASSUMED_GOOD)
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
