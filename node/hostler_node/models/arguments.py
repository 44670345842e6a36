"""Reads a flag's value from a command line. The last one counts, as it does for the engines. No I/O."""

import re
from collections.abc import Sequence


def flag_values(arguments: Sequence[str], *flags: str) -> list[str]:
    values = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, *joined = re.split(r"[=\s]+", word, maxsplit=1)
        if flag in flags:
            values.append(joined[0] if joined else following)
    return values


def flag_value(arguments: Sequence[str], *flags: str) -> str:
    return ["", *flag_values(arguments, *flags)][-1]


def flag_number(arguments: Sequence[str], *flags: str) -> int | None:
    value = flag_value(arguments, *flags)
    return int(value) if re.fullmatch(r"-?\d{1,9}", value) else None
