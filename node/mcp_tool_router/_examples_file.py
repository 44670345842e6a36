"""Reads example requests from a file, as people save one."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from mcp_tool_router._examples import checked_requests
from mcp_tool_router._files import Columns, csv_cases, json_lines, lowered, parse_json, read_text

_COLUMNS = [Columns(name, "tool") for name in ("question", "questions", "example")]
_SHAPE = '{"tool": "NAME", "questions": ["...", "..."]}'


def load_examples(path: str | PathLike[str]) -> dict[str, tuple[str, ...]]:
    """Reads JSON Lines with `tool` and `questions`, or CSV with `tool` and `question`.

    A JSON object of lists will do too. A tool may have several lines or rows.
    """
    found: defaultdict[str, list[str]] = defaultdict(list)
    try:
        for origin, tool, requests in _entries(read_text(Path(path)), str(path)):
            found[tool.strip()] += checked_requests(requests, f"{origin}: the questions")
        if not found:
            raise ValueError(f"{path}: has no examples; add a line such as {_SHAPE}")
        return {
            tool: checked_requests(each, f"{path}: the examples of {tool!r}") for tool, each in found.items()
        }
    except TypeError as error:
        raise ValueError(str(error)) from None


def entry_of(record: Any, origin: str) -> tuple[str, str, Any]:
    """Returns a record's origin, its tool and its questions."""
    fields = lowered(record)
    requests = next((fields[columns.question] for columns in _COLUMNS if columns.question in fields), None)
    if not isinstance(tool := fields.get("tool"), str) or not tool.strip() or requests is None:
        raise ValueError(f"{origin}: lacks 'tool' or 'questions'; write it as {_SHAPE}")
    return origin, tool, requests


def _entries(text: str, file: str) -> Iterator[tuple[str, str, Any]]:
    if not text.strip():
        return
    is_json = Path(file).suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not (is_json or re.match(r'\s*(\[\s*)?\{\s*["}]', text)):
        for case in csv_cases(text, file, _COLUMNS):
            yield from ((case.origin, tool, case.question) for tool in case.expected)
    elif _is_record(text.strip().partition("\n")[0]):
        yield from (entry_of(record, origin) for origin, record in json_lines(text, file))
    elif isinstance(document := parse_json(text, file, allows_repeated_keys=False), list):
        yield from (entry_of(record, f"{file}, entry {number}") for number, record in enumerate(document, 1))
    elif not isinstance(document, dict) or isinstance(lowered(document).get("tool"), str):
        yield entry_of(document, file)
    else:
        yield from ((f"{file}, {tool!r}", tool, requests) for tool, requests in document.items())


def _is_record(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return not lowered(json.loads(line)).keys().isdisjoint(("tool", "questions"))
    return False
