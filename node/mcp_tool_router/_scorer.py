"""Scores one text against a catalog: by keywords, by meaning, and by what has been learned."""

import threading
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from math import log
from typing import TYPE_CHECKING, NamedTuple

from mcp_tool_router._fusion import add, best_first, reciprocal_ranks, with_sentences
from mcp_tool_router._gains import Scored, is_match_alone, with_gains, word_gains
from mcp_tool_router._imprint import Imprint, hashed, hashed_words
from mcp_tool_router._keywords import KeywordIndex, Scores
from mcp_tool_router._learned import Learned
from mcp_tool_router._question import sentences, weighted_words
from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import Match
from mcp_tool_router.embedders import Embedder

if TYPE_CHECKING:
    from mcp_tool_router._meaning import MeaningIndex, Vectors

KEYWORD_WEIGHT = 1.5
LEARNED_WORD_WEIGHT = 5  # alone, where a rare word of the catalog weighs about 1
FUSED_WORD_WEIGHT = 10  # beside meaning, in deviations
LEARNED_MEANING_WEIGHT = 1.4
DEVIATIONS_A_RANKING = 10  # what a first place in one ranking is worth, to put gains on RRF's scale


class RankFusion(NamedTuple):
    k: float
    nearest: int  # how many tools enter it by meaning


class Asking(NamedTuple):
    """What may differ from one question to the next."""

    learned: Learned
    floor: float | None
    rrf: RankFusion | None
    limit: int | None  # the scores of tools past this place may be left out


class _Meant(NamedTuple):
    vector: "Vectors"
    cosines: "Vectors"


class Scorer:
    """Owns a catalog's indexes. Safe to share between threads."""

    def __init__(
        self, texts: Sequence[ToolText], match: Match, k1: float, b: float, embed: Embedder | None
    ) -> None:
        self._names = [text.name for text in texts]
        self.positions = {name: position for position, name in enumerate(self._names)}
        self._keywords = KeywordIndex(texts, match, k1, b)
        # A rare word's BM25 weight grows with the log of the catalog's size, and a deviation does not.
        self._rare_word = log(len(texts) + 1)
        self._meaning: MeaningIndex | None = None
        if embed is not None and texts:
            from mcp_tool_router import _meaning, _past_questions

            self._meaning = _meaning.MeaningIndex(texts, embed)
            self._past = _past_questions.PastQuestions(self.positions)
            self._past_lock = threading.Lock()

    def imprint(self, text: str) -> Imprint:
        words = hashed_words(weighted_words(text))
        if not words or self._meaning is None:
            return Imprint(words)
        return Imprint(words, array("f", self._meaning.vectors([text])[0].tobytes()), self._meaning.signature)

    def score(self, text: str, asking: Asking) -> Scored:
        words, floor, rrf = weighted_words(text), asking.floor, asking.rrf
        if not words:
            return Scored({}, {})
        parts = [(sentence, found) for sentence in sentences(text) if (found := weighted_words(sentence))]
        terms = self._keywords.terms(words)
        rows = [
            self._keywords.score(list(chain.from_iterable(terms.get(word, ()) for word in group)))
            for group in (words, *(found for _, found in parts))
        ]
        if self._meaning is None:
            scores, meant = with_sentences(rows[0], rows[1:]), None
            is_match = bool(scores)
        else:
            if rrf:
                rows, parts = [with_sentences(rows[0], rows[1:])], []
            vectors, cosines = self._meaning.similarities([text, *(sentence for sentence, _ in parts)])
            # Whoever has set a floor has chosen what a match is.
            is_match = floor is not None or not self._meaning.is_weak(text, cosines, rows)
            scores, meant = self._fuse(cosines, rows, floor, rrf), _Meant(vectors[0], cosines[0])
        # Sentences have doubled the best scores.
        scale = 1 / (DEVIATIONS_A_RANKING * (rrf.k + 1)) if rrf and meant else 2 if parts else 1
        return self._with_learning(asking, words, meant, scale, scores, is_match and bool(scores))

    def _fuse(
        self, cosines: "Vectors", keywords: Sequence[Scores], floor: float | None, rrf: RankFusion | None
    ) -> Scores:
        from mcp_tool_router._meaning import standout

        if rrf:
            nearest = best_first(standout(cosines[0], floor), rrf.nearest)
            return reciprocal_ranks([best_first(keywords[0]), nearest], rrf.k)
        whole, *each_sentence = (
            add(standout(row, floor), scores, KEYWORD_WEIGHT / self._rare_word)
            for row, scores in zip(cosines, keywords, strict=True)
        )
        return with_sentences(whole, each_sentence)

    def _with_learning(
        self,
        asking: Asking,
        words: Mapping[str, float],
        meant: _Meant | None,
        scale: float,
        scores: Scores,
        is_match: bool,
    ) -> Scored:
        learned, unlearned = asking.learned, scores if is_match else {}
        if learned._is_empty:
            return Scored(unlearned, unlearned)
        asked = hashed_words(words)
        in_catalog = {hashed(word): self._keywords.tools_with(word) for word in words}
        with learned._reading() as sums:
            gains = word_gains(sums, asked, self.positions, in_catalog)
            calls, has_vectors = sums.calls, bool(sums.centroids)
            if not is_match and not any(
                is_match_alone(sums, asked, self._names[best], gains[best]) for best in best_first(gains, 1)
            ):
                return Scored({}, {})
        weight = scale * (FUSED_WORD_WEIGHT if meant else LEARNED_WORD_WEIGHT * self._rare_word)
        gains = {tool: weight * gain for tool, gain in gains.items()}
        if meant and has_vectors:
            add(gains, self._meaning_gains(learned, meant), scale * LEARNED_MEANING_WEIGHT)
        if not is_match:  # what is too weak to be a match has no place to guard
            return Scored(add(gains, scores, 1), {})
        return with_gains(scores, gains, lambda tool: calls.get(self._names[tool], 0.0), asking.limit)

    def _meaning_gains(self, learned: Learned, meant: _Meant) -> Scores:
        assert self._meaning is not None
        signature = self._meaning.signature  # before the locks, as it may call the embedder
        with self._past_lock:
            with learned._reading() as sums:
                if not sums.has_vectors_of(signature):
                    return {}
                self._past.follow(sums.centroids, learned._version, len(meant.vector))
            return self._past.gains(*meant)
