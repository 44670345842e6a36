"""The public face of the ranking engine."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from math import log
from typing import TYPE_CHECKING, Any, Literal, get_args

from mcp_tool_router import _fusion as fusion_rules
from mcp_tool_router._keywords import KeywordIndex, Scores
from mcp_tool_router._question import FILLER_WEIGHT, sentences, trimmed, weighted_words
from mcp_tool_router._tools import read_tool
from mcp_tool_router._words import Match
from mcp_tool_router.embedders import Embedder

if TYPE_CHECKING:
    from mcp_tool_router._meaning import MeaningIndex

OnNoMatch = Literal["all", "pinned"]
Fusion = Literal["score", "rrf"]

KEYWORD_WEIGHT = 1.5
HISTORY_READ = 20  # messages looked at, newest first
HISTORY_KEPT = 3  # of those that name a topic


class ToolRouter:
    """Picks the tools that fit a question. Safe to share between threads.

    >>> router = ToolRouter(tools, max_tools=5, always_include=["get_user_profile"])
    >>> router.select("and last month?", history=["sales by category"])
    >>> ToolRouter(tools, embed=sentence_transformers_embedder()).rank("what was our revenue?")
    """

    def __init__(
        self,
        tools: Iterable[Any],
        *,
        max_tools: int = 12,
        always_include: Iterable[str] = (),
        match: Match = "fuzzy",
        on_no_match: OnNoMatch = "all",
        embed: Embedder | None = None,
        min_similarity: float | None = None,
        k1: float = 1.5,
        b: float = 0.4,
        rrf_k: float | None = None,
        fusion: Fusion | None = None,
    ) -> None:
        self.tools = list(tools)
        self.max_tools = max_tools
        self.always_include = frozenset(
            [always_include] if isinstance(always_include, str) else always_include or ()
        )
        self.match = match
        self.on_no_match = on_no_match
        self.embed = embed
        self.min_similarity = min_similarity
        self.k1 = k1
        self.b = b
        self.rrf_k = 60 if rrf_k is None else rrf_k
        self.fusion = fusion or ("score" if rrf_k is None else "rrf")
        texts = [read_tool(tool) for tool in self.tools]
        self._names = [text.name for text in texts]
        self._check()
        self._pinned = {position for position, name in enumerate(self._names) if name in self.always_include}
        self._keywords = KeywordIndex(texts, match, k1, b)
        self._meaning: MeaningIndex | None = None
        if embed is not None and texts:
            from mcp_tool_router import _meaning

            self._meaning = _meaning.MeaningIndex(texts, embed)

    def rank(
        self, query: str, history: Iterable[str] = (), *, limit: int | None = None
    ) -> list[tuple[str, float]]:
        """The name and score of every matching tool, or of the first `limit`, best first."""
        scores = self._score(query, history)
        order = fusion_rules.best_first(scores, limit)
        return list(zip(map(self._names.__getitem__, order), map(scores.__getitem__, order), strict=True))

    def select(self, query: str, history: Iterable[str] = ()) -> list[Any]:
        """The pinned tools and the best `max_tools` others: your own objects, in catalog order."""
        ranked = fusion_rules.best_first(self._score(query, history), self.max_tools + len(self._pinned))
        if not ranked and self.on_no_match == "all":
            return list(self.tools)
        best = [position for position in ranked if position not in self._pinned][: self.max_tools]
        return [self.tools[position] for position in sorted({*best, *self._pinned})]

    def _score(self, query: str, history: Iterable[str]) -> Scores:
        query = trimmed(query)
        earlier: list[Scores] = []
        messages = [history] if isinstance(history, str) else list(history or ())
        for message in map(trimmed, reversed(messages[-HISTORY_READ:])):
            if (
                len(earlier) < HISTORY_KEPT
                and _substance(message) == 1
                and (scores := self._score_text(message))
            ):
                earlier.append(scores)
        current = self._score_text(query)
        return fusion_rules.with_history(current, _substance(query), earlier) if earlier else current

    def _score_text(self, text: str) -> Scores:
        words = weighted_words(text)
        if not words:
            return {}
        parts = [(sentence, found) for sentence in sentences(text) if (found := weighted_words(sentence))]
        texts = [text, *(sentence for sentence, _ in parts)]
        terms = self._keywords.terms(words)
        scores = [
            self._keywords.score(list(chain.from_iterable(terms.get(word, ()) for word in group)))
            for group in (words, *(found for _, found in parts))
        ]
        if self._meaning is not None and self.fusion == "rrf":
            return self._fuse_ranks(self._meaning, text, fusion_rules.with_sentences(scores[0], scores[1:]))
        if self._meaning is not None:
            scores = self._fuse_scores(self._meaning, texts, scores)
        return fusion_rules.with_sentences(scores[0], scores[1:])

    def _fuse_scores(
        self, meaning: "MeaningIndex", texts: Sequence[str], keywords: Sequence[Scores]
    ) -> list[Scores]:
        from mcp_tool_router._meaning import standout

        # A rare word's BM25 weight grows with the log of the catalog's size, and a deviation does not.
        weight = KEYWORD_WEIGHT / log(len(self.tools) + 1)
        rows = zip(meaning.similarities(texts), keywords, strict=True)
        return [
            fusion_rules.add(standout(cosines, self.min_similarity), scores, weight)
            for cosines, scores in rows
        ]

    def _fuse_ranks(self, meaning: "MeaningIndex", text: str, keywords: Scores) -> Scores:
        from mcp_tool_router._meaning import standout

        similar = standout(meaning.similarities([text])[0], self.min_similarity)
        nearest = fusion_rules.best_first(similar, self.max_tools + len(self._pinned))
        return fusion_rules.reciprocal_ranks([fusion_rules.best_first(keywords), nearest], self.rrf_k)

    def _check(self) -> None:
        if self.max_tools < 1:
            raise ValueError("max_tools must be at least 1")
        if self.k1 < 0 or not 0 <= self.b <= 1 or self.rrf_k < 0:
            raise ValueError("k1 and rrf_k must not be negative, and b must be between 0 and 1")
        for name, kind in (("match", Match), ("on_no_match", OnNoMatch), ("fusion", Fusion)):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(
                    f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}"
                )
        if self.embed is not None and not callable(self.embed):
            raise TypeError("embed must be callable, as in embed(texts, *, query)")
        if repeated := sorted(name for name, count in Counter(self._names).items() if count > 1):
            raise ValueError(f"duplicate tool names: {', '.join(repeated)}; rename or remove one of each")
        if unknown := sorted(self.always_include.difference(self._names)):
            raise ValueError(f"always_include names unknown tools, not in the catalog: {', '.join(unknown)}")


def _substance(text: str) -> float:
    return max([FILLER_WEIGHT, *weighted_words(text).values()])
