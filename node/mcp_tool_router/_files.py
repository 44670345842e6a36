"""Reads catalogs, labelled questions and logs of calls from files, as people save them."""

import csv
import io
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

MAX_TITLE_ROWS = 20


class Columns(NamedTuple):
    question: str
    tools: str

    def __str__(self) -> str:
        return f"{self.question!r} and {self.tools!r}"


_CASE_COLUMNS = Columns("question", "expected")
_LOG_COLUMNS = Columns("query", "tools")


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


def replace_file(path: str | PathLike[str], data: bytes, mode: int) -> None:
    """Replaces a file in one step. `mode` is narrowed by the umask."""
    target = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
            draft = Path(folder, target.name)
            draft.touch(mode)
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # and not the draft's name


def parse_json(text: str, where: str, *, allows_repeated_keys: bool = True) -> Any:
    try:
        return json.loads(text, object_pairs_hook=None if allows_repeated_keys else _with_distinct_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not valid JSON ({error})") from None


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is there twice; join the two")
    return dict(pairs)


def json_lines(text: str, file: str) -> Iterator[tuple[str, Any]]:
    """Yields each line's place, for messages, and its value."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            origin = f"{file}, line {number}"
            yield origin, parse_json(line, origin)


def lowered(record: Any) -> dict[str, Any]:
    """Returns an object's fields by their names in lower case. Anything else has none."""
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}


def load_tools(path: str | PathLike[str]) -> list[Any]:
    """Reads a JSON array of tools, or an object with one under `tools`."""
    document = parse_json(read_text(Path(path)), str(path))
    if isinstance(document, dict):
        holder = document["result"] if isinstance(document.get("result"), dict) else document
        document = next((value for key, value in holder.items() if key.strip().lower() == "tools"), None)
    if not isinstance(document, list):
        raise ValueError(f'{path}: expected a JSON array of tools, or an object with a "tools" array')
    return document


def load_cases(path: str | PathLike[str]) -> list[Case]:
    """Reads a `.jsonl` file as JSON Lines, and any other as CSV with `question` and `expected`."""
    cases = _load(path, [_CASE_COLUMNS])
    if not cases:
        raise ValueError(f"{path}: has no cases; add a question with its expected tool")
    return cases


def load_log(path: str | PathLike[str]) -> list[Case]:
    """Reads each `query` with the `tools` that were called, if any. A file of cases will do too."""
    entries = _load(path, [_LOG_COLUMNS, _CASE_COLUMNS])
    if not any(entry.expected for entry in entries):
        raise ValueError(f"{path}: has no calls; add a query with the tools that were called")
    return entries


def _load(path: str | PathLike[str], layouts: Sequence[Columns]) -> list[Case]:
    file, text = Path(path), read_text(Path(path))
    # A log is often named `.log`, and no CSV header begins with a brace.
    is_json = file.suffix.lower() in (".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text)
    return list((_jsonl_cases if is_json else csv_cases)(text, str(path), layouts))


def _case(question: Any, expected: Any, origin: str, columns: Columns) -> Case:
    names = expected.split("|") if isinstance(expected, str) else expected
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"{origin}: {columns.question!r} is missing or empty; each line needs {columns}")
    is_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not is_names or not ("".join(names).strip() or columns is _LOG_COLUMNS):
        raise ValueError(
            f"{origin}: {columns.tools!r} is missing or empty; name a tool, or several joined by |"
        )
    return Case(
        question.strip(), tuple(dict.fromkeys(name.strip() for name in names if name.strip())), origin
    )


def _jsonl_cases(text: str, file: str, layouts: Sequence[Columns]) -> Iterator[Case]:
    for origin, record in json_lines(text, file):
        fields = lowered(record)
        columns = next((columns for columns in layouts if columns.question in fields), layouts[0])
        yield _case(fields.get(columns.question), fields.get(columns.tools), origin, columns)


def csv_cases(text: str, file: str, layouts: Sequence[Columns]) -> Iterator[Case]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header, columns = _find_header(lines, file, layouts)
    question, expected = map(header.index, columns)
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
            yield _case(cells[question], cells[expected], origin, columns)
    except csv.Error as error:
        raise ValueError(f"{file}, line {line}: not valid CSV ({error})") from None


def _find_header(
    lines: list[str], file: str, layouts: Sequence[Columns]
) -> tuple[int, str, list[str], Columns]:
    """Finds a table's header, which shows its own separator. Whatever stands above it is a title."""
    for (number, line), delimiter, columns in product(enumerate(lines[:MAX_TITLE_ROWS]), ",;\t|", layouts):
        header = [re.sub(r'^[\s"]+|[\s"]+$', "", cell).lower() for cell in line[:10_000].split(delimiter)]
        if all(column in header for column in columns):
            if any(header.count(column) > 1 for column in columns):
                twice = f"{columns.question!r} or {columns.tools!r} is there twice"
                raise ValueError(f"{file}, line {number + 1}: {twice}; keep one")
            while not header[-1]:
                header.pop()
            return number, delimiter, header, columns
    raise ValueError(f"{file}: has no header with the columns {layouts[0]}; add one, and save as UTF-8")
