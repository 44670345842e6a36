"""Reads catalogs and labelled questions from files, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

MAX_TITLE_ROWS = 20
_COLUMNS = ("question", "expected")


@dataclass(frozen=True)
class Case:
    question: str
    expected: tuple[str, ...]
    origin: str = field(default="", compare=False, repr=False)  # its file and line, for messages


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path}: is not UTF-8 text; save it as UTF-8") from None


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not valid JSON ({error})") from None


def load_tools(path: str | PathLike[str]) -> list[Any]:
    """A JSON array of tools, or an object with one under `tools`."""
    document = _parse_json(read_text(Path(path)), str(path))
    if isinstance(document, dict):
        holder = document["result"] if isinstance(document.get("result"), dict) else document
        document = next((value for key, value in holder.items() if key.strip().lower() == "tools"), None)
    if not isinstance(document, list):
        raise ValueError(f'{path}: expected a JSON array of tools, or an object with a "tools" array')
    return document


def load_cases(path: str | PathLike[str]) -> list[Case]:
    """JSON Lines if the name ends in `.jsonl`, and otherwise CSV with `question` and `expected` columns."""
    file = Path(path)
    read = _jsonl_cases if file.suffix.lower() in (".jsonl", ".ndjson") else _csv_cases
    cases = list(read(read_text(file), str(path)))
    if not cases:
        raise ValueError(f"{path}: has no cases; add a question with its expected tool")
    return cases


def _case(question: Any, expected: Any, origin: str) -> Case:
    names = expected.split("|") if isinstance(expected, str) else expected
    if not isinstance(question, str) or not question.strip():
        raise ValueError(
            f"{origin}: 'question' is missing or empty; each case needs 'question' and 'expected'"
        )
    if (
        not isinstance(names, list)
        or not all(isinstance(name, str) for name in names)
        or not "".join(names).strip()
    ):
        raise ValueError(f"{origin}: 'expected' is missing or empty; name a tool, or several joined by |")
    return Case(
        question.strip(), tuple(dict.fromkeys(name.strip() for name in names if name.strip())), origin
    )


def _jsonl_cases(text: str, file: str) -> Iterator[Case]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            origin = f"{file}, line {number}"
            record = _parse_json(line, origin)
            fields = (
                {key.strip().lower(): value for key, value in record.items()}
                if isinstance(record, dict)
                else {}
            )
            yield _case(fields.get("question"), fields.get("expected"), origin)


def _csv_cases(text: str, file: str) -> Iterator[Case]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(lines, file)
    question, expected = map(header.index, _COLUMNS)
    rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    line = start + 2
    try:
        for row in rows:
            origin, first, line = f"{file}, line {line}", line, start + 2 + rows.line_num
            cells = [cell.strip() for cell in row] + [""] * len(header)
            if not any(cells) or [cell.lower() for cell in cells[: len(header)]] == header:
                continue
            if any(cells[len(header) :]):
                if delimiter != "|" or expected != len(header) - 1:
                    raise ValueError(
                        f"{origin}: has more cells than the header; quote text that holds {delimiter!r}"
                    )
                cells[expected] = "|".join(cells[expected:])
            if line - first > 1 and "".join(lines[first - 1 : line - 1]).count('"') % 2:
                raise ValueError(f"{origin}: a quotation mark is never closed; close or double it")
            yield _case(cells[question], cells[expected], origin)
    except csv.Error as error:
        raise ValueError(f"{file}, line {line}: not valid CSV ({error})") from None


def _find_header(lines: list[str], file: str) -> tuple[int, str, list[str]]:
    """The header names its own separator, and whatever stands above it is a title."""
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for delimiter in ",;\t|":
            header = [re.sub(r'^[\s"]+|[\s"]+$', "", cell).lower() for cell in line[:10_000].split(delimiter)]
            if all(column in header for column in _COLUMNS):
                if any(header.count(column) > 1 for column in _COLUMNS):
                    raise ValueError(
                        f"{file}, line {number + 1}: 'question' or 'expected' is there twice; keep one"
                    )
                while not header[-1]:
                    header.pop()
                return number, delimiter, header
    raise ValueError(
        f"{file}: has no header with the columns 'question' and 'expected'; add one, and save as UTF-8"
    )
