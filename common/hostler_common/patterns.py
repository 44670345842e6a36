"""The patterns by which a key or a group names its models and tools. Case counts.

`*` stands for any text. In a NameFilter, a pattern that begins with `!` excludes, wherever it stands.
"""

import fnmatch
import re
from functools import lru_cache
from typing import NamedTuple

Patterns = tuple[str, ...]


class NameFilter(NamedTuple):
    """Allows the names that a key's patterns allow, and those of at least one of its person's groups.

    An empty list of patterns allows every name, and so does an empty list of groups.
    """

    of_key: Patterns = ()
    of_groups: tuple[Patterns, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.of_key or self.of_groups)

    @property
    def hides_any(self) -> bool:
        return _hides_any(self.of_key) or (bool(self.of_groups) and all(map(_hides_any, self.of_groups)))

    def allows(self, name: str, other_name: str = "") -> bool:
        """An exclusion also counts if it matches `other_name`."""
        return _allows(self.of_key, name, other_name) and (
            not self.of_groups or any(_allows(patterns, name, other_name) for patterns in self.of_groups)
        )


EVERY_NAME = NameFilter()


def matches(patterns: Patterns, name: str) -> bool:
    """Returns whether any of the patterns fits the name. Only `*` is special here."""
    return _compiled(patterns).match(name) is not None


def _allows(patterns: Patterns, name: str, other_name: str) -> bool:
    if not patterns:
        return True
    included, excluded = _included_and_excluded(patterns)
    return bool(included.match(name)) and not (excluded.match(name) or excluded.match(other_name or name))


def _hides_any(patterns: Patterns) -> bool:
    return bool(patterns) and ("*" not in patterns or any(each.startswith("!") for each in patterns))


@lru_cache(4096)
def _included_and_excluded(patterns: Patterns) -> tuple[re.Pattern[str], re.Pattern[str]]:
    return (
        _compiled(tuple(each for each in patterns if not each.startswith("!"))),
        _compiled(tuple(each[1:] for each in patterns if each.startswith("!"))),
    )


@lru_cache(4096)
def _compiled(patterns: Patterns) -> re.Pattern[str]:
    # fnmatch's expressions never backtrack, however many stars a pattern has.
    literal = (re.sub(r"[?\[]", r"[\g<0>]", pattern) for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, literal)) or "(?!)")
