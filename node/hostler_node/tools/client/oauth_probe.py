"""Finds out whether a server that has answered 401 takes OAuth, or only a token that is set by hand."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2

from hostler_mcp.errors import HttpFailure
from hostler_mcp.http import tls_context

PROBE_SECONDS = 3


async def offers_oauth(url: str, refusal: HttpFailure) -> bool:
    """It asks only the server's own origin. The last address is where 2025-03-26 has the metadata."""
    if "resource_metadata" in refusal.challenge:
        return True
    parts = urlsplit(url)
    known = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/.well-known/oauth-"
    addresses = [
        f"{known}protected-resource{parts.path}",
        f"{known}protected-resource",
        f"{known}authorization-server",
    ]
    with suppress(httpx2.HTTPError, TimeoutError):
        tls = await asyncio.to_thread(tls_context)
        async with asyncio.timeout(PROBE_SECONDS), httpx2.AsyncClient(verify=tls) as client:
            for address in addresses:
                async with client.stream("GET", address) as response:
                    if response.is_success and "json" in response.headers.get("content-type", ""):
                        return True
    return False
