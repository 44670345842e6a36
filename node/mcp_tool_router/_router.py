"""The public face of the ranking engine."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

from mcp_tool_router._examples import Examples, checked_examples, some_of
from mcp_tool_router._fusion import best_first, with_history
from mcp_tool_router._gains import Scored
from mcp_tool_router._imprint import Imprint
from mcp_tool_router._learned import Learned
from mcp_tool_router._postings import Scores
from mcp_tool_router._question import FILLER_WEIGHT, trimmed, weighted_words
from mcp_tool_router._scorer import Asking, RankFusion, Scorer
from mcp_tool_router._tools import built_in_name, is_nameless_built_in, read_tool
from mcp_tool_router._words import Match
from mcp_tool_router.credit import Review
from mcp_tool_router.embedders import Embedder

OnNoMatch = Literal["all", "pinned"]
Fusion = Literal["score", "rrf"]

HISTORY_READ = 20  # messages looked at, newest first
HISTORY_KEPT = 3  # of those that name a topic


class ToolRouter:
    """Picks the tools that fit a question. Safe to share between threads.

    >>> router = ToolRouter(tools, max_tools=5, always_include=["get_user_profile"])
    >>> router.select("and last month?", history=["sales by category"])
    >>> router.learn("how is business?", ["get_sales_data"])
    >>> ToolRouter(tools, examples={"get_sales_data": ["how is business?"]}).rank("business")
    >>> ToolRouter(tools, embed=onnx_embedder()).rank("what was our revenue?")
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
        learned: Learned | None = None,
        examples: Examples | None = None,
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
        self.learned = Learned() if learned is None else learned
        self.examples = checked_examples(examples)
        texts = [read_tool(tool, f"tool {number}: ") for number, tool in enumerate(self.tools, 1)]
        # Scores go by position among these.
        self._ranked = [index for index, tool in enumerate(self.tools) if not is_nameless_built_in(tool)]
        self._names = [texts[index].name for index in self._ranked]
        self._known = frozenset(text.name for text in texts)
        self._check()
        self._pinned = {
            index
            for index, tool in enumerate(self.tools)
            if texts[index].name in self.always_include or built_in_name(tool)
        }
        requests = [self.examples.get(name, ()) for name in self._names]
        self._scorer = Scorer([texts[index] for index in self._ranked], requests, match, k1, b, embed)

    def embed_catalog(self) -> None:
        """Embeds the tools now, so that the first question need not. Without an embedder, it does nothing."""
        self._scorer.embed_catalog()

    def rank(
        self, query: str, history: Iterable[str] = (), *, limit: int | None = None
    ) -> list[tuple[str, float]]:
        """Returns the name and score of every matching tool, or of the first `limit`, best first."""
        scores = _merged(query, [scored.learned for scored in self._score(query, history, limit)])
        order = best_first(scores, limit)
        return list(zip(map(self._names.__getitem__, order), map(scores.__getitem__, order), strict=True))

    def select(self, query: str, history: Iterable[str] = ()) -> list[Any]:
        """Returns the pinned and built-in tools, and the best `max_tools` others: your objects, in catalog
        order.
        """
        limit = self.max_tools + len(self._pinned)
        scores = _merged(query, [scored.learned for scored in self._score(query, history, limit)])
        ranked = [self._ranked[tool] for tool in best_first(scores, limit)]
        if not ranked and self.on_no_match == "all":
            return list(self.tools)
        best = [index for index in ranked if index not in self._pinned][: self.max_tools]
        return [self.tools[index] for index in sorted({*best, *self._pinned})]

    def learn(self, query: str, tool_names: Iterable[str]) -> None:
        """Notes that a question led to calls of these tools, so that questions like it find them."""
        names = dict.fromkeys([tool_names] if isinstance(tool_names, str) else tool_names)
        if unknown := [str(name) for name in names if name not in self._known]:
            raise ValueError(f"learn was given unknown tools, not in the catalog: {', '.join(unknown)}")
        self.learned.add(self.imprint(query), [name for name in names if name in self._scorer.positions])

    def imprint(self, query: str) -> Imprint:
        """Returns all that learning takes from a question. It has none of its text."""
        return self._scorer.imprint(trimmed(query))

    def review(self, query: str, history: Iterable[str] = (), *, limit: int | None = None) -> Review:
        """Returns the names that `rank` gives, those it would give had nothing been learned,
        and the imprint.
        """
        ranked, unlearned = (
            [self._names[tool] for tool in best_first(_merged(query, turns), limit)]
            for turns in zip(*self._score(query, history, limit), strict=True)
        )
        return Review(ranked, unlearned, self.imprint(query))

    def _score(self, query: str, history: Iterable[str], limit: int | None) -> list[Scored]:
        """Scores the question, and then the earlier messages that name a topic, newest first."""
        rrf = RankFusion(self.rrf_k, self.max_tools + len(self._pinned)) if self.fusion == "rrf" else None
        asking = Asking(self.learned, self.min_similarity, rrf, limit=None)
        earlier: list[Scored] = []
        messages = [history] if isinstance(history, str) else list(history or ())
        for message in map(trimmed, reversed(messages[-HISTORY_READ:])):
            is_topic = len(earlier) < HISTORY_KEPT and _substance(message) == 1
            if is_topic and (scored := self._scorer.score(message, asking)).learned:
                earlier.append(scored)
        current = self._scorer.score(trimmed(query), asking if earlier else asking._replace(limit=limit))
        return [current, *earlier]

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
        if not isinstance(self.learned, Learned):
            raise TypeError("learned must be a Learned, as in learned=Learned.load(path)")
        if repeated := sorted(name for name, count in Counter(self._names).items() if count > 1):
            raise ValueError(f"duplicate tool names: {', '.join(repeated)}; rename or remove one of each")
        if unknown := sorted(self.always_include - self._known):
            raise ValueError(f"always_include names unknown tools, not in the catalog: {', '.join(unknown)}")
        if unknown := list(self.examples.keys() - self._known):
            raise ValueError(f"examples names unknown tools, not in the catalog: {some_of(unknown)}")


def _merged(query: str, turns: Sequence[Scores]) -> Scores:
    earlier = list(filter(None, turns[1:]))
    return with_history(turns[0], _substance(trimmed(query)), earlier) if earlier else turns[0]


def _substance(text: str) -> float:
    return max([FILLER_WEIGHT, *weighted_words(text).values()])
