"""The HTTP client for one address of a backend. It knows nothing of the process behind it."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from hostler_common.apis import openai
from hostler_common.apis.base import JSON
from hostler_common.errors import (
    BackendFailed,
    BackendUnreachable,
    DeadlineExceeded,
    Phase,
    Unavailable,
    reply_too_large,
)
from hostler_mcp.redaction import Redactor
from hostler_node.system.silence import Silence

PROBE_SECONDS = 5
KEEPALIVE_SECONDS = 2  # llama-server drops idle connections at 5 s; leaving first avoids a race with it
HEALTH_BYTES = 8 * 1024 * 1024  # a list of models may be long
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError)
# The node could not make a socket, which says nothing about the backend.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_JOINED_BYTES = 16 * 1024


async def _uncopied(body: bytes) -> AsyncIterator[memoryview]:
    """Yields a body in two views, as aiohttp copies the first piece to join it to the headers."""
    yield memoryview(body)[:_JOINED_BYTES]
    yield memoryview(body)[_JOINED_BYTES:]


def _address(base: URL, path: str) -> URL:
    """Joins a path to a base URL. As for OpenAI's clients, a base with a path of its own stands for `/v1`."""
    prefix, (path, _, query) = base.path.rstrip("/"), path.partition("?")
    if prefix and path.startswith(openai.BASE + "/"):
        return base.with_path(prefix + path.removeprefix(openai.BASE))
    return base.with_path(prefix.removesuffix(openai.BASE) + path).with_query(query)


def _new_session(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
        auto_decompress=False,
        read_bufsize=32 * 1024,  # held, twice over, for each reader that stalls
    )


class Endpoint:
    """Owns a pool of connections until `close`, and turns every transport error into a RequestError."""

    def __init__(
        self,
        program: str,
        url: str,
        health_path: str,
        key: str,
        redactor: Redactor,
        socket: Path | None = None,
    ) -> None:
        """With `socket`, it connects there and not to the URL's host."""
        self.program = program
        self.redactor = redactor
        self.silence = Silence()
        self._health_path = health_path
        self._url = cache(partial(_address, URL(url)))
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        connector: Any = partial(aiohttp.UnixConnector, str(socket)) if socket else aiohttp.TCPConnector
        self._session = _new_session(connector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS))
        # aiohttp would reuse a connection after our own `Connection: close`, unless the reply repeated that.
        self._closing_session = _new_session(connector(limit=0, force_close=True))

    async def close(self) -> None:
        await self._session.close()
        await self._closing_session.close()

    async def check_health(self) -> None:
        """Asks for the server's health.

        Raises DeadlineExceeded if it is silent, and another RequestError if it is unhealthy.
        """
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                status, _ = await self.fetch("GET", self._health_path, None, HEALTH_BYTES)
        except TimeoutError:
            raise DeadlineExceeded(f"{self.program} does not answer within {PROBE_SECONDS} s") from None
        if not 200 <= status < 300:
            raise BackendFailed(f"{self.program} answers {self._health_path} with {status}")

    async def probe(self, seconds: float) -> None:
        """Asks for the server's health. Any answer breaks the silence, whatever its status."""
        try:
            with suppress(BackendFailed, TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.fetch("GET", self._health_path, None, HEALTH_BYTES)
        except Unavailable:
            self.silence.was_broken = True  # it could not be asked, so it has not failed to answer

    async def open(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] = {}
    ) -> aiohttp.ClientResponse:
        """Sends a request, and returns once the reply has begun.

        The caller releases the response. Releasing it early hangs up, which stops the work.
        """
        if self._session.closed:  # Work without a lease, such as a refresh of tools, can outlast it.
            raise BackendUnreachable(f"{self.program} has stopped")
        data: bytes | AsyncIterator[memoryview] | None = body
        headers = {"Content-Type": JSON, **headers, **self._headers}
        if body is not None and len(body) > _JOINED_BYTES:
            data, headers["Content-Length"] = _uncopied(body), str(len(body))
        session = self._closing_session if headers.get("Connection") == "close" else self._session
        try:
            response = await session.request(
                method, self._url(path), data=data, headers=headers, allow_redirects=False
            )
        except aiohttp.ClientConnectorError as error:
            if error.errno in _SHORTAGES:
                cause = os.strerror(error.errno)
                raise Unavailable(
                    f"the node cannot open another connection ({cause}); retry shortly"
                ) from error
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                raise BackendUnreachable(f"{self.program}'s certificate is not trusted") from error
            raise BackendUnreachable(f"{self.program} is not accepting connections") from error
        except TRANSPORT_ERRORS as error:
            raise self.lost() from error
        self.silence.was_broken = True
        return response

    async def read_some(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            data = await response.content.readany()
        except TRANSPORT_ERRORS as error:
            raise self.lost() from error
        self.silence.was_broken = True
        return data

    async def read_all(self, response: aiohttp.ClientResponse, limit: int) -> bytes:
        chunks = []
        size = 0
        while chunk := await self.read_some(response):
            size += len(chunk)
            if size > limit:
                raise reply_too_large(f"{self.program}'s reply", limit)
            chunks.append(chunk)
        return b"".join(chunks)

    async def fetch(
        self, method: str, path: str, body: bytes | None, limit: int, headers: Mapping[str, str] = {}
    ) -> tuple[int, bytes]:
        response = await self.open(method, path, body, headers)
        try:
            return response.status, await self.read_all(response, limit)
        finally:
            response.release()

    def lost(self) -> BackendFailed:
        return BackendFailed(f"{self.program} hung up before its reply was complete", phase=Phase.RUNNING)

    def unexpected(self, status: int, body: bytes) -> BackendFailed:
        text = self.redactor.text(body.decode(errors="replace"))[:300]
        return BackendFailed(
            f"{self.program} gave an unexpected reply (HTTP {status})", phase=Phase.RUNNING, quote=text
        )
