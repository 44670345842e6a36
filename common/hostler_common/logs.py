"""Log output: readable or JSON, written off the event loop."""

import json
import logging
import queue
import re
import sys
import time
from contextvars import ContextVar
from functools import lru_cache
from logging.handlers import QueueListener
from typing import Any, NamedTuple

MAX_PENDING_LINES = 50_000

_NEEDS_QUOTES = re.compile(r'[\s"=]')
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def escape_controls(text: str) -> str:
    """Keeps someone else's text from forging a line or steering a terminal."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


@lru_cache(1)  # lines come in order, many to a second
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


class _Line(NamedTuple):
    created: float
    level: str
    message: str
    fields: dict[str, object]
    exception: str = ""


def _as_text(line: _Line) -> str:
    filled = "".join([f" {key}={_quoted(value)}" for key, value in line.fields.items() if value != ""])
    text = f"{_local_time(int(line.created))} {line.level:<7} {escape_controls(line.message + filled)}"
    return f"{text}\n{line.exception}" if line.exception else text


def _quoted(value: object) -> object:
    """Keeps a message from passing for further fields."""
    needs_quotes = isinstance(value, str) and _NEEDS_QUOTES.search(value)
    return json.dumps(value, ensure_ascii=False) if needs_quotes else value


def _as_json(line: _Line) -> str:
    head = {"time": line.created, "level": line.level.lower(), "message": line.message}
    return json.dumps({**head, **({"exception": line.exception} if line.exception else {}), **line.fields})


def _line_of(record: logging.LogRecord) -> _Line:
    exception = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
    return _Line(
        record.created, record.levelname, record.getMessage(), getattr(record, "fields", {}), exception
    )


class LogWriter(QueueListener):
    """Owns the thread that formats and writes lines, so that a full pipe loses lines and stalls nothing."""

    queue: "queue.SimpleQueue[Any]"

    def __init__(self, descriptor: int = 2, flush_seconds: float = 0.1) -> None:
        super().__init__(queue.SimpleQueue())
        self._descriptor = descriptor
        self._flush_seconds = flush_seconds
        self.render = _as_text
        self._lines: list[str] = []
        self._lost = 0  # Counts the lines since the last write that worked.

    def add(self, entry: logging.LogRecord | _Line) -> None:
        if self.queue.qsize() < MAX_PENDING_LINES:
            self.queue.put(entry)
        else:
            self._lost += 1

    def dequeue(self, block: bool) -> Any:
        """Writes lines in batches, as waking the thread for each would slow the event loop."""
        was_empty = self.queue.empty()
        if was_empty or len(self._lines) >= MAX_PENDING_LINES:
            self.write()
        entry = self.queue.get()
        if was_empty and entry is not None:
            time.sleep(self._flush_seconds)
        return entry

    def handle(self, record: logging.LogRecord | _Line) -> None:
        try:
            self._lines.append(self.render(record if isinstance(record, _Line) else _line_of(record)) + "\n")
        except Exception:
            name = getattr(record, "name", "a request")
            self._lines.append(self._warning(f"a log line of {name} could not be formatted"))

    def write(self) -> None:
        lines, self._lines = self._lines, []
        if not lines:
            return
        # The newline ends a line that the failed write may have cut.
        notice = (
            "\n" + self._warning(f"up to {self._lost} log lines could not be written") if self._lost else ""
        )
        try:
            # An unbuffered sys.stderr would not report a partial write, so this has a stream of its own.
            with open(
                self._descriptor, "w", encoding=sys.stderr.encoding, errors="backslashreplace", closefd=False
            ) as out:
                out.write(notice + "".join(lines))
            self._lost = 0
        except (OSError, ValueError):  # A full disk may have room again later.
            self._lost += len(lines)

    def stop(self) -> None:
        """Writes the last lines."""
        super().stop()
        self.write()

    def _warning(self, message: str) -> str:
        return self.render(_Line(time.time(), "WARNING", message, {})) + "\n"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        writer.get().add(record)

    def close(self) -> None:
        writer.get().stop()  # `logging` calls this at exit.


# Routers that share a process, as in tests, each set their own.
writer = ContextVar("writer", default=LogWriter())  # noqa: B039


def configure_logging(level: str, log_format: str) -> None:
    writer.get().start()
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler()], force=True)
    logging.getLogger("hostler.audit").setLevel(logging.INFO)  # who changed what is kept at every level
    adjust_logging(level, log_format)
    silence_libraries()


def silence_libraries() -> None:
    """Silences the libraries that log URLs and server output, which may hold an MCP server's secrets."""
    for library in ("mcp", "client", "httpx2", "httpcore2", "filelock", "authlib", "python_multipart"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)


def adjust_logging(level: str, log_format: str) -> None:
    logging.getLogger("hostler").setLevel(level.upper())
    writer.get().render = _as_json if log_format == "json" else _as_text


def audit(caller: str, action: str, **details: object) -> None:
    """Logs one line for a change that an admin or a person has made."""
    fields = {"action": action, "caller": caller, **details}
    logging.getLogger("hostler.audit").info("admin change", extra={"fields": fields})


def log_request(log: logging.Logger, message: str, fields: dict[str, object]) -> None:
    """Logs one line for a finished request. It makes no LogRecord, which would cost more than the rest."""
    if log.isEnabledFor(logging.INFO):
        writer.get().add(_Line(time.time(), "INFO", message, fields))
