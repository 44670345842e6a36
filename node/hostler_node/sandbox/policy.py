"""Turns what a child may and may not reach into Landlock's rules. Blocking.

Landlock can only allow, and a rule on a folder covers all beneath it. So a folder that holds something
protected gets no rule of its own, and each of its other entries gets one. An entry that is made there
later stays out of reach, and the child can make none itself.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hostler_node.sandbox.landlock import FileAccess, Rule

MAX_LINKS = 8  # in a chain that leads to a protected path


class Limit(NamedTuple):
    """The most that a child may do beneath a path or, with `names`, to the matching entries of a folder."""

    path: Path
    access: FileAccess
    names: re.Pattern[str] | None = None

    def is_exceeded_by(self, grant: Rule) -> bool:
        path, access = grant
        if access <= self.access:
            return False
        # Compared as text, as there may be thousands of grants for each limit.
        granted, limited = os.path.join(path, ""), os.path.join(self.path, "")
        if limited.startswith(granted):
            return True
        entry = granted.removeprefix(limited).partition(os.sep)[0]
        return granted.startswith(limited) and (self.names is None or bool(self.names.fullmatch(entry)))


class SandboxPolicy:
    """The rules for one child.

    Everything can be read and nothing written, until it is told otherwise. The nearest rule holds.

    Protect first, and allow afterwards.
    """

    def __init__(self) -> None:
        self._limits: dict[Path, FileAccess] = {}
        self._patterns: dict[Path, list[tuple[re.Pattern[str], FileAccess, bool]]] = defaultdict(list)
        self._fixed: set[Path] = set()
        self._sealed: set[Path] = set()
        self._allowed: dict[Path, FileAccess] = {}

    def withhold(self, path: Path, access: FileAccess) -> Path:
        """Limits a path, unless that path itself is then allowed. Returns where it really is."""
        real = _real(path)
        self._limits[real] = min(access, self._limits.get(real, access))
        for link in _links_to(path):  # or one could be replaced with a link to somewhere else
            self._limits.setdefault(link, FileAccess.READ)
        return real

    def fix(self, path: Path, access: FileAccess) -> None:
        """Limits a path for good. What is beneath it can still be allowed."""
        self._fixed.add(self.withhold(path, access))

    def seal(self, path: Path, access: FileAccess) -> None:
        """Limits a path for good, with all that is beneath it."""
        self._sealed.add(self.withhold(path, access))

    def limit_names(self, folder: Path, pattern: str, access: FileAccess, *, seals: bool) -> None:
        """Limits the entries of a folder whose names match, now or later."""
        self._patterns[_real(folder)].append((re.compile(pattern, re.IGNORECASE | re.DOTALL), access, seals))

    def allow(self, path: Path, access: FileAccess, *, is_own: bool = False) -> None:
        """Grants access to a path that is neither fixed nor sealed, or that was made for this child."""
        real = _real(path)
        if is_own or not (real in self._fixed or any(map(self._is_sealed, (real, *real.parents)))):
            self._allowed[real] = max(access, self._allowed.get(real, access))

    def limits(self) -> frozenset[Limit]:
        by_name = [
            Limit(folder, access, names)
            for folder, patterns in self._patterns.items()
            for names, access, _ in patterns
        ]
        return frozenset([*(Limit(path, access) for path, access in self._limits.items()), *by_name])

    def grants(self) -> list[Rule]:
        least: dict[Path, FileAccess] = {}  # by folder, of all that is limited beneath it
        leads: dict[Path, set[str]] = defaultdict(set)  # by folder, the entries that lead to a rule
        ruled = [
            (path, max(access, self._allowed.get(path, access))) for path, access in self._limits.items()
        ]
        ruled += [(folder / "*", access) for folder, each in self._patterns.items() for _, access, _ in each]
        for path, access in [*ruled, *((path, FileAccess.WRITE) for path in self._allowed)]:
            for entry, folder in zip((path, *path.parents), path.parents, strict=False):
                least[folder] = min(access, least.get(folder, access))
                leads[folder].add(entry.name)

        def walk(path: Path, inherited: FileAccess, granted: FileAccess) -> Iterator[Rule]:
            access = min([self._limits.get(path, inherited), *(each for each, _ in self._matches(path))])
            access = max(access, self._allowed.get(path, access))
            if (whole := min(access, least.get(path, access))) > granted:
                yield str(path), int(granted := whole)
            if path in least:
                for name in leads[path].union(_names_in(path) if access > granted else ()):
                    yield from walk(path / name, access, granted)

        return list(walk(Path("/"), FileAccess.READ, FileAccess.NONE))

    def _matches(self, path: Path) -> Iterator[tuple[FileAccess, bool]]:
        for pattern, access, seals in self._patterns.get(path.parent, ()):
            if pattern.fullmatch(path.name):
                yield access, seals

    def _is_sealed(self, path: Path) -> bool:
        return path in self._sealed or any(seals for _, seals in self._matches(path))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _links_to(path: Path, depth: int = MAX_LINKS) -> Iterator[Path]:
    for each in filter(os.path.islink, (path, *path.parents) if depth else ()):
        yield (link := _real(each.parent) / each.name)
        with suppress(OSError):
            yield from _links_to(link.parent / os.readlink(link), depth - 1)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
