"""Ollama's API."""

import re
from dataclasses import replace
from math import inf
from typing import Any

import msgspec

from hostler_common import exact_json
from hostler_common.apis.base import (
    NDJSON,
    Api,
    ApiRoute,
    BatchFormat,
    RequestFields,
    Task,
    UsageFormat,
    message_in,
)
from hostler_common.errors import BadRequest, RequestError

BASE = "/api"
VERSION, TAGS, LOADED, SHOW = "/api/version", "/api/tags", "/api/ps", "/api/show"
GREETING = "Ollama is running"  # Its clients probe `/` first, and some compare the words.
_MANAGING = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete")

_ONLY_LOADED = re.compile(rb'("done_reason":"(un)?load"|"embeddings?":\[\])\}\s*\Z')
_PROMPT_USAGE = UsageFormat((b"prompt_eval_count",), nothing_ran=_ONLY_LOADED)
_USAGE = replace(_PROMPT_USAGE, completion=b"eval_count", token_event=b'"done"')

CHAT = ApiRoute("/api/chat", Task.COMPLETION, _USAGE, max_tokens_is_a_cap=True)
GENERATE = ApiRoute("/api/generate", Task.COMPLETION, _USAGE, max_tokens_is_a_cap=True)
EMBED = ApiRoute(
    "/api/embed",
    Task.EMBEDDING,
    _PROMPT_USAGE,
    model_is_optional=True,
    batch=BatchFormat(("input",), "embeddings", per_part=16),
)
EMBEDDINGS = replace(EMBED, path="/api/embeddings", batch=None)

_NOTHING = re.compile(rb'(null|""|\[\s*\])?')
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}  # Go's
_PART = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]{{0,20}})?|\.[0-9]{{1,20}})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(0|({_PART.pattern}){{1,8}})")


class Ollama(Api):
    title = "Ollama"
    routes = (CHAT, GENERATE, EMBED, EMBEDDINGS)
    absent = dict.fromkeys(
        _MANAGING, "only the models that `ollama list` shows are served, and `hostler model apply` adds one"
    )
    stream_type = NDJSON
    last_event = re.compile(rb'"done": ?true')

    def owns(self, path: str) -> bool:
        """Claims paths under a wrong base URL too, as its clients cannot show an error of another shape."""
        paths = (*(route.path for route in self.routes), *_MANAGING, VERSION, TAGS, LOADED, SHOW)
        return path.removesuffix("/").endswith(paths)

    def streams(self, route: ApiRoute, fields: RequestFields) -> bool:
        return fields.stream is not False and route.task is Task.COMPLETION

    def only_loads(self, route: ApiRoute, fields: RequestFields) -> bool:
        content = {CHAT: fields.messages, EMBED: fields.input}.get(route, fields.prompt)
        return _NOTHING.fullmatch(content) is not None

    def unloads(self, route: ApiRoute, fields: RequestFields) -> bool:
        return (
            route.task is Task.COMPLETION
            and self.only_loads(route, fields)
            and keep_alive_seconds(fields) == 0
        )

    def error(self, error: RequestError, request_id: msgspec.Raw) -> dict[str, Any]:
        # Of a 401, the ollama command shows only `status`.
        return dict.fromkeys(("error", "status") if error.status == 401 else ("error",), error.for_caller)

    def engine_error(self, error: Any, status: int, program: str) -> Any:
        return {"error": message_in(error, status, program)}


API = Ollama()


def keep_alive_seconds(fields: RequestFields) -> float | None:
    """Parses `keep_alive`. A negative one is infinite. Raises BadRequest."""
    remedy = 'keep_alive must be a number of seconds, or a duration with its unit such as "5m"'
    try:
        given: float | str | None = msgspec.json.decode(fields.keep_alive or b"null", type=float | str | None)
    except ValueError:
        raise BadRequest(remedy) from None
    if isinstance(given, str):
        if not _DURATION.fullmatch(given):
            raise BadRequest(remedy)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(given))
        given = -seconds if given.startswith("-") else seconds
    return inf if given is not None and given < 0 else given


def without_keep_alive(body: bytes) -> bytes:
    """Removes `keep_alive` in any letter case, as Go reads a JSON key in any."""
    members = exact_json.members(body)
    kept = {key: value for key, value in members.items() if key.casefold() != "keep_alive"}
    return body if len(kept) == len(members) else msgspec.json.encode(kept)
