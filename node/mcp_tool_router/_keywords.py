"""BM25F over a catalog: one posting list per stem, with every weight worked out in advance."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from math import log

from mcp_tool_router._spelling import Spelling
from mcp_tool_router._stemmer import stem
from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import STOPWORDS, Match, split_words

# In the order of ToolText.
FIELD_WEIGHTS = (4.0, 1.0, 1.0, 0.5, 0.3)
MAX_LOOSE_WORDS = 32
CACHED_WORDS = 8192
CACHED_POSTINGS = 256

Scores = dict[int, float]  # by position in the catalog


class _Vocabulary(dict[str, tuple[str, ...]]):
    """The stems of each run of non-space text. A catalog repeats itself, so most are looked up."""

    def __init__(self, stemmer: Callable[[str], str]) -> None:
        self._stemmer = stemmer
        self.stems: dict[str, str] = {}

    def __missing__(self, run: str) -> tuple[str, ...]:
        stems = []
        for word in split_words(run):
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
            fields = [list(chain.from_iterable(map(vocabulary.__getitem__, text.split()))) for text in column]
            usual_length = sum(map(len, fields)) / max(sum(map(bool, fields)), 1)
            for position, terms in enumerate(fields):
                share = weight / (1 - b + b * len(terms) / usual_length) if terms else 0.0
                for posting in map(postings.__getitem__, terms):
                    posting[position] = posting.get(position, 0.0) + share
        self._postings: dict[str, Scores] = {}
        for term, posting in postings.items():
            ceiling = (k1 + 1) * log(1 + (len(texts) - len(posting) + 0.5) / (len(posting) + 0.5))
            self._postings[term] = {
                position: ceiling * count / (count + k1) for position, count in posting.items()
            }
        self._stems = vocabulary.stems
        self._scaled = lru_cache(CACHED_POSTINGS)(self._scale)
        self._stand_ins = lru_cache(CACHED_WORDS)(self._find_stand_ins)

    def terms(self, words: Mapping[str, float]) -> dict[str, tuple[tuple[str, float], ...]]:
        """For each word of a question, the stems that it searches and how much each counts."""
        found: dict[str, tuple[tuple[str, float], ...]] = {}
        budget = MAX_LOOSE_WORDS
        for word, weight in words.items():
            if word in self._stems:
                found[word] = ((self._stems[word], weight),)
            elif weight == 1 and budget and self._match != "exact":
                budget -= 1
                found[word] = self._stand_ins(word)
        return found

    def score(self, terms: Sequence[tuple[str, float]]) -> Scores:
        weights = dict(sorted(terms, key=lambda term: term[1]))  # each stem once, at its greatest weight
        scores: Scores = {}
        for term, weight in sorted(weights.items(), key=lambda item: (len(self._postings[item[0]]), item[0])):
            posting = self._postings[term] if weight == 1 else self._scaled(term, weight)
            # Only the overlap needs a Python loop. The rest is copied in C, which is several times faster.
            sums = {
                position: scores[position] + posting[position] for position in scores.keys() & posting.keys()
            }
            scores.update(posting)
            scores.update(sums)
        return scores

    def _scale(self, term: str, weight: float) -> Scores:
        return {position: value * weight for position, value in self._postings[term].items()}

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._stems, typos=self._match == "fuzzy")

    def _find_stand_ins(self, word: str) -> tuple[tuple[str, float], ...]:
        if (term := self._stemmer(word)) in self._postings:
            return ((term, 1.0),)
        return self._spelling.stand_ins(word)
