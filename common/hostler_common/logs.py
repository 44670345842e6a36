"""Log output: readable or JSON, written off the event loop."""

import json
import logging
import re
import sys
import threading
import time
from collections import deque
from functools import lru_cache

MAX_PENDING_LINES = 50_000
FLUSH_SECONDS = 0.1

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


def _quoted(value: object) -> object:
    """Keeps a message from passing for further fields."""
    needs_quotes = isinstance(value, str) and _NEEDS_QUOTES.search(value)
    return json.dumps(value, ensure_ascii=False) if needs_quotes else value


class _ReadableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        filled = "".join(f" {key}={_quoted(value)}" for key, value in fields.items() if value != "")
        text = escape_controls(record.message + filled)
        return f"{_local_time(int(record.created))} {record.levelname:<7} {text}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": record.created, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps({**line, **getattr(record, "fields", {})})


class _Writer(logging.Handler):
    """Formats and writes in a thread, so that a full pipe costs old lines and never a stall."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: deque[logging.LogRecord] = deque(maxlen=MAX_PENDING_LINES)
        self._writing = threading.Lock()
        self._stop = threading.Event()
        self._lost = 0  # lines, since the last write that worked
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def handle(self, record: logging.LogRecord) -> bool:
        self.emit(record)  # without the usual lock, as a deque needs none
        return True

    def emit(self, record: logging.LogRecord) -> None:
        self._pending.append(record)

    def flush(self) -> None:
        with self._writing:
            lines = [self._line(self._pending.popleft()) for _ in range(len(self._pending))]
            if not lines:
                return
            # The newline ends a line that the failed write may have cut.
            notice = (
                "\n" + self._warning(f"up to {self._lost} log lines could not be written")
                if self._lost
                else ""
            )
            try:
                # A stream of our own, as an unbuffered sys.stderr would not report a partial write.
                with open(
                    2, "w", encoding=sys.stderr.encoding, errors="backslashreplace", closefd=False
                ) as out:
                    out.write(notice + "".join(lines))
                self._lost = 0
            except (OSError, ValueError):  # a full disk, say, which may have room again later
                self._lost += len(lines)

    def close(self) -> None:
        self._stop.set()
        super().close()

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record) + "\n"
        except Exception:
            return self._warning(f"a log line of {record.name} could not be formatted")

    def _warning(self, message: str) -> str:
        return self.format(logging.LogRecord("hostler", logging.WARNING, "", 0, message, None, None)) + "\n"

    def _run(self) -> None:
        while not self._stop.wait(FLUSH_SECONDS):
            self.flush()


def configure_logging(level: str, log_format: str) -> None:
    writer = _Writer()
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging.basicConfig(level=logging.WARNING, handlers=[writer], force=True)
    logging.getLogger("hostler.audit").setLevel(logging.INFO)  # who changed what is kept at every level
    adjust_logging(level, log_format)
    # These libraries log URLs and server output, which may hold an MCP server's secrets.
    for library in ("mcp", "client", "httpx2", "httpcore2"):
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)


def adjust_logging(level: str, log_format: str) -> None:
    logging.getLogger("hostler").setLevel(level.upper())
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_JsonFormatter() if log_format == "json" else _ReadableFormatter())


def audit(caller: str, action: str, **details: object) -> None:
    """One line for a change that an admin has made."""
    fields = {"action": action, "caller": caller, **details}
    logging.getLogger("hostler.audit").info("admin change", extra={"fields": fields})


def log_request(log: logging.Logger, message: str, fields: dict[str, object]) -> None:
    """One line for a finished request. Skips the stack walk that `log.info` pays for."""
    if log.isEnabledFor(logging.INFO):
        record = logging.LogRecord(log.name, logging.INFO, "", 0, message, None, None)
        record.fields = fields
        log.handle(record)
