"""Scores one text against a catalog: by keywords, by meaning, and by what has been learned."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from math import log
from typing import TYPE_CHECKING, NamedTuple

from mcp_tool_router._fusion import (
    SENTENCE_LEADERS,
    add,
    best_first,
    leading,
    reciprocal_ranks,
    with_sentences,
)
from mcp_tool_router._gains import Scored
from mcp_tool_router._imprint import Imprint, hashed_words
from mcp_tool_router._keywords import KeywordIndex
from mcp_tool_router._learned import Learned, has_calls
from mcp_tool_router._past_calls import PastCalls, Unlearned
from mcp_tool_router._postings import Scores, Terms
from mcp_tool_router._question import sentences, weighted_words
from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import Match
from mcp_tool_router.embedders import Embedder

if TYPE_CHECKING:
    from mcp_tool_router._meaning import MeaningIndex
    from mcp_tool_router._vectors import Vectors

KEYWORD_WEIGHT = 1.5
# These two hold when every tool has examples, and fewer move the weights only part of the way.
KEYWORD_WEIGHT_WITH_EXAMPLES = 0.85
LINK_WEIGHT = 1.6
MAX_LINKED_WORDS = 10_000
SENTENCES_SCALE = 2  # they double the best score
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


class Scorer:
    """Owns a catalog's indexes. Safe to share between threads."""

    def __init__(
        self,
        texts: Sequence[ToolText],
        examples: Sequence[Sequence[str]],
        match: Match,
        k1: float,
        b: float,
        embed: Embedder | None,
    ) -> None:
        self._keywords = KeywordIndex(texts, examples, match, k1, b)
        self._share_with_examples = share = sum(map(bool, examples)) / max(len(texts), 1)
        # A rare word's BM25 weight grows with the log of the catalog's size, and a deviation does not.
        self._rare_word = log(len(texts) + 1)
        self._meaning: MeaningIndex | None = None
        if embed is not None and texts:
            from mcp_tool_router import _meaning

            words = self._keywords.common_words(round(share * MAX_LINKED_WORDS)) if share else {}
            self._meaning = _meaning.MeaningIndex(texts, examples, words, embed)
        self._past_calls = PastCalls([text.name for text in texts], self._keywords, self._meaning)
        self.positions = self._past_calls.positions

    def embed_catalog(self) -> None:
        if self._meaning is not None:
            self._meaning.catalog()

    def imprint(self, text: str) -> Imprint:
        words = hashed_words(weighted_words(text))
        if not words or self._meaning is None:
            return Imprint(words)
        return Imprint(words, array("f", self._meaning.vectors([text])[0].tobytes()), self._meaning.signature)

    def score(self, text: str, asking: Asking) -> Scored:
        if not (words := weighted_words(text)):
            return Scored({}, {})
        if not has_calls(asking.learned):
            unlearned = self._unlearned(text, words, asking)
            return Scored(unlearned.scores, unlearned.scores) if unlearned.is_match else Scored({}, {})
        # Any tool may gain, so all the scores are needed.
        unlearned = self._unlearned(text, words, asking._replace(limit=None))
        return self._past_calls.apply(asking.learned, unlearned, asking.limit)

    def _unlearned(self, text: str, words: Mapping[str, float], asking: Asking) -> Unlearned:
        parts = [(sentence, found) for sentence in sentences(text) if (found := weighted_words(sentence))]
        terms = self._keywords.terms(words)
        whole, *each_sentence = (
            [term for word in group for term in terms.get(word, ())]
            for group in (words, *(found for _, found in parts))
        )
        scale: float = SENTENCES_SCALE if parts else 1
        if self._meaning is None:
            scores = self._by_keywords(whole, each_sentence, asking.limit)
            return Unlearned(words, scores, bool(scores), scale)
        rows = [self._keywords.score(group) for group in (whole, *each_sentence)]
        if asking.rrf:
            rows, parts = [with_sentences(rows[0], rows[1:])], []
            scale = 1 / (DEVIATIONS_A_RANKING * (asking.rrf.k + 1))
        vectors, cosines = self._meaning.similarities([text, *(sentence for sentence, _ in parts)])
        # Whoever has set a floor has chosen what a match is.
        is_weak = asking.floor is None and self._meaning.is_weak(text, vectors, cosines, rows)
        if asking.rrf:
            scores = _fused_by_rank(cosines[0], rows[0], asking.floor, asking.rrf)
        else:
            scores = self._fused_by_score(cosines, rows, [whole, *each_sentence], asking.floor)
        return Unlearned(words, scores, bool(scores) and not is_weak, scale, (vectors[0], cosines[0]))

    def _by_keywords(self, whole: Terms, each_sentence: Sequence[Terms], limit: int | None) -> Scores:
        """Sentences only lift, so a tool that neither leads nor is lifted cannot come among the first."""
        leaders = [
            leading(self._keywords.score(terms, SENTENCE_LEADERS), SENTENCE_LEADERS)
            for terms in each_sentence
        ]
        best = limit if limit and limit > 0 else None
        return with_sentences(self._keywords.score(whole, best, list(chain.from_iterable(leaders))), leaders)

    def _fused_by_score(
        self, cosines: "Vectors", keywords: Sequence[Scores], terms: Sequence[Terms], floor: float | None
    ) -> Scores:
        """Each argument has a row for the whole question, and then one for each sentence."""
        from mcp_tool_router._vectors import standout

        assert self._meaning is not None
        share = self._share_with_examples
        shift = share * self._meaning.catalog().trust * (KEYWORD_WEIGHT_WITH_EXAMPLES - KEYWORD_WEIGHT)
        keyword_weight, link_weight = KEYWORD_WEIGHT + shift, share * LINK_WEIGHT
        fused = []
        for row, by_keywords, its_terms in zip(cosines, keywords, terms, strict=True):
            scores = add(standout(row, floor), by_keywords, keyword_weight / self._rare_word)
            # A link only lifts a match, so that a floor still says what one is.
            linked = {
                tool: score for tool, score in self._meaning.linked(its_terms).items() if tool in scores
            }
            fused.append(add(scores, linked, link_weight / self._rare_word))
        return with_sentences(fused[0], fused[1:])


def _fused_by_rank(cosines: "Vectors", keywords: Scores, floor: float | None, rrf: RankFusion) -> Scores:
    from mcp_tool_router._vectors import standout

    nearest = best_first(standout(cosines, floor), rrf.nearest)
    return reciprocal_ranks([best_first(keywords), nearest], rrf.k)
