"""English stemming by the rules of Porter's second algorithm, in the standard library alone."""

import re

_VOWEL = re.compile(r"[aeiouy]")
_REGION = re.compile(r"[^aeiouy]*[aeiouy]+[^aeiouy]")
_FIRST_REGION = re.compile(r"gener|commun|arsen|univers|organ|inter|emerg|[^aeiouy]*[aeiouy]+[^aeiouy]")
_SHORT_SYLLABLE = re.compile(r"(?:[^aeiouy][aeiouy][^aeiouywxY]|^[aeiouy][^aeiouy])$")
_CONSONANT_Y = re.compile(r"(?<![^aeiouy])y")

_IRREGULAR = {
    **{
        word: word
        for word in ("news", "sky", "atlas", "bias", "cosmos", "series", "species", "canvas", "early")
    },
    "skies": "sky",
    "dying": "die",
    "lying": "lie",
    "tying": "tie",
    "analysis": "analyz",
    "analyses": "analyz",
    "people": "person",
    "children": "child",
    "ads": "ad",
    "men": "man",
    "women": "woman",
    "indices": "index",
}
_DERIVED = {
    "ization": "ize",
    "ational": "ate",
    "fulness": "ful",
    "ousness": "ous",
    "iveness": "ive",
    "tional": "tion",
    "biliti": "ble",
    "lessli": "less",
    "entli": "ent",
    "ation": "ate",
    "alism": "al",
    "aliti": "al",
    "ousli": "ous",
    "iviti": "ive",
    "fulli": "ful",
    "enci": "ence",
    "anci": "ance",
    "abli": "able",
    "izer": "ize",
    "ator": "ate",
    "alli": "al",
    "logi": "log",
    "bli": "ble",
    **{f"{letter}li": letter for letter in "cdeghkmnrt"},
}
_ADJECTIVAL = {"alize": "al", "icate": "ic", "iciti": "ic", "ical": "ic", "ness": "", "ful": ""}
# Each tuple has its longer suffixes first, as the longest that fits decides.
_DERIVED_SUFFIXES = tuple(_DERIVED)
_ADJECTIVAL_SUFFIXES = tuple(_ADJECTIVAL)
_RESIDUES = (
    *("ement", "ative", "ance", "ence", "able", "ible", "ment", "sion", "tion", "ant", "ent"),
    *("ism", "ate", "iti", "ous", "ive", "ize", "al", "er", "ic"),
)


def stem(word: str) -> str:
    if word in _IRREGULAR or len(word) < 4 or not word.isascii():
        return _IRREGULAR.get(word, word)
    if "y" in word:
        word = _CONSONANT_Y.sub("Y", word)
    first = found.end() if (found := _FIRST_REGION.match(word)) else len(word)
    second = found.end() if (found := _REGION.match(word, first)) else len(word)

    word = _without_inflection(word, first)
    for suffixes, replacements in ((_DERIVED_SUFFIXES, _DERIVED), (_ADJECTIVAL_SUFFIXES, _ADJECTIVAL)):
        if word.endswith(suffixes):
            suffix = next(filter(word.endswith, suffixes))
            # In "-logi" and "-tli" the first letter is only context, and may lie before the region.
            if (
                len(word) - len(suffix) + (suffix == "logi" or (len(suffix) == 3 and suffix[1:] == "li"))
                >= first
            ):
                word = word[: -len(suffix)] + replacements[suffix]
    if word.endswith(_RESIDUES):
        suffix = next(filter(word.endswith, _RESIDUES))
        kept = len(word) - (3 if suffix.endswith("ion") else len(suffix))
        if kept >= second:
            word = word[:kept]
    last = len(word) - 1
    is_silent_e = word[-1] == "e" and (
        last >= second or (last >= first and not _SHORT_SYLLABLE.search(word[:-1]))
    )
    if is_silent_e or (last >= second and word.endswith("ll")):
        word = word[:-1]
    return word.lower()


def _without_inflection(word: str, first: int) -> str:
    if word.endswith("sses"):
        word = word[:-2]
    elif word.endswith(("ies", "ied")):
        word = word[:-2] if len(word) > 4 else word[:-1]
    elif word[-1] == "s" and word[-2] not in "su":
        word = word[:-1]

    if word.endswith("eed"):
        word = word[:-1] if len(word) - 3 >= first else word
    elif word.endswith(("ed", "ing")):
        root = word[: -2 if word[-1] == "d" else -3]
        if len(root) > 1 and _VOWEL.search(root):
            if root.endswith(("at", "bl", "iz")) or (first >= len(root) and _SHORT_SYLLABLE.search(root)):
                root += "e"
            elif len(root) > 3 and root[-1] == root[-2] and root[-1] in "bdfgmnprt":
                root = root[:-1]
            word = root
    if word[-1] in "yY" and len(word) > 2 and word[-2] not in "aeiouy":
        word = word[:-1] + "i"
    return word
