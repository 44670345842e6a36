"""BM25F over a catalog: one posting list per stem, with every weight worked out in advance."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from math import log
from operator import itemgetter
from string import punctuation

from mcp_tool_router._postings import Scores, Terms, fastest_postings
from mcp_tool_router._spelling import Spelling
from mcp_tool_router._stemmer import stem
from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import STOPWORDS, Match, split_words

# In the order of ToolText.
FIELD_WEIGHTS = (4.0, 1.0, 1.0, 0.5, 0.3)
MAX_LOOSE_WORDS = 32
CACHED_WORDS = 8192

_SPACES = bytes.maketrans(punctuation.encode(), b" " * len(punctuation))


class _Vocabulary(dict[bytes, tuple[str, ...]]):
    """The stems of each run of letters and digits. A catalog repeats itself, so most are looked up."""

    def __init__(self, stemmer: Callable[[str], str]) -> None:
        self._stemmer = stemmer
        self.stems: dict[str, str] = {}

    def terms(self, text: str) -> list[str]:
        terms: list[str] = []
        for run in text.encode(errors="replace").translate(_SPACES).split():
            terms += self[run]
        return terms

    def __missing__(self, run: bytes) -> tuple[str, ...]:
        stems = []
        for word in split_words(run.decode()):
            if word not in STOPWORDS:
                if word not in self.stems:
                    self.stems[word] = self._stemmer(word)
                stems.append(self.stems[word])
        found = self[run] = tuple(stems)
        return found


class KeywordIndex:
    def __init__(self, texts: Sequence[ToolText], match: Match, k1: float, b: float) -> None:
        self._match = match
        self._stemmer: Callable[[str], str] = str if match == "exact" else stem
        vocabulary = _Vocabulary(self._stemmer)
        postings: defaultdict[str, Scores] = defaultdict(dict)
        for weight, column in zip(FIELD_WEIGHTS, zip(*texts, strict=True), strict=False):
            fields = list(map(vocabulary.terms, column))
            usual_length = sum(map(len, fields)) / max(sum(map(bool, fields)), 1)
            for position, terms in enumerate(fields):
                share = weight / (1 - b + b * len(terms) / usual_length) if terms else 0.0
                for term in terms:
                    posting = postings[term]
                    if position in posting:
                        posting[position] += share
                    else:
                        posting[position] = share
        self._sizes = {term: len(posting) for term, posting in postings.items()}
        weighted: dict[str, Scores] = {}
        for term, posting in postings.items():
            ceiling = (k1 + 1) * log(1 + (len(texts) - len(posting) + 0.5) / (len(posting) + 0.5))
            weighted[term] = {position: ceiling * count / (count + k1) for position, count in posting.items()}
        self._postings = fastest_postings(weighted, len(texts))
        self._stems = vocabulary.stems
        self._stand_ins = lru_cache(CACHED_WORDS)(self._find_stand_ins)

    def terms(self, words: Mapping[str, float]) -> dict[str, tuple[tuple[str, float], ...]]:
        """Returns, for each word of a question, the stems that it searches and how much each counts."""
        found: dict[str, tuple[tuple[str, float], ...]] = {}
        budget = MAX_LOOSE_WORDS
        for word, weight in words.items():
            if word in self._stems:
                found[word] = ((self._stems[word], weight),)
            elif weight == 1 and budget and self._match != "exact":
                budget -= 1
                found[word] = self._stand_ins(word)
        return found

    def score(self, terms: Terms, best: int | None = None, also: Collection[int] = ()) -> Scores:
        """Scores the tools.

        With `best`, it may leave out every tool but that many of the highest, their ties, and `also`.
        """
        # Each stem once, at its greatest weight.
        weights = dict(sorted(terms, key=itemgetter(1)))
        if not weights:
            return {}
        *shorter, longest = sorted(sorted(weights), key=self._sizes.__getitem__)
        # The longest list comes first, as a dict is copied faster than it is added.
        return self._postings.sum([(term, weights[term]) for term in (longest, *shorter)], best, also)

    def tools_with(self, word: str) -> int:
        return self._sizes.get(self._stems.get(word, ""), 0)

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._stems, typos=self._match == "fuzzy")

    def _find_stand_ins(self, word: str) -> tuple[tuple[str, float], ...]:
        if (term := self._stemmer(word)) in self._sizes:
            return ((term, 1.0),)
        return self._spelling.stand_ins(word)
