"""Cuts a question down to what is worth searching, and splits it into its sentences."""

import re

from mcp_tool_router._words import PARTICLES, STOPWORDS, split_words

MAX_CHARACTERS = 4000
MAX_SCANNED = 128 * 1024
MAX_SENTENCES = 8
MIN_SENTENCE_WORDS = 3
FILLER_WEIGHT = 0.3

_FILLER_WORDS = """
want need help like know provide assist assistance use using make try trying looking look able way one
something anything thing things good best really sure also additionally finally lastly next last first now
previous currently specific specifically possible great ok okay yes well going go take see interested
wondering today tomorrow yesterday week month year
"""
_FILLER = frozenset(_FILLER_WORDS.split()) | PARTICLES
_BLOB = re.compile(r"(?<![A-Za-z0-9+/=])[A-Za-z0-9+/=]{60,}+")
_SENTENCE_END = re.compile(r"(?<=[.!?;])[\"')]?\s+|\n+|(?<=[\u3002\uff01\uff1f])")


def _ends(text: str, size: int) -> str:
    """Cuts a long text to its start and end, as a question is seldom inside what was pasted."""
    return text if len(text) <= size else f"{text[: size // 2]}\n{text[-size // 2 :]}"


def trimmed(text: str) -> str:
    return _ends(_BLOB.sub(" ", _ends(text, MAX_SCANNED)), MAX_CHARACTERS)


def sentences(text: str) -> list[str]:
    """Splits a text into sentences, each of which may ask for another tool.

    It is empty unless there are several.
    """
    found = [
        part
        for part in _SENTENCE_END.split(text)
        if len(part.split()) >= MIN_SENTENCE_WORDS or not part.isascii()
    ]
    return found[:MAX_SENTENCES] if len(found) > 1 else []


def weighted_words(text: str) -> dict[str, float]:
    words = [word for word in split_words(text) if word not in STOPWORDS]
    if PARTICLES.issuperset(words):
        return {}
    return {word: 0.1 if word.isdigit() else FILLER_WEIGHT if word in _FILLER else 1.0 for word in words}
