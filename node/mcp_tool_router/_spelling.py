"""Finds what a word that the catalog lacks was probably meant to be."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from math import sqrt

TYPO_WEIGHT = 0.9
PREFIX_WEIGHT = 0.5
MIN_TYPO_LETTERS = 5
TWO_TYPOS_LETTERS = 9
MIN_PREFIX_LETTERS = 3
MAX_CANDIDATES = 3
MAX_WORD_LETTERS = 30


def _letters(word: str) -> int:
    return sum({1 << (ord(letter) & 31) for letter in word})


def within_edits(a: str, b: str, edits: int) -> bool:
    """Counts an insertion, a deletion, a substitution or a swap of neighbours as one edit."""
    if abs(len(a) - len(b)) > edits:
        return False
    shared, limit = 0, min(len(a), len(b))
    while shared < limit and a[shared] == b[shared]:
        shared += 1
    if shared == limit:
        return True
    a, b = a[shared:], b[shared:]
    options = [(a[1:], b[1:]), (a[1:], b), (a, b[1:])]
    if a[:2] == b[1::-1]:
        options.append((a[2:], b[2:]))
    if edits <= 1:
        return edits == 1 and any(x == y for x, y in options)
    return any(within_edits(x, y, edits - 1) for x, y in options)


class Spelling:
    def __init__(self, terms: Mapping[str, str], *, typos: bool) -> None:
        """`terms` maps each word of the catalog to its stem."""
        self._terms = terms
        self._sorted = sorted(terms)
        self._by_shape: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
        for word in self._sorted if typos else ():
            if len(word) >= MIN_TYPO_LETTERS - 1:
                self._by_shape[word[0], len(word)].append((_letters(word), word))

    def stand_ins(self, word: str) -> tuple[tuple[str, float], ...]:
        """Stems to search in its place. The more there are, the less each counts."""
        if not MIN_PREFIX_LETTERS <= len(word) <= MAX_WORD_LETTERS:
            return ()
        found: dict[str, float] = {}
        for words, weight in ((self._relatives(word), PREFIX_WEIGHT), (self._respellings(word), TYPO_WEIGHT)):
            terms = list(dict.fromkeys(self._terms[candidate] for candidate in words))[:MAX_CANDIDATES]
            found.update((term, weight / sqrt(len(terms))) for term in terms)
        return tuple(found.items())

    def _relatives(self, word: str) -> list[str]:
        start = bisect_left(self._sorted, word)
        longer = [other for other in self._sorted[start : start + 20] if other.startswith(word)]
        shorter = [
            word[:end] for end in range(len(word) - 1, MIN_PREFIX_LETTERS, -1) if word[:end] in self._terms
        ]
        return shorter[:1] + sorted(longer, key=len)

    def _respellings(self, word: str) -> list[str]:
        if len(word) < MIN_TYPO_LETTERS:
            return []
        edits = 2 if len(word) >= TWO_TYPOS_LETTERS else 1
        letters = _letters(word)
        # One edit changes at most two members of a word's set of letters, which rules out most cheaply.
        near = [
            other
            for length in range(len(word) - edits, len(word) + edits + 1)
            for other_letters, other in self._by_shape.get((word[0], length), ())
            if (letters ^ other_letters).bit_count() <= 2 * edits
        ]
        found = [other for other in near if within_edits(word, other, 1)]
        return found or [other for other in near if edits == 2 and within_edits(word, other, 2)]
