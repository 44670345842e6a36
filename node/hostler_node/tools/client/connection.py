"""Keeps one MCP server running and its tool list current."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from http.cookiejar import CookieJar
from typing import Any, TypeVar

from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, Phase, QueueFull, Refusal, RpcError, Unavailable
from hostler_common.tasks import Changes, Tasks, race, wait_for_event
from hostler_mcp.errors import (
    Answered,
    ConnectionLost,
    HttpFailure,
    NotReceived,
    ServerError,
    Unreachable,
    first_cause,
)
from hostler_mcp.handshake import connect
from hostler_mcp.http import Streams, http_streams
from hostler_mcp.npx import NpxStarts, is_servers_own
from hostler_mcp.session import McpSession, Shortcut
from hostler_node.models.model import Model
from hostler_node.sandbox.monitor import RESTART_REASON
from hostler_node.system.output import Output
from hostler_node.system.pacing import LoopShare
from hostler_node.system.processes import Launcher, withheld_hint
from hostler_node.system.silence import TICK_SECONDS
from hostler_node.tools.asking import Asker
from hostler_node.tools.client.links import RecentLinks
from hostler_node.tools.client.liveness import Health, Liveness
from hostler_node.tools.client.owner_sessions import OwnerSessions
from hostler_node.tools.client.stdio import PlainStdio, stdio_streams
from hostler_node.tools.tool_list import REFRESH_SECONDS

log = logging.getLogger("hostler.node")

T = TypeVar("T")

HANDSHAKE_SECONDS = 120  # room for `npx` or `uvx` to download a server
MAX_BACKOFF_SECONDS = 30
STABLE_SECONDS = 10
MIN_RELIST_SECONDS = 0.2  # however often a server says that its tools have changed
MIN_REDIAL_SECONDS = 1  # however many calls wait for an HTTP server that is down
LINE_SECONDS = 0.00005  # about what the SDK spends on each line of an event stream


class ServerConnection:
    """Owns one server's process and session for as long as `run` runs. NodeHost starts and stops it.

    An HTTP server's session here only lists its tools. Requests use their owner's, so that no key's
    cookies or state reach another.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        launcher: Launcher,
        npx_starts: NpxStarts,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self._label = f"{model.name}: MCP server {name}"
        self.definition = model.tools.servers[name]
        self._launcher = launcher
        self._npx_starts = npx_starts
        self._note_running: Callable[[], None] = lambda: None
        self._limits = limits
        self._on_change = on_change
        self._session: McpSession | None = None
        self._shortcut: Shortcut | None = None  # of the process that was last started
        self._owner_sessions = OwnerSessions(self._connect_for_owner)
        self._http_share = LoopShare()
        self._liveness = Liveness(limits)
        self._connected = asyncio.Event()
        self._wanted = asyncio.Event()
        self._stale = asyncio.Event()
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._request_ends = Changes()
        self._requests = 0
        # These two are kept through a restart.
        self.tools: list[Any] | None = None
        self.capabilities: frozenset[str] = frozenset()
        self.links = RecentLinks()
        self.error = ""
        self.is_starting = True  # the first attempt has no outcome yet
        self.is_tried = False  # it has one, or has run out of time
        self.is_outdated = False  # its sandbox is, so NodeHost must replace it
        self.output = Output(model.redactor, self._on_output)

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def want(self) -> None:
        """Has an HTTP server that is down dialled again soon, however long the back-off has grown."""
        self._wanted.set()

    async def until_idle(self) -> None:
        await self._request_ends.wait_until(lambda: self.is_idle)

    async def run(self) -> None:
        timer = asyncio.get_running_loop().call_later(self._limits.tool_start_timeout, self._report_if_silent)
        try:
            await self._keep_connected()
        finally:
            timer.cancel()
            await self._owner_sessions.close()

    async def request(
        self,
        method: str,
        params: dict[str, Any],
        asker: Asker,
        *,
        size: int = 0,
        input_schema: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """It reaches the server at most once. The server's own error is raised as RpcError."""
        result = await self._use(
            lambda session: session.request(
                method,
                {**params, **asker.answers},
                input_schema=input_schema,
                client_capabilities=asker.capabilities,
                on_progress=asker.on_progress,
            ),
            asker.owner,
            size,
        )
        if "resources" in self.capabilities:
            self.links.note(asker.owner, result)
        return result

    async def list_all(self, method: str, key: str, owner: str) -> list[Any]:
        return await self._use(lambda session: session.list_all(method, key), owner, 0)

    async def _use(self, work: Callable[[McpSession], Awaitable[T]], owner: str, size: int) -> T:
        self._requests += 1
        try:
            try:
                return await self._send(work, owner, size)
            except NotReceived:
                return await self._send(work, owner, size)
        except ServerError as error:
            raise self._refusal(error) from error
        finally:
            self._requests -= 1
            self._request_ends.notify()

    async def _send(self, work: Callable[[McpSession], Awaitable[T]], owner: str, size: int) -> T:
        if self._session is None:
            self.want()
            await wait_for_event(self._connected, self._limits.tool_start_timeout)
        if (session := self._session) is None:
            raise Unavailable(f"{self._label} is restarting: {self.error}")
        liveness = self._liveness
        if not liveness.has_room_for(size):
            raise QueueFull(f"{self._label} has yet to read the calls before this one; retry shortly")
        position = liveness.sending(size)
        liveness.awaited_calls.add(position)
        self.output.is_private = True
        try:
            async with (
                self._owner_sessions.use(owner) if self.definition.url else nullcontext(session) as used
            ):
                result = await work(used)
        except ServerError as error:
            liveness.answered(position)
            if (session.is_dead or isinstance(error, Unreachable)) and session is self._session:
                self._disconnect()
                self._end(self._public_text(error))
            elif isinstance(error, NotReceived | ConnectionLost):
                self._stale.set()  # a listing shows whether the server has restarted
            raise
        finally:
            liveness.awaited_calls.discard(position)
        liveness.answered(position)
        return result

    def _refusal(self, error: ServerError) -> Refusal:
        redactor = self.output.redactor
        if isinstance(error, Answered):
            shown = redactor.json(error.error)
            return RpcError(error.code, shown["message"], data=shown.get("data"))
        if isinstance(error, ConnectionLost):
            return BackendFailed(
                f"{self._label} stopped during the call; it is restarting", phase=Phase.RUNNING
            )
        public = self._public_text(error)
        message = redactor.text(f"{self._label}: {public}")[:500]
        if isinstance(error, NotReceived):
            return Unavailable(message)
        quote = error.detail if isinstance(error, HttpFailure) else str(error)
        return BackendFailed(message, phase=Phase.RUNNING, quote=redactor.text(quote)[:500])

    def _public_text(self, error: ServerError) -> str:
        """For status and the log. Once a server has had a request, its own words may repeat that."""
        if not self.output.is_private or isinstance(error, NotReceived | ConnectionLost):
            return str(error)
        if isinstance(error, HttpFailure):
            return str(HttpFailure(error.status))
        if isinstance(error, Answered):
            return f"answered with the JSON-RPC error {error.code}"
        return "gave a reply that cannot be used"

    def _on_output(self, line: str) -> None:
        # A server that runs but never answers, as one that waits for a sign-in does, must hold up no other.
        if is_servers_own(line):
            self._note_running()

    def _report_if_silent(self) -> None:
        if not self.is_tried:
            seconds = self._limits.tool_start_timeout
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
            has_never_run = self.tools is None and not self.definition.url
            self._report(cause, hint=withheld_hint(self.definition.env) if has_never_run else "")
            failures = 0 if time.monotonic() - began > STABLE_SECONDS else failures + 1
            await self._back_off(min(0.05 * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS))

    async def _back_off(self, seconds: float) -> None:
        """Dialling is cheap, so a waiting call cuts the pause short. Starting a process is not."""
        self._wanted.clear()
        least = min(seconds, MIN_REDIAL_SECONDS) if self.definition.url else seconds
        await asyncio.sleep(least)
        if not self._requests:
            await wait_for_event(self._wanted, seconds - least)

    def _report(self, error: str, *, is_starting: bool = False, hint: str = "") -> None:
        error = self.output.redactor.text(error)[: 500 - len(hint)] + hint
        if error and error != self.error:
            log.warning("%s: %s", self._label, error)
        self.error, self.is_starting, self.is_tried = error, is_starting, True
        self._on_change()

    def _open_streams(self, transport: str) -> AbstractAsyncContextManager[Streams]:
        self._ended = ended = asyncio.get_running_loop().create_future()
        ended.add_done_callback(lambda _: self._disconnect() if ended is self._ended else None)
        if transport != "stdio":
            return self._http_streams(transport, self._end)
        self._shortcut = pipe = PlainStdio()
        limit = self._limits.control_bytes
        return stdio_streams(self.definition, self._launcher, self.output, limit, ended, pipe, self._outdate)

    def _outdate(self) -> None:
        log.info("%s %s", self._label, RESTART_REASON)
        self.is_outdated = True
        self._on_change()

    def _http_streams(
        self, transport: str, on_end: Callable[[str], None], cookies: CookieJar | None = None
    ) -> AbstractAsyncContextManager[Streams]:
        async def pace(lines: int) -> None:
            self._http_share.spend(LINE_SECONDS * lines)
            await asyncio.sleep(self._http_share.delay())

        return http_streams(self.definition, transport, self._limits.control_bytes, on_end, pace, cookies)

    def _connect_for_owner(
        self, cookies: CookieJar, on_end: Callable[[str], None]
    ) -> AbstractAsyncContextManager[McpSession]:
        open_streams = partial(self._http_streams, on_end=on_end, cookies=cookies)
        return connect(self.definition, open_streams, self._stale.set)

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
                self.capabilities, session.shortcut = session.capabilities, self._shortcut
                self._session, self._liveness = session, Liveness(self._limits)
                self._connected.set()
                self._report("")
                tasks.spawn(session.subscribe(self._stale.set))
                tasks.spawn(self._follow_tools(session))
                tasks.spawn(self._watch())
                await asyncio.shield(self._ended)
            finally:
                self._disconnect()
                await tasks.close()

    async def _follow_tools(self, session: McpSession) -> None:
        while True:
            await wait_for_event(self._stale, REFRESH_SECONDS)
            self._stale.clear()
            # A server busy with a long call may not answer, which is no reason to restart it.
            with suppress(TimeoutError):
                position, error_text = self._liveness.sending(), ""
                try:
                    async with asyncio.timeout(self._limits.tool_timeout):
                        self.tools = await session.list_tools()
                except ServerError as error:
                    error_text = self._public_text(error)
                if session.is_dead:
                    if self.definition.url:  # a process's end is reported with its last words
                        self._end(error_text)
                    return
                self._liveness.answered(position)
                self._report(error_text)
            await asyncio.sleep(MIN_RELIST_SECONDS)

    async def _watch(self) -> None:
        """A listing is the probe, because some servers ignore `ping`, and modern ones have none."""
        health = Health.FINE
        while health is not Health.HUNG:
            await asyncio.sleep(TICK_SECONDS)
            self._owner_sessions.drop_idle()
            earlier, health = health, self._liveness.tick()
            if health is not Health.FINE:
                self._stale.set()
            if health is Health.SILENT and earlier is not health:
                self._report("has stopped answering; it is restarted unless it is only busy with a long call")
        self._owner_sessions.end_sessions()
        self._end("had stopped answering, and is being restarted")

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
