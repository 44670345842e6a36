"""Parses an engine's command line, so that each flag is known by one name however it is spelled. No I/O."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum, auto
from typing import NamedTuple

_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:(=|\s+)(.*))?", re.DOTALL)


class Meaning(StrEnum):
    """What a flag is to Hostler. The first five have the names of their fields in `Weights`."""

    MODEL = auto()
    EMBEDDER = auto()
    PROJECTOR = auto()
    DRAFT = auto()
    CHAT_TEMPLATE = auto()
    HUB_MODEL = auto()
    HUB_FILE = auto()
    OTHER_SOURCE = auto()  # The engine would fetch weights that Hostler cannot see.
    CONTEXT = auto()
    SLOTS = auto()
    PARALLELISM = auto()  # The product of these is the number of GPUs.
    HOSTS = auto()
    MEMORY_FRACTION = auto()
    DEVICE_NUMBERS = auto()
    NAME = auto()
    KEY = auto()
    ADDRESS = auto()
    LISTENER = auto()  # It changes how the engine listens, or opens another way in.
    CONFIG = auto()  # It names a YAML file of further flags.
    OTHER = auto()


class Flag(NamedTuple):
    name: str  # Its main spelling. The words before the first flag have the name "".
    values: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # These give it to the engine. A variable or a config file has none.
    meaning: Meaning = Meaning.OTHER

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""

    def with_value(self, value: str) -> "Flag":
        return self._replace(values=(value,), words=(self.words[0].partition("=")[0], value))


class Flags(list[Flag]):
    """Where a flag is repeated, the last one counts, as it does for the engines."""

    def has(self, *names: str) -> bool:
        return any(flag.name in names for flag in self)

    def values(self, name: str) -> list[str]:
        return [flag.value for flag in self if flag.name == name]

    def value(self, name: str) -> str:
        return ["", *self.values(name)][-1]

    def number(self, name: str) -> int | None:
        return parse_count(self.value(name))

    def meaning(self, meaning: Meaning) -> list[Flag]:
        """Returns the last flag of each name that has this meaning."""
        return list({flag.name: flag for flag in self if flag.meaning is meaning}.values())


class Syntax:
    """How one engine spells its flags."""

    def __init__(
        self,
        program: str,
        table: Mapping[Meaning, str],
        *,
        uses_argparse: bool = True,
        variable_prefix: str = "",
        usual_fraction: float = 0,
        fraction_of_use: float = 1,
        listens_everywhere: bool = False,
    ) -> None:
        """`program` matches the file name, module or image that starts the engine.

        In `table`, commas separate the flags, and each has its spellings with the main one first.
        `usual_fraction` is its memory fraction if none is given, and `fraction_of_use` is how much of the
        memory that it really takes that fraction stands for.
        """
        self.usual_fraction = usual_fraction
        self.fraction_of_use = fraction_of_use
        self.listens_everywhere = listens_everywhere
        self._program = re.compile(rf"(.*[/\\])?({program})", re.IGNORECASE)
        self._uses_argparse = uses_argparse
        self._variable_prefix = variable_prefix
        self._known = {
            spelling: (group.split()[0], meaning)
            for meaning, groups in table.items()
            for group in groups.split(",")
            for spelling in group.split()
        }

    def is_program(self, word: str) -> bool:
        return self._program.fullmatch(word) is not None

    def parse(self, words: Sequence[str]) -> Flags:
        groups: list[list[str]] = [[]]
        for word in words:
            if _FLAG.fullmatch(word):
                groups.append([])
            groups[-1].append(word)
        leading = [Flag("", tuple(groups[0]), tuple(groups[0]))] if groups[0] else []
        return Flags([*leading, *map(self._flag, groups[1:])])

    def from_variables(self, env: Mapping[str, str]) -> Flags:
        prefix = self._variable_prefix
        return Flags(
            self.named(name if name in self._known else "--" + name.removeprefix(prefix).lower(), value)
            for name, value in env.items()
            if prefix and name.startswith(prefix)
        )

    def named(self, spelling: str, *values: str) -> Flag:
        """Returns a flag that reaches the engine by some other way than its command line."""
        name, meaning = self._look_up(spelling)
        return Flag(name, values, (), meaning)

    def _flag(self, words: list[str]) -> Flag:
        found = _FLAG.fullmatch(words[0])
        assert found is not None
        spelling, separator, joined = found.groups()
        values = (*([joined] if separator else []), *words[1:])
        is_understood = separator is None or (separator == "=" and self._uses_argparse)
        return self.named(spelling, *values)._replace(
            words=tuple(words) if is_understood else (spelling, *values)
        )

    def _look_up(self, spelling: str) -> tuple[str, Meaning]:
        if not spelling.startswith("--"):
            return self._known.get(spelling, (spelling, Meaning.OTHER))
        spelling = spelling.replace("_", "-")
        if spelling not in self._known and self._uses_argparse:  # It takes any unique beginning of a flag.
            meant = {flag for known, flag in self._known.items() if known.startswith(spelling)}
            if len(meant) == 1:
                return meant.pop()
        return self._known.get(spelling, (spelling, Meaning.OTHER))


def words_of(flags: Iterable[Flag]) -> tuple[str, ...]:
    return tuple(word for flag in flags for word in flag.words)


def parse_count(text: str) -> int | None:
    """Parses a whole number. As in vLLM, `32k` is 32,000 and `32K` is 32,768."""
    found = re.fullmatch(r"(-?\d{1,15}(?:\.\d{1,9}(?=.))?)([kmgKMG]?)", text.strip(), re.ASCII)
    if found is None:
        return None
    power = " kmg".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)
