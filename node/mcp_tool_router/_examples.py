"""Example requests: the words in which users might ask for each tool. They are only ever ranked by."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

MAX_EXAMPLES = 100  # for one tool
MAX_EXAMPLE_CHARACTERS = 1000
NAMED_TOOLS = 5
# Examples are taken for another tool's if they fit their own less than this share as well.
MISPLACED_RATIO = 0.35
MISPLACED_WEIGHT = 0.15  # They still count a little, as a person may have meant them.

Examples = Mapping[str, Iterable[str]]  # by tool name


def checked_examples(examples: Examples | None) -> dict[str, tuple[str, ...]]:
    """Returns a copy without blanks and repeats. Raises TypeError or ValueError."""
    if not isinstance(examples := {} if examples is None else examples, Mapping):
        raise TypeError('examples must be a mapping, as in examples={"get_sales": ["how is business?"]}')
    return {
        tool: checked_requests(requests, f"the examples of {tool!r}") for tool, requests in examples.items()
    }


def checked_requests(given: object, place: str) -> tuple[str, ...]:
    requests: list[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        requests = list(given)
    if not all(isinstance(request, str) for request in requests):
        raise TypeError(f"{place} must be a list of texts")
    distinct = tuple(dict.fromkeys(filter(None, (" ".join(request.split()) for request in requests))))
    if len(distinct) > MAX_EXAMPLES:
        raise ValueError(f"{place} number over {MAX_EXAMPLES}; keep the most varied")
    if any(len(request) > MAX_EXAMPLE_CHARACTERS for request in distinct):
        raise ValueError(f"{place} have one of over {MAX_EXAMPLE_CHARACTERS:,} characters; shorten it")
    return distinct


def some_of(names: Collection[str]) -> str:
    """Names the first few tools, for a message."""
    first = sorted(map(repr, names))[:NAMED_TOOLS]
    return ", ".join(first) + (", ..." if len(names) > NAMED_TOOLS else "")
