"""A catalog's posting lists, and their sums. Large catalogs use numpy if it is there, with equal results."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

MIN_TOOLS_FOR_NUMPY = 500  # below this it saves no time, and takes 13 MB to import
CACHED_POSTINGS = 256

Scores = dict[int, float]  # by position in the catalog
Terms = Sequence[tuple[str, float]]  # stems and their weights


class Postings(Protocol):
    def sum(self, terms: Terms, best: int | None, also: Collection[int]) -> Scores:
        """Adds in the order given, as another would round differently.

        With `best`, it may leave out every tool but that many of the highest, their ties, and `also`.
        """


class DictPostings:
    def __init__(self, postings: Mapping[str, Scores]) -> None:
        self._postings = postings
        self._scaled = lru_cache(CACHED_POSTINGS)(self._scale)

    def sum(self, terms: Terms, best: int | None, also: Collection[int]) -> Scores:
        first, *others = (
            self._postings[term] if weight == 1 else self._scaled(term, weight) for term, weight in terms
        )
        scores = first.copy()
        for posting in others:
            for position, value in posting.items():
                if position in scores:
                    scores[position] += value
                else:
                    scores[position] = value
        return scores

    def _scale(self, term: str, weight: float) -> Scores:
        return {position: value * weight for position, value in self._postings[term].items()}


def fastest_postings(postings: Mapping[str, Scores], tools: int) -> Postings:
    if tools >= MIN_TOOLS_FOR_NUMPY:
        with suppress(ImportError):
            from mcp_tool_router._array_postings import ArrayPostings

            return ArrayPostings(postings)
    return DictPostings(postings)
