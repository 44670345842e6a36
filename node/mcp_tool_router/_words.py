"""Splits text into words, and says how well two words match."""

import re
import unicodedata
from difflib import SequenceMatcher
from typing import Literal

Match = Literal["exact", "prefix", "fuzzy"]

_GRAMMAR = """
a about above after again against all also am an and any are aren as at be because been before being below
between both but by can cannot could couldn did didn do does doesn doing don during each else etc few for
from further had has have haven having he hello her here hers herself hey hi him himself his how however if
in into is isn it its itself just kindly let lets ll me might mine more most much many must my myself no nor
not of once only or other our ours ourselves own please re same shall she should shouldn so some such than
thank thanks that the their theirs them themselves then there these they this those through to too under
until us ve very via was wasn we were what whats when where whether which while who whom whose why will with
within without won would wouldn you your yours yourself
"""
# Words that say little by themselves, but can tell `turn_on` from `turn_off`, or `get_x` from `set_x`.
_PARTICLES = "get find show give tell up down on off out over"

STOPWORDS = frozenset(_GRAMMAR.split())
PARTICLES = frozenset(_PARTICLES.split())

_ASCII_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
_CJK = r"\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
_SCRIPT_RUN = re.compile(rf"([{_CJK}]+)|([^\s{_CJK}]+)")


def split_words(text: str) -> list[str]:
    """Splits text into case-folded words, stopwords among them.

    Text in scripts without spaces gives pairs of characters.
    """
    if text.isascii():
        if text.isalpha() and text[1:].islower():  # one plain word, as most of a catalog's runs are
            return [text.lower()]
        return [word.lower() for word in _ASCII_WORD.findall(text) if len(word) > 1]
    words = []
    for ideographs, other in _SCRIPT_RUN.findall(_spaced(unicodedata.normalize("NFKC", text))):
        if ideographs:
            words += [ideographs[i : i + 2] for i in range(max(len(ideographs) - 1, 1))]
        elif other.isascii():
            words += split_words(other)
        elif len(other) > 1:
            words.append(other.casefold())
    return words


def _spaced(text: str) -> str:
    """Spaces in place of punctuation, and at camelCase humps. Combining marks stay with their letters."""
    characters = []
    previous = " "
    for character in text:
        if previous.islower() and character.isupper():
            characters.append(" ")
        characters.append(character if unicodedata.category(character)[0] in "LMN" else " ")
        previous = character
    return "".join(characters)


def tokenize(text: str) -> list[str]:
    """Returns the content words of a text.

    >>> tokenize("getSalesData for the_year")
    ['sales', 'data', 'year']
    """
    return [word for word in split_words(text) if word not in STOPWORDS and word not in PARTICLES]


def match_strength(query_word: str, doc_word: str, mode: Match = "fuzzy") -> float:
    """Returns 1.0 for equal words, 0.9 for a prefix, 0.7 for a similar spelling, and otherwise 0."""
    if query_word == doc_word:
        return 1.0
    shorter, longer = sorted((query_word, doc_word), key=len)
    if mode != "exact" and len(shorter) >= 3 and longer.startswith(shorter):
        return 0.9
    if mode == "fuzzy" and len(shorter) >= 5 and SequenceMatcher(None, query_word, doc_word).ratio() >= 0.8:
        return 0.7
    return 0.0
