"""Splits a command line that was pasted from a shell script into its words. No I/O."""

import re
import shlex

_TOKEN = re.compile(
    r"""'[^']*'|"(?:[^"\\]|\\.)*"
    # YAML folds the line break after a backslash into a space, unless the text is a | block.
    |(?P<continuation>\\[ \t\r]*(?:\n|\Z)|(?<!\S)\\(?=\s)|\\[ ]+(?=-))
    |\\.
    |(?P<comment>(?<!\S)\#[^\n]*)
    |(?P<operator>(?<!\S)(?:&&?|\|\|?|;|[12&]?>>?(?:&[12])?)(?!\S))
    """,
    re.VERBOSE | re.DOTALL,
)
_HOME = re.compile(r"(^|=)\$(?:HOME|\{HOME\})(?=/)")
_VARIABLE = re.compile(r"\$\{?([A-Z_][A-Z0-9_]*)\b\S*")


def split_words(text: str) -> list[str]:
    """Raises ValueError, with the remedy, for what only a shell could do."""

    def replacement(found: re.Match[str]) -> str:
        if found["operator"]:
            raise ValueError(f"has {found['operator']}, but no shell runs it; remove that part")
        if found["comment"] and "\n" not in text.strip() and re.search(r"\s-", found["comment"]):
            raise ValueError("has a # that would hide the flags after it; remove the comment")
        return " " if found["continuation"] or found["comment"] else found[0]

    plain = _TOKEN.sub(replacement, text)
    try:
        words = [_HOME.sub(r"\1~", word) for word in shlex.split(plain)]
    except ValueError:
        raise ValueError("has a quote that is not closed; close it, or write a list") from None
    if variable := next(filter(None, map(_VARIABLE.fullmatch, words)), None):
        remedy = f'write its value; a command also takes "{{port}}" and ${{env:{variable[1]}}}'
        raise ValueError(f"has ${variable[1]}, but no shell fills that in; {remedy}")
    return words
