"""The authorities that the master trusts in its own requests. `SSL_CERT_FILE` names others."""

import asyncio
import ssl
from functools import cache


async def tls_context() -> ssl.SSLContext:
    return await asyncio.to_thread(_context)


@cache
def _context() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()
