"""What example requests add to matching by meaning. It needs numpy.

`scale` is the calibration's, and puts differences between cosines on MiniLM's scale.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from mcp_tool_router._examples import MISPLACED_RATIO, MISPLACED_WEIGHT
from mcp_tool_router._postings import Scores
from mcp_tool_router._vectors import Vectors, deviations, unit

EXAMPLES_WEIGHT = 1.1  # of their mean, beside the tool's own vector
NEAR = 0.25  # A text is about a tool if their cosine is this far above the text's mean.
STRAY_DEVIATIONS = 1.0
# A large model writes fewer strays than the first share, and a tiny one more than the second.
STRAY_SHARES = (0.04, 0.1)
LEAST_TRUST = 0.3
ASSUMED_GOOD = 100  # So a few examples in the team's own words are trusted, although no tool is near them.
JUDGED_EXAMPLES = 1000
RIDGE = 0.7
FITTED_TOOLS = 1000
LINK_DEVIATIONS = 2.5
LINKS_A_WORD = 6
ROWS_AT_ONCE = 256


def with_examples(
    tools: Vectors, examples: Vectors, counts: Sequence[int], scale: float
) -> tuple[Vectors, float]:
    """Moves each tool towards the mean of its examples, which come in the tools' order.

    One vector for each tool ranks better than one for each example, and makes a question no slower.
    It also returns how far the examples are trusted, from 0 to 1.
    """
    means = unit(np.array([group.sum(axis=0) for group in np.split(examples, np.cumsum(counts[:-1]))]))
    described = np.flatnonzero(counts)
    weights = np.zeros((len(tools), 1), np.float32)
    for tool, cosines in zip(described, _cosines(means[described], tools), strict=True):
        excess = (cosines - cosines.mean()) * scale
        fit = excess[tool] / (MISPLACED_RATIO * best) if (best := excess.max()) > NEAR else 1
        weights[tool] = min(max(fit, MISPLACED_WEIGHT), 1)
    # Requests resemble each other more than descriptions, so a tool without examples would fall behind.
    means = weights * means + (1 - weights) * _predicted(tools, means, np.flatnonzero(weights == 1))
    owners = np.repeat(np.arange(len(tools)), counts)
    sample = slice(None, None, len(examples) // JUDGED_EXAMPLES + 1)
    trust = _trust(examples[sample] @ tools.T, owners[sample], scale)
    return unit(tools + np.float32(EXAMPLES_WEIGHT * trust) * means), trust


def _predicted(tools: Vectors, means: Vectors, well_described: NDArray[np.intp]) -> Vectors:
    """Predicts the mean of each tool's examples from its own vector, by ridge regression on some tools."""
    fitted = well_described[:: len(well_described) // FITTED_TOOLS + 1]
    centred = unit(tools - tools.mean(axis=0))
    kernel = centred @ centred[fitted].T
    kernel += 1  # This is the intercept: what all requests have in common.
    ridge = RIDGE * np.eye(len(fitted), dtype=np.float32)
    predicted: Vectors = kernel @ np.linalg.solve(kernel[fitted] + ridge, means[fitted])
    return predicted


def _trust(cosines: Vectors, owners: NDArray[np.intp], scale: float) -> float:
    """Judges their writer by the share of strays: examples that are about no tool, and unlike their own."""
    is_unlike_its_tool = deviations(cosines)[np.arange(len(cosines)), owners] < STRAY_DEVIATIONS
    is_about_no_tool = (cosines.max(axis=1) - cosines.mean(axis=1)) * scale < NEAR
    strays = np.count_nonzero(is_unlike_its_tool & is_about_no_tool) / (len(cosines) + ASSUMED_GOOD)
    return float(np.interp(strays, STRAY_SHARES, (1, LEAST_TRUST)))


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
