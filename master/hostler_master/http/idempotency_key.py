"""Reads a request's Idempotency-Key."""

import re
from collections.abc import Sequence
from functools import partial

from hostler_common.errors import BadRequest
from hostler_common.tasks import in_thread_if_large
from hostler_master.accounts.idempotency import Claim
from hostler_master.http.access import key_in
from hostler_master.http.request import HttpRequest

HEADER = b"idempotency-key"
_VALID = re.compile(rb"[ -~]{1,255}")
_SESSION = re.compile(rb"hostler-session-[0-9a-f]+")


async def claim_for(http: HttpRequest, parts: Sequence[bytes | memoryview], position: int = 0) -> Claim:
    """`parts` are what a repeat of the request must repeat. `position` is a message's place in its batch."""
    # The IETF's draft puts it in quotes, and most clients do not.
    key = http.headers[HEADER].strip().strip(b'"')
    if not _VALID.fullmatch(key):
        raise BadRequest("Idempotency-Key must be 1 to 255 printable ASCII characters, such as a UUID")
    secret = key_in(http.headers) or b"".join(_SESSION.findall(http.headers.get(b"cookie", b"")))
    make = partial(Claim, http.caller, secret, b"%d %s" % (position, key), parts)
    return await in_thread_if_large(make, sum(map(len, parts)))
