"""Posting lists as arrays. It needs numpy."""

from collections.abc import Collection, Mapping
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mcp_tool_router._postings import Scores, Terms

NEAR_TOP = 0.3  # of the best score


class ArrayPostings:
    def __init__(self, postings: Mapping[str, Scores]) -> None:
        positions = np.fromiter(chain.from_iterable(postings.values()), np.intp)
        values = np.fromiter(chain.from_iterable(map(dict.values, postings.values())), np.float64)
        ends = list(accumulate(map(len, postings.values())))
        self._postings = {
            term: (positions[start:end], values[start:end])
            for term, start, end in zip(postings, [0, *ends], ends, strict=False)
        }

    def sum(self, terms: Terms, best: int | None, also: Collection[int]) -> Scores:
        positions, values = [], []
        for term, weight in terms:
            its_positions, its_values = self._postings[term]
            positions.append(its_positions)
            values.append(its_values if weight == 1 else its_values * weight)
        sums = np.bincount(np.concatenate(positions), np.concatenate(values))
        kept = _highest(sums, best) if best else sums.nonzero()[0]
        scores: Scores = dict(zip(kept.tolist(), sums[kept].tolist(), strict=True))
        for position in also:
            if position not in scores and position < len(sums) and (value := sums.item(position)):
                scores[position] = value
        return scores


def _highest(sums: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Returns the positions of the highest sums, with their ties.

    Only those near the top are sorted, as a row of mostly zeros is slow to partition.
    """
    near: NDArray[np.intp] = (sums > sums.item(sums.argmax()) * NEAR_TOP).nonzero()[0]
    if len(near) < count:
        near = (sums > 0).nonzero()[0]
    if len(near) <= count:
        return near
    values = sums[near]
    in_order = values.copy()
    in_order.partition(-count)
    highest: NDArray[np.intp] = near[values >= in_order.item(-count)]
    return highest
