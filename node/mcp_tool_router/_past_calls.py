"""Applies what has been learned to one catalog's scores."""

import threading
from collections.abc import Mapping, Sequence
from math import log
from typing import TYPE_CHECKING, NamedTuple

from mcp_tool_router._fusion import add, best_first
from mcp_tool_router._gains import Scored, is_match_alone, with_gains, word_gains
from mcp_tool_router._imprint import hashed, hashed_words
from mcp_tool_router._keywords import KeywordIndex
from mcp_tool_router._learned import Learned, locked_sums
from mcp_tool_router._postings import Scores

if TYPE_CHECKING:
    from mcp_tool_router._meaning import MeaningIndex
    from mcp_tool_router._vectors import Vectors

WORD_WEIGHT = 5  # by keywords alone, where a rare word of the catalog weighs about 1
FUSED_WORD_WEIGHT = 10  # beside meaning, in deviations
MEANING_WEIGHT = 1.4


class Unlearned(NamedTuple):
    """One text, as it scores against the catalog alone."""

    words: Mapping[str, float]
    scores: Scores
    is_match: bool
    scale: float  # of these scores, beside those of one sentence that are fused by score
    meaning: "tuple[Vectors, Vectors] | None" = None  # its vector, and its cosine with each tool


class PastCalls:
    """Owns the catalog's matrix of past questions. Safe to share between threads."""

    def __init__(self, names: Sequence[str], keywords: KeywordIndex, meaning: "MeaningIndex | None") -> None:
        self._names = names
        self.positions = {name: position for position, name in enumerate(names)}
        self._keywords = keywords
        self._meaning = meaning
        self._word_weight = WORD_WEIGHT * log(len(names) + 1) if meaning is None else FUSED_WORD_WEIGHT
        if meaning is not None:
            from mcp_tool_router._past_questions import PastQuestions

            self._questions = PastQuestions(self.positions)
            self._lock = threading.Lock()

    def apply(self, learned: Learned, text: Unlearned, limit: int | None) -> Scored:
        with locked_sums(learned) as sums:
            asked = hashed_words(text.words)
            in_catalog = {hashed(word): n for word in text.words if (n := self._keywords.tools_with(word))}
            gains = word_gains(sums, asked, self.positions, in_catalog)
            if not text.is_match and not any(
                is_match_alone(sums, asked, self._names[best], gains[best]) for best in best_first(gains, 1)
            ):
                return Scored({}, {})
            calls, has_vectors = sums.calls, bool(sums.centroids)
        gains = {tool: text.scale * self._word_weight * gain for tool, gain in gains.items()}
        if text.meaning is not None and has_vectors:
            add(gains, self._meaning_gains(learned, *text.meaning), text.scale * MEANING_WEIGHT)
        if not text.is_match:  # what is too weak to be a match has no place to guard
            return Scored(add(gains, text.scores, 1), {})
        return with_gains(text.scores, gains, lambda tool: calls.get(self._names[tool], 0.0), limit)

    def _meaning_gains(self, learned: Learned, vector: "Vectors", cosines: "Vectors") -> Scores:
        assert self._meaning is not None
        signature = self._meaning.signature  # before the locks, as it may call the embedder
        with self._lock:
            with locked_sums(learned) as sums:
                if not sums.has_vectors_of(signature):
                    return {}
                self._questions.follow(sums.centroids, sums.version, len(vector))
            return self._questions.gains(vector, cosines)
