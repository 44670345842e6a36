"""OpenAI's Responses API."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common.apis.base import Api, ApiRoute, Task, UsageFormat, message_in, named_event
from hostler_common.errors import PreviousResponseNotFound, RequestError

RESPONSES = ApiRoute(
    "/v1/responses",
    Task.COMPLETION,
    UsageFormat((b"input_tokens",), b"output_tokens", b'.delta"'),
    max_tokens_is_a_cap=True,
    takes_history=True,
    is_stored=True,
)
INPUT_TOKENS = ApiRoute("/v1/responses/input_tokens", None, None, takes_history=True)
STORED = RESPONSES.path + "/{response_id}"

_RESPONSE_ID = re.compile(rb'"response": ?\{"id": ?"([\w-]+)"')
_ID_IN_PATH = re.compile(r"/resp_[^/]*")
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,9})')


class _Details(msgspec.Struct):
    message: str = "the backend did not answer with a stream"
    code: str | int | None = None
    type: str = "server_error"


class _Error(msgspec.Struct):
    error: _Details


class Responses(Api):
    title = "Responses"
    routes = (RESPONSES, INPUT_TOKENS)
    last_event = re.compile(
        rb'"type": ?"response\.(completed|incomplete|failed)"|' + Api.last_event.pattern, re.MULTILINE
    )
    model_envelope = "response"
    is_rewritten = True

    def owns(self, path: str) -> bool:
        return path.startswith(RESPONSES.path)

    def error(self, error: RequestError, request_id: msgspec.Raw) -> dict[str, Any]:
        details = super().error(error, request_id)["error"]
        param = "previous_response_id" if isinstance(error, PreviousResponseNotFound) else None
        return {
            "error": details | {"param": param} | ({"type": "server_error"} if error.status >= 500 else {})
        }

    def engine_error(self, error: Any, status: int, program: str) -> Any:
        given = error.get("error") if isinstance(error, dict) else None
        code = given.get("code") if isinstance(given, dict) else None
        details = {
            "message": message_in(error, status, program),
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": None,
            "code": code if isinstance(code, str) else None,
        }
        return {"error": details}

    def error_event(self, body: bytes, *, is_sse: bool, sent: bytes = b"") -> bytes:
        """Gives two events. OpenAI's SDKs raise at the first, and Codex reads only the second."""
        if not is_sse:
            return super().error_event(body, is_sse=False)
        error = _Details()
        with suppress(ValueError):
            error = msgspec.json.decode(body, type=_Error).error
        number = max(map(int, _SEQUENCE_NUMBER.findall(sent)), default=-1) + 1
        details = {"code": str(error.code or error.type), "message": error.message}
        response: dict[str, Any] = {
            "id": found[1].decode() if (found := _RESPONSE_ID.search(sent)) else "",
            "object": "response",
            "status": "failed",
            "output": [],
            "error": details,
        }
        first = {"type": "error", **details, "param": None, "error": error, "sequence_number": number}
        second = {"type": "response.failed", "response": response, "sequence_number": number + 1}
        return named_event(first) + named_event(second)


API = Responses()


def without_response_id(path: str) -> str:
    """Returns a path as it may be logged. With a copy of the store, the ID would open its conversation."""
    return _ID_IN_PATH.sub("/resp_...", path) if "/resp_" in path else path
