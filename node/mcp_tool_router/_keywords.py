"""BM25F over a catalog: one posting list per stem, with every weight worked out in advance."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import chain, repeat
from math import log
from operator import itemgetter
from string import punctuation

from mcp_tool_router._examples import MISPLACED_RATIO, MISPLACED_WEIGHT
from mcp_tool_router._postings import Scores, Terms, fastest_postings
from mcp_tool_router._spelling import Spelling
from mcp_tool_router._stemmer import stem
from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import STOPWORDS, Match, split_words

# In the order of ToolText.
FIELD_WEIGHTS = (4.0, 1.0, 1.0, 0.5, 0.3)
EXAMPLES_WEIGHT = 0.9
EXAMPLES_B = 0.95
USUAL_EXAMPLES = 5  # More for each tool weigh no more together.
NO_EXAMPLES_BOOST = 0.7  # It keeps a tool without examples as findable as it is when no tool has any.
RIVAL_SCORE = 2.2  # This is about what two rare words of a tool's name score, over ln(tools + 1).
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


def _add_field(
    counts: defaultdict[str, Scores], fields: Sequence[list[str]], weights: Iterable[float], b: float
) -> None:
    """Adds each tool's terms in one field to their counts, normalized by the field's length."""
    usual_length = sum(map(len, fields)) / max(sum(map(bool, fields)), 1)
    for position, (terms, weight) in enumerate(zip(fields, weights, strict=False)):
        share = weight / (1 - b + b * len(terms) / usual_length) if terms else 0.0
        for term in terms:
            posting = counts[term]
            if position in posting:
                posting[position] += share
            else:
                posting[position] = share


class KeywordIndex:
    def __init__(
        self, texts: Sequence[ToolText], examples: Sequence[Sequence[str]], match: Match, k1: float, b: float
    ) -> None:
        """`examples` has each tool's."""
        self._match = match
        self._stemmer: Callable[[str], str] = str if match == "exact" else stem
        self._tools = len(texts)
        vocabulary = _Vocabulary(self._stemmer)
        counts: defaultdict[str, Scores] = defaultdict(dict)
        for weight, column in zip(FIELD_WEIGHTS, zip(*texts, strict=True), strict=False):
            _add_field(counts, list(map(vocabulary.terms, column)), repeat(weight), b)
        self._weigh(counts, k1)
        self._stems = vocabulary.stems
        if any(examples):
            self._add_examples(counts, [list(map(vocabulary.terms, each)) for each in examples], k1)
        self._stand_ins = lru_cache(CACHED_WORDS)(self._find_stand_ins)

    def common_words(self, limit: int) -> dict[str, str]:
        """Returns a word for each of the stems that the most tools have, up to a limit."""
        words = {term: word for word, term in reversed(self._stems.items()) if word.isalpha()}
        return {term: words[term] for term in nlargest(limit, sorted(words), key=self._sizes.__getitem__)}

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

    def _weigh(self, counts: Mapping[str, Scores], k1: float) -> None:
        self._sizes = {term: len(posting) for term, posting in counts.items()}
        weighted: dict[str, Scores] = {}
        for term, posting in counts.items():
            ceiling = (k1 + 1) * log(1 + (self._tools - len(posting) + 0.5) / (len(posting) + 0.5))
            weighted[term] = {position: ceiling * count / (count + k1) for position, count in posting.items()}
        self._postings = fastest_postings(weighted, self._tools)

    def _add_examples(
        self, counts: defaultdict[str, Scores], examples: Sequence[list[list[str]]], k1: float
    ) -> None:
        """Adds a field for each tool's examples. Other weights follow the share of tools that have any."""
        described = [tool for tool, each in enumerate(examples) if each]
        trust = {
            tool: MISPLACED_WEIGHT if self._is_misplaced(tool, examples[tool]) else 1.0 for tool in described
        }
        share = sum(trust.values()) / self._tools
        for posting in counts.values():
            for tool in posting:
                posting[tool] *= 1 + NO_EXAMPLES_BOOST * share * (1 - trust.get(tool, 0))
        weight = EXAMPLES_WEIGHT * min(USUAL_EXAMPLES * len(described) / sum(map(len, examples)), 1)
        fields = [list(chain.from_iterable(each)) for each in examples]
        _add_field(counts, fields, [weight * trust.get(tool, 0) for tool in range(self._tools)], EXAMPLES_B)
        # Examples double a tool's words, so a word must come twice as often to be saturated.
        self._weigh(counts, k1 * (1 + share))

    def _is_misplaced(self, tool: int, examples: list[list[str]]) -> bool:
        """Returns whether a tool's examples plainly describe another. The index must not have any yet."""
        terms = [(term, 1) for term in chain.from_iterable(examples) if term in self._sizes]
        fit = self.score(terms, 1, [tool])
        best = max(fit.values(), default=0)
        return best >= RIVAL_SCORE * log(self._tools + 1) and fit.get(tool, 0) < MISPLACED_RATIO * best

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._stems, typos=self._match == "fuzzy")

    def _find_stand_ins(self, word: str) -> tuple[tuple[str, float], ...]:
        if (term := self._stemmer(word)) in self._sizes:
            return ((term, 1.0),)
        return self._spelling.stand_ins(word)
