"""`examples`: has a model at any OpenAI-compatible URL write each tool's example requests to a file."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from mcp_tool_router._examples import some_of
from mcp_tool_router._examples_file import entry_of
from mcp_tool_router._files import json_lines, lowered, read_text, replace_file
from mcp_tool_router._tools import built_in_name, read_tool
from mcp_tool_router._variables import API_KEY_VARIABLE
from mcp_tool_router.example_prompt import Answer, Prompter, tool_text, version_of

REPLY_SECONDS = 300
MAX_REPLY_BYTES = 1024 * 1024
RETRY_SECONDS = (1, 4, 15)
SAVE_SECONDS = 5
_BUSY = (408, 429, 500, 502, 503, 504)


class _Refused(OSError):
    def __init__(self, message: str, status: int, parameter: object) -> None:
        super().__init__(message)
        self.status, self.parameter = status, parameter


class ChatModel:
    """A model behind `/chat/completions`. Safe to share between threads."""

    def __init__(self, url: str, model: str, key: str) -> None:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError(
                f"--url must be like http://127.0.0.1:8080/v1, with any key in {API_KEY_VARIABLE}"
            )
        if not (key.isascii() and key.isprintable()):
            raise ValueError(f"{API_KEY_VARIABLE} must be printable ASCII")
        base = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = parts._replace(path=f"{base}/chat/completions").geturl()
        self._shown_url = self._url.partition("?")[0]  # A query may hold a key.
        self._prompter, self._key = Prompter(model), key
        self._limit_name = "max_tokens"

    def examples_for(self, text: str) -> list[str]:
        """Raises OSError or ValueError."""
        with_room = bool(self._prompter.thinks)
        answer = self._ask_patiently(text, with_room)
        if answer.needs_room and not with_room:
            answer = self._ask_patiently(text, with_room=True)
        return answer.examples

    def _ask_patiently(self, text: str, with_room: bool) -> Answer:
        for pause in RETRY_SECONDS:
            try:
                return self._ask(text, with_room)
            except _Refused as refusal:
                if refusal.parameter == "max_tokens":  # OpenAI's reasoning models take only the newer name.
                    self._limit_name = "max_completion_tokens"
                elif refusal.status in _BUSY:
                    time.sleep(pause)
                else:
                    raise
        return self._ask(text, with_room)

    def _ask(self, text: str, with_room: bool) -> Answer:
        body = self._prompter.request(text, with_room=with_room)
        body[self._limit_name] = body.pop("max_tokens")
        request = Request(self._url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urlopen(request, timeout=REPLY_SECONDS) as reply:
                return self._prompter.read(reply.read(MAX_REPLY_BYTES))
        except HTTPError as error:
            with error:
                raise self._refusal(error.code, error.read(MAX_REPLY_BYTES)) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise OSError(f"no answer from {self._shown_url} ({cause}); check --url") from None
        except ValueError as error:
            raise ValueError(f"{self._shown_url}: {error}; check --url") from None

    def _refusal(self, status: int, body: bytes) -> _Refused:
        try:
            details = lowered(json.loads(body)["error"])
        except (ValueError, LookupError, TypeError, RecursionError):
            details = {}
        said = str(details.get("message", ""))
        said = (said.replace(self._key, "***") if self._key else said)[:300]
        remedy = f"set {API_KEY_VARIABLE}" if status in (401, 403) else "check --url and --model"
        message = f"{self._shown_url} answered {status}{f' ({said!r})' if said else ''}; {remedy}"
        return _Refused(message, status, details.get("param"))


class Outcome(NamedTuple):
    written: int
    kept: int
    unanswered: list[str]


def write_examples(
    tools: Sequence[Any], model: ChatModel, file: Path, jobs: int, progress: Callable[[int, int], None] | None
) -> Outcome:
    """Writes for each tool that the file lacks, or that has changed since. Edited lines are never replaced.

    What has been written is saved however the run ends, so that the next one goes on from there.
    """
    records = _read(file)
    texts = {read_tool(tool).name: tool_text(tool) for tool in tools if not built_in_name(tool)}
    wanted = [name for name, text in texts.items() if _is_due(records.get(name, []), text)]
    _save(file, records)  # A file that cannot be written is found before any token is spent.
    unanswered, saved_at, pool = [], time.monotonic(), ThreadPoolExecutor(jobs)
    try:
        answers = pool.map(model.examples_for, map(texts.__getitem__, wanted))
        for done, (name, questions) in enumerate(zip(wanted, answers, strict=True), 1):
            if questions:
                stamp = _stamp(texts[name], questions)
                records[name] = [{"tool": name, "questions": questions, "version": stamp}]
            else:
                unanswered.append(name)
            if time.monotonic() > saved_at + SAVE_SECONDS:
                _save(file, records)
                saved_at = time.monotonic()
            if progress is not None:
                progress(done, len(wanted))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        _save(file, records)
    return Outcome(len(wanted) - len(unanswered), len(texts) - len(wanted), unanswered)


def report(outcome: Outcome, file: Path) -> int:
    """Prints the outcome, and returns the exit code."""
    print(f"{file}: wrote examples for {outcome.written} tools, and kept those of {outcome.kept}")
    if outcome.unanswered:
        missing = f"{len(outcome.unanswered)} tools: {some_of(outcome.unanswered)}"
        print(
            f"the model gave no usable example for {missing}; run it again, or use another", file=sys.stderr
        )
    return 1 if outcome.unanswered else 0


def _stamp(text: str, questions: object) -> str:
    """Returns digests of a tool and of its examples, so that a later run can tell which has changed."""
    return f"{version_of(text)[:12]}.{version_of(json.dumps(questions))[:8]}"


def _is_due(records: Sequence[Any], text: str) -> bool:
    if len(records) != 1:
        return not records
    stamp, current = str(records[0].get("version")), _stamp(text, records[0].get("questions"))
    return stamp != current and stamp.endswith(current[current.index(".") :])


def _read(file: Path) -> dict[str, list[Any]]:
    if file.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(
            f"{file}: the examples are written as JSON Lines; give --out a name that ends in .jsonl"
        )
    records: dict[str, list[Any]] = {}
    for origin, record in json_lines(read_text(file) if file.exists() else "", str(file)):
        records.setdefault(entry_of(record, origin)[1].strip(), []).append(record)
    return records


def _save(file: Path, records: dict[str, list[Any]]) -> None:
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for each in records.values() for record in each)
    replace_file(file, "".join(lines).encode(errors="backslashreplace"), 0o666)
