"""The status and the headers that go with each kind of error. The body has the shape of the client's API."""

import re
from math import ceil

from hostler_common.errors import Downloading, MethodNotAllowed, OverLimit, QuotaSpent, RequestError

RETRY_AFTER_SECONDS = 2
# These agents retry any 429 or hide its message, whatever its headers say. A 400 they show, and stop at.
_HIDES_A_429 = re.compile(rb"(?i)codex|opencode|qwencode")


def error_status(error: RequestError, user_agent: bytes) -> int:
    return 400 if isinstance(error, QuotaSpent) and _HIDES_A_429.match(user_agent) else error.status


def error_headers(error: RequestError) -> list[tuple[bytes, bytes]]:
    if error.challenge:
        return [(b"www-authenticate", error.challenge.encode())]
    if isinstance(error, MethodNotAllowed):
        return [(b"allow", error.allow.encode())]
    if isinstance(error, QuotaSpent):
        # Clients sleep through any Retry-After, however long, and show no cause.
        return [
            (b"x-should-retry", b"false"),
            (b"x-ratelimit-reset-tokens", b"%ds" % ceil(error.retry_after)),
        ]
    if isinstance(error, OverLimit | Downloading):
        return [(b"retry-after", b"%d" % max(ceil(error.retry_after), 1))]
    return {
        401: [(b"www-authenticate", b"Bearer")],
        408: [(b"connection", b"close")],
        415: [(b"accept-encoding", b"gzip")],
        503: [(b"retry-after", b"%d" % RETRY_AFTER_SECONDS)],
    }.get(error.status, [])
