"""One backend process and the HTTP connection to it."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import aiohttp
from yarl import URL

from hostler_common.errors import BackendFailed, BackendUnreachable
from hostler_common.tasks import wait_for_event
from hostler_node.system.lines import Output
from hostler_node.system.processes import Child, Launcher
from hostler_node.system.redaction import Redactor

POLL_SECONDS = 0.05
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError)


class Server:
    def __init__(
        self, program: str, redactor: Redactor, on_line: Callable[[str], None] = lambda line: None
    ) -> None:
        self.program = program
        self.key = secrets.token_hex(24)
        self.redactor = redactor.including(self.key)
        self.output = Output(self.redactor, on_line)
        self.child: Child | None = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self._url = cache(URL(f"http://127.0.0.1:{self.port}").with_path)
        self._headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(
            # llama-server drops idle connections at 5 s; leaving first avoids a race with it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding",),
            auto_decompress=False,
            read_bufsize=32 * 1024,  # held, twice over, for each reader that stalls
        )

    async def start(
        self, launcher: Launcher, command: Sequence[str], env: Mapping[str, str], health: str
    ) -> None:
        """Returns once `health` answers 200."""
        self.child = await launcher.start(command, env, self.output.splitter(), self.output.splitter())
        while not await wait_for_event(self.child.exited, POLL_SECONDS):
            try:
                async with asyncio.timeout(5):
                    if (await self.fetch("GET", health, None, 1024 * 1024))[0] == 200:
                        return
            except (BackendFailed, TimeoutError):
                continue
        raise BackendFailed(f"could not start: {await self.wait()}")

    async def wait(self) -> str:
        assert self.child is not None
        return f"{self.program} {await self.child.wait()}: {self.output.tail()}"

    async def stop(self) -> None:
        try:
            if self.child is not None:
                await self.child.stop()
        finally:
            await self._session.close()

    async def open(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] = {}
    ) -> aiohttp.ClientResponse:
        """The caller releases the response. Releasing it early hangs up, which stops the work."""
        try:
            return await self._session.request(
                method,
                self._url(path),
                data=body,
                headers={**headers, **self._headers},
                allow_redirects=False,
            )
        except aiohttp.ClientConnectorError as error:
            raise BackendUnreachable(f"{self.program} is not accepting connections") from error
        except TRANSPORT_ERRORS as error:
            raise self.lost() from error

    async def read_some(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            return await response.content.readany()
        except TRANSPORT_ERRORS as error:
            raise self.lost() from error

    async def read_all(self, response: aiohttp.ClientResponse, limit: int) -> bytes:
        chunks = []
        size = 0
        while chunk := await self.read_some(response):
            size += len(chunk)
            if size > limit:
                raise BackendFailed(
                    f"{self.program}'s reply is over the limit of {limit} bytes", started=True
                )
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
        return BackendFailed(f"{self.program} hung up before its reply was complete", started=True)

    def unexpected(self, status: int, body: bytes) -> BackendFailed:
        text = self.redactor.text(body.decode(errors="replace"))[:300]
        return BackendFailed(f"{self.program} gave an unexpected reply (HTTP {status}): {text}", started=True)
