"""Anthropic's Messages API."""

import re
from typing import Any

import msgspec

from hostler_common.apis.base import Api, ApiRoute, RequestFields, Task, UsageFormat, message_in
from hostler_common.errors import RequestError

VERSION_HEADER = "anthropic-version"  # Its clients send this on every path, and no others do.

_USAGE = UsageFormat(
    (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"),
    b"output_tokens",
    b'"content_block_delta"',
)
MESSAGES = ApiRoute("/v1/messages", Task.COMPLETION, _USAGE, max_tokens_is_a_cap=True)
COUNT_TOKENS = ApiRoute("/v1/messages/count_tokens", None, None)

# Claude Code begins its system prompt with this line, which differs each time and would defeat any cache.
BILLING_LINE = re.compile(rb'"x-anthropic-billing-header:(?:[^"\\]|\\[^n])*+(?:\\n)*')

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class Anthropic(Api):
    title = "Anthropic"
    routes = (MESSAGES, COUNT_TOKENS)
    request_headers = (VERSION_HEADER, "anthropic-beta")
    request_id_headers = (*Api.request_id_headers, b"request-id")
    last_event = re.compile(rb'"type": ?"message_stop"|' + Api.last_event.pattern, re.MULTILINE)
    model_envelope = "message"
    is_rewritten = True

    def owns(self, path: str) -> bool:
        return path.startswith(MESSAGES.path)

    def system_prompt(self, fields: RequestFields) -> msgspec.Raw:
        return msgspec.Raw(BILLING_LINE.sub(b'"', memoryview(fields.system), count=1))

    def error(self, error: RequestError, request_id: msgspec.Raw) -> dict[str, Any]:
        return _error(error.status, message=error.for_caller, code=error.code)

    def engine_error(self, error: Any, status: int, program: str) -> Any:
        return _error(status, message=message_in(error, status, program))

    def error_event(self, body: bytes, *, is_sse: bool, sent: bytes = b"") -> bytes:
        return b"event: error\n" * is_sse + super().error_event(body, is_sse=is_sse)


API = Anthropic()


def _error(status: int, **details: str) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, **details}}
