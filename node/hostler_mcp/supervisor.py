"""Keeps one MCP server connected and its tool list current. The node and `serve` both build on it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from hostler_common.backoff import Backoff
from hostler_common.tasks import Changes, Tasks, race, wait_for_event
from hostler_mcp.definition import ServerConfig
from hostler_mcp.errors import ConnectionLost, NotReceived, NotRunning, ServerError, Unreachable, first_cause
from hostler_mcp.handshake import connect
from hostler_mcp.http import Streams
from hostler_mcp.npx import NpxStarts
from hostler_mcp.redaction import Redactor
from hostler_mcp.session import McpSession

T = TypeVar("T")

HANDSHAKE_SECONDS = 120  # It leaves `npx` or `uvx` time to download a server.
RESTART_BACKOFF = Backoff(0.1, 30)
STABLE_SECONDS = 10
MIN_RELIST_SECONDS = 0.2  # It holds however often a server says that its tools have changed.
MIN_REDIAL_SECONDS = 1  # It holds however many calls wait for an HTTP server that is down.


class Timeouts(Protocol):
    tool_start_timeout: float
    tool_timeout: float


class Supervisor(ABC):
    """Owns one server's session for as long as `run` runs, and opens another when that one ends.

    A subclass says how the server's streams are opened, and where warnings go.
    """

    refresh_seconds: ClassVar[float]  # The tools are listed this often, even if no change is announced.
    reports_exit: ClassVar[bool] = False  # Whether its stdio streams set `_ended` when the process exits.

    def __init__(
        self,
        definition: ServerConfig,
        npx_starts: NpxStarts,
        timeouts: Timeouts,
        on_change: Callable[[], None],
    ) -> None:
        self.definition = definition
        self.tools: list[Any] | None = None  # This and `capabilities` are kept through a restart.
        self.capabilities: frozenset[str] = frozenset()
        self.error = ""
        self.is_starting = True  # The first attempt has no outcome yet.
        self.is_tried = False  # The first attempt has an outcome, or has run out of time.
        self._npx_starts = npx_starts
        self._timeouts = timeouts
        self._on_change = on_change
        self._note_running: Callable[[], None] = lambda: None
        self._session: McpSession | None = None
        self._connected = asyncio.Event()
        self._wanted = asyncio.Event()
        self._stale = asyncio.Event()
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._request_ends = Changes()
        self._requests = 0

    @property
    @abstractmethod
    def redactor(self) -> Redactor: ...

    @abstractmethod
    def _streams(self, transport: str) -> AbstractAsyncContextManager[Streams]: ...

    @abstractmethod
    def _warn(self, text: str) -> None: ...

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def want(self) -> None:
        """Has an HTTP server that is down dialled again soon, however long the back-off has grown."""
        self._wanted.set()

    async def until_idle(self) -> None:
        await self._request_ends.wait_until(lambda: self.is_idle)

    async def run(self) -> None:
        timer = asyncio.get_running_loop().call_later(
            self._timeouts.tool_start_timeout, self._report_if_silent
        )
        try:
            await self._keep_connected()
        finally:
            timer.cancel()

    async def send(self, work: Callable[[McpSession], Awaitable[T]]) -> T:
        """Runs a request, and repeats it only if the server never received it. Raises ServerError."""
        self._requests += 1
        try:
            try:
                return await self._send_once(work)
            except NotReceived:
                return await self._send_once(work)
        finally:
            self._requests -= 1
            self._request_ends.notify()

    def _on_connected(self, session: McpSession, tasks: Tasks) -> None:
        """Starts the tasks that last as long as this session."""
        tasks.spawn(session.subscribe(self._stale.set))
        tasks.keep_running(partial(self._follow_tools, session))

    async def _before_close(self, session: McpSession) -> None:  # noqa: B027
        """Is awaited when a session has ended, and is still open."""

    def _public_text(self, error: ServerError) -> str:
        """Returns what status and the log may say of an error."""
        return str(error)

    def _start_hint(self) -> str:
        """Returns advice to append to the cause of a failed start."""
        return ""

    async def _list_tools(self, session: McpSession) -> list[Any]:
        return await session.list_tools()

    async def _send_once(self, work: Callable[[McpSession], Awaitable[T]]) -> T:
        if self._session is None:
            self.want()
            await wait_for_event(self._connected, self._timeouts.tool_start_timeout)
        if (session := self._session) is None:
            raise NotRunning(f"is not running: {self.error}")
        try:
            return await work(session)
        except ServerError as error:
            if (session.is_dead or isinstance(error, Unreachable)) and session is self._session:
                self._disconnect()
                self._end(self._public_text(error))
            elif isinstance(error, NotReceived | ConnectionLost):
                self._stale.set()  # A listing shows whether the server has restarted.
            raise

    def _report_if_silent(self) -> None:
        if not self.is_tried:
            seconds = self._timeouts.tool_start_timeout
            message = f"has not answered after {seconds:g} s; its tools will be listed once it does"
            self._report(message, is_starting=True)

    async def _keep_connected(self) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            cause = ""
            try:
                # In a task of its own: the SDK may turn a cancellation into an error, and we would reconnect.
                await race(self._connect())
            except Exception as error:
                cause = _describe(error)
            cause = self._ended.result() if self._ended.done() else cause
            self._report(cause, hint=self._start_hint())
            failures = 0 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            await self._back_off(RESTART_BACKOFF.delay(failures))

    async def _back_off(self, seconds: float) -> None:
        """Waits before the next attempt. A call to an HTTP server ends the wait, as dialling is cheap."""
        self._wanted.clear()
        least = min(seconds, MIN_REDIAL_SECONDS) if self.definition.url else seconds
        await asyncio.sleep(least)
        if not self._requests:
            await wait_for_event(self._wanted, seconds - least)

    def _report(self, error: str, *, is_starting: bool = False, hint: str = "") -> None:
        error = self.redactor.text(error)[: 500 - len(hint)] + hint
        if error and error != self.error:
            self._warn(error)
        self.error, self.is_starting, self.is_tried = error, is_starting, True
        self._on_change()

    def _open_streams(self, transport: str) -> AbstractAsyncContextManager[Streams]:
        self._ended = ended = asyncio.get_running_loop().create_future()
        ended.add_done_callback(lambda _: self._disconnect() if ended is self._ended else None)
        return self._streams(transport)

    async def _connect(self) -> None:
        tasks = Tasks()
        async with (
            self._npx_starts.turn(self.definition) as self._note_running,
            asyncio.timeout(HANDSHAKE_SECONDS) as deadline,
            connect(self.definition, self._open_streams, self._stale.set) as session,
        ):
            self._note_running()
            try:
                self.tools = await session.list_tools()
                deadline.reschedule(None)
                self.capabilities, self._session = session.capabilities, session
                self._on_connected(session, tasks)
                self._connected.set()
                self._report("")
                await asyncio.shield(self._ended)
                await self._before_close(session)
            finally:
                self._disconnect()
                await tasks.close()

    async def _follow_tools(self, session: McpSession) -> None:
        while True:
            await wait_for_event(self._stale, self.refresh_seconds)
            self._stale.clear()
            # A server busy with a long call may not answer, which is no reason to restart it.
            with suppress(TimeoutError):
                cause = ""
                try:
                    async with asyncio.timeout(self._timeouts.tool_timeout):
                        self.tools = await self._list_tools(session)
                except ServerError as error:
                    cause = self._public_text(error)
                if session.is_dead:
                    if self.definition.url or not self.reports_exit:  # An exit's report says more.
                        self._end(cause)
                    return
                self._report(cause)
            await asyncio.sleep(MIN_RELIST_SECONDS)

    def _end(self, cause: str) -> None:
        if not self._ended.done():
            self._ended.set_result(cause)

    def _disconnect(self) -> None:
        self._session = None
        self._connected.clear()


def _describe(error: BaseException) -> str:
    error = first_cause(error)
    if isinstance(error, TimeoutError):
        return f"did not answer within {HANDSHAKE_SECONDS} s"
    return str(error) or type(error).__name__
