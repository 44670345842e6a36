"""The patterns by which a key names its models and tools. Only `*` is special, and case counts."""

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache

Patterns = tuple[str, ...]  # with none, every name matches


def matches(patterns: Patterns, name: str) -> bool:
    return not patterns or _compiled(patterns).match(name) is not None


def restricts(patterns: Patterns) -> bool:
    return bool(patterns) and "*" not in patterns


@lru_cache(4096)
def _compiled(patterns: Sequence[str]) -> re.Pattern[str]:
    # fnmatch's expressions never backtrack, however many stars a pattern has.
    literal = (re.sub(r"[?\[]", r"[\g<0>]", pattern) for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, literal)))
