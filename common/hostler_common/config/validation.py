"""Turns pydantic's complaints into problems that name a file, a key and a remedy."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError

from hostler_common.errors import Problem

_REMEDIES = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "int_parsing": "must be a whole number, with no separator or unit",
    "int_type": "must be a whole number",
    "int_from_float": "must be a whole number",
    "float_parsing": "must be a number, such as 0.5",
    "float_type": "must be a number",
    "string_type": "must be text; put it in quotes",
    "list_type": "must be a list",
    "dict_type": "must hold keys and values",
    "model_type": "must hold keys and values",
    "missing": "is missing; add it",
}


def problems_from(error: ValidationError, file: str) -> list[Problem]:
    """Turns pydantic's errors into problems. The offending value is left out, as it may be a secret."""
    problems = []
    for detail in error.errors(include_input=False):
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
        message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        problems.append(Problem(file, key.lstrip("."), _REMEDIES.get(detail["type"], message)))
    return problems


def unknown_key(key: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(key.lower(), list(known), n=1)
    return f"unknown key; did you mean {nearest[0]}?" if nearest else "unknown key; remove it"
