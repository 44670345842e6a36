"""The headers that go with each kind of error. The body is in the shape of the client's API."""

from math import ceil

from hostler_common.errors import Downloading, MethodNotAllowed, OverLimit, QuotaSpent, RequestError

RETRY_AFTER_SECONDS = 2


def error_headers(error: RequestError) -> list[tuple[bytes, bytes]]:
    if isinstance(error, MethodNotAllowed):
        return [(b"allow", error.allow.encode())]
    if isinstance(error, QuotaSpent):
        # Agents sleep through any Retry-After, and show no cause. The SDKs obey the first of these, and
        # the second makes a client that retries every 429 use up its attempts at once.
        reset = (b"x-ratelimit-reset-tokens", b"%ds" % ceil(error.retry_after))
        return [(b"x-should-retry", b"false"), (b"retry-after-ms", b"500"), reset]
    if isinstance(error, OverLimit | Downloading):
        return [(b"retry-after", b"%d" % max(ceil(error.retry_after), 1))]
    return {
        401: [(b"www-authenticate", b"Bearer")],
        408: [(b"connection", b"close")],
        415: [(b"accept-encoding", b"gzip")],
        503: [(b"retry-after", b"%d" % RETRY_AFTER_SECONDS)],
    }.get(error.status, [])
