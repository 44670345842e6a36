"""How usage, requests and learning look in a terminal, and usage in a spreadsheet."""

import csv
import io
import re
import sys

from hostler_cli.options import say
from hostler_cli.views import Row, print_table, when

_COUNTS = ("requests", "prompt_tokens", "completion_tokens", "tool_calls")
_PERIOD_LENGTHS = {"hour": len("2026-01-01 00:00"), "day": len("2026-01-01")}
# A spreadsheet would run the first kind as a formula, and turn the others into a number, a date or a truth.
_NOT_KEPT_AS_TEXT = re.compile(
    r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20].*|[\d.][\d.,:/%e+\- ]*|true|false"
    r"|(\d+[-/ ]?)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?(1)|[-/ ]?\d+)",
    re.IGNORECASE | re.DOTALL,
)


def show_usage(groups: list[str], rows: list[Row]) -> None:
    if not rows:
        say("no usage in that time")
        return
    cells = [[*(_group(row, name) for name in groups), *(row[name] for name in _COUNTS)] for row in rows]
    if len(rows) > 1 and "group" not in groups:  # Someone in several groups counts in each.
        cells.append(["(total)", *[" "] * (len(groups) - 1), *(sum(row[n] for row in rows) for n in _COUNTS)])
    headings = [f"{name}_UTC" if name in ("hour", "day") else name for name in groups]
    print_table(" ".join([*headings, *_COUNTS]).upper(), cells)


def write_usage_csv(groups: list[str], rows: list[Row]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    names = {"key", "group", "model"}
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_MINIMAL)
    writer.writerow([*groups, *_COUNTS])
    for row in rows:
        labels = (_as_text(row[name]) if name in names else _group(row, name) for name in groups)
        writer.writerow([*labels, *(row[name] for name in _COUNTS)])


def show_requests(rows: list[Row]) -> None:
    if not rows:
        say("no such request has ended since this master started")
        return
    cells = [
        [
            row["id"],
            when(row["time"], "%H:%M:%S"),
            *(row[name] or "" for name in ("key", "model", "node")),
            row["tool"] or row["path"],
            f"{row['status']} {row['error_code'] or ''}".strip(),
            *(row[name] or 0 for name in ("queue_ms", "load_ms", "ms")),
        ]
        for row in rows
    ]
    print_table("ID TIME KEY MODEL NODE WHAT STATUS QUEUE_MS LOAD_MS MS", cells)


def explain_requests(rows: list[Row]) -> None:
    """Prints each request in full. A client chooses its ID, so several requests may share one."""
    for number, row in enumerate(rows):
        print(end="\n" if number else "")
        tokens = f"{row['prompt_tokens']:,} prompt, {row['completion_tokens']:,} completion"
        # A node tells the waits when it replies, so they are unknown if the client left before that.
        has_waits = row["status"] != 499 or row["first_token_ms"] is not None
        lines = {
            "request": f"{row['id']}: {row['method']} {row['path']}",
            "arrived": when(row["time"], "%Y-%m-%d %H:%M:%S"),
            **{name: row[name] for name in ("key", "model", "node", "tool")},
            "status": f"{row['status']}" + (", the client left" if row["status"] == 499 else ""),
            "error": _error(row),
            "tokens": (row["prompt_tokens"] or row["completion_tokens"])
            and tokens + (", estimated" if row["tokens_estimated"] else ""),
            "queued": f"{row['queue_ms']:,} ms" if has_waits else "unknown",
            "loading": f"{row['load_ms']:,} ms" if has_waits else "unknown",
            "first token": row["first_token_ms"] is not None and f"after {row['first_token_ms']:,} ms",
            "total": f"{row['ms']:,} ms",
            **{f"attempt {n}": _attempt(attempt) for n, attempt in enumerate(row["attempts"], 1)},
        }
        for label, text in lines.items():
            if text:
                say(f"{label:<12} {text}")


def show_learning(rows: list[Row], name: str | None, *, is_enabled: bool) -> None:
    if not is_enabled:
        say("ranking.learn is off, so nothing is learned, and nothing that was is used")
    if not rows:
        if is_enabled:
            subject = f"for {name}" if name else "yet"
            say(f"nothing is learned {subject}; a tool call that follows a search or a selection teaches")
        return
    steps = [
        [
            *(row[name] for name in ("name", "lessons", "waiting")),
            *(when(row[name], "%Y-%m-%d %H:%M:%S") for name in ("published_at", "next_step_at")),
        ]
        for row in rows
    ]
    print_table("NAME LESSONS WAITING LAST_STEP NEXT_STEP", steps)
    cells = [
        [
            row["name"],
            _in_utc(period["start"], "hour"),
            period["calls"],
            *(
                f"{period['learned'][name]:{shape}} ({period['unlearned'][name]:{shape}})"
                for name, shape in (("first", ".0%"), ("first_five", ".0%"), ("mean_reciprocal_rank", ".2f"))
            ),
        ]
        for row in rows
        for period in row["periods"]
    ]
    if cells:
        print("\nWhere the called tool had ranked (and where it would have, with nothing learned):")
        print_table("NAME FROM_UTC CALLS FIRST FIRST_FIVE MRR", cells)
    for row in rows:
        if row["error"]:
            say(f"error: {row['error']}")


def _error(row: Row) -> str:
    return f"{row['error_code']}: {row['error']}" if row["error_code"] else ""


def _attempt(attempt: Row) -> str:
    return ", ".join(filter(None, (f"on {attempt['node']}", f"{attempt['ms']:,} ms", _error(attempt))))


def _group(row: Row, name: str) -> str:
    return _in_utc(row[name], name) if name in _PERIOD_LENGTHS else str(row[name])


def _in_utc(moment: str, period: str) -> str:
    return moment[: _PERIOD_LENGTHS[period]].replace("T", " ")


def _as_text(name: str) -> str:
    return f"'{name}" if _NOT_KEPT_AS_TEXT.fullmatch(name) else name
