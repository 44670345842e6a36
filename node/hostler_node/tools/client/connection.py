"""Supervises one MCP server for the node: sandboxed, checked for hangs, and private to each key."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from http.cookiejar import CookieJar
from pathlib import Path
from typing import Any, TypeVar

from hostler_common.config.settings import Limits
from hostler_common.errors import (
    BackendFailed,
    Phase,
    QueueFull,
    RequestError,
    RpcError,
    StaleModel,
    Unavailable,
)
from hostler_common.tasks import Tasks
from hostler_mcp.errors import Answered, ConnectionLost, HttpFailure, NotReceived, NotRunning, ServerError
from hostler_mcp.handshake import connect
from hostler_mcp.http import Streams, http_streams
from hostler_mcp.npx import NpxStarts, is_servers_own
from hostler_mcp.redaction import Redactor
from hostler_mcp.session import McpSession, Shortcut
from hostler_mcp.supervisor import Supervisor
from hostler_node.models.model import Model
from hostler_node.sandbox.monitor import RESTART_REASON
from hostler_node.sandbox.sandbox import Confinement
from hostler_node.system.output import Output
from hostler_node.system.pacing import LoopShare
from hostler_node.system.processes import Launcher, withheld_hint
from hostler_node.system.silence import TICK_SECONDS
from hostler_node.tools.client.links import RecentLinks
from hostler_node.tools.client.liveness import Health, Liveness
from hostler_node.tools.client.oauth_probe import offers_oauth
from hostler_node.tools.client.owner_sessions import OwnerSessions
from hostler_node.tools.client.stdio import PlainStdio, stdio_streams
from hostler_node.tools.client_context import ClientContext
from hostler_node.tools.tool_list import REFRESH_SECONDS

log = logging.getLogger("hostler.node")

T = TypeVar("T")

LINE_SECONDS = 0.00005  # about what the SDK spends on each line of an event stream


class ServerConnection(Supervisor):
    """Owns one server's process and session for as long as `run` runs. NodeHost starts and stops it.

    An HTTP server's session here only lists its tools. Requests use their owner's, so that no key's
    cookies or state reach another.
    """

    refresh_seconds = REFRESH_SECONDS
    reports_exit = True

    def __init__(
        self,
        model: Model,
        name: str,
        launcher: Launcher,
        npx_starts: NpxStarts,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(model.tools.servers[name], npx_starts, limits, on_change)
        self.name = name
        self.links = RecentLinks()
        self.is_outdated = False  # Its sandbox is out of date, so NodeHost must replace it.
        self.asks_for_oauth = False  # It has just shown that, so each owner must connect for themselves.
        self._access_token = ""
        self.output = Output(model.redactor, self._on_output)
        self._label = f"{model.name}: MCP server {name}"
        self._launcher = launcher
        self._limits = limits
        self._shortcut: Shortcut | None = None  # It belongs to the process that was last started.
        self._owner_sessions = OwnerSessions(self._connect_for_owner)
        self._http_share = LoopShare()
        self._liveness = Liveness(limits)

    @property
    def redactor(self) -> Redactor:
        return self.output.redactor

    @property
    def is_connected(self) -> bool:
        return self._session is not None

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            # Callbacks tie this object into cycles, so its tools would otherwise wait for a full collection.
            self.tools = None
            await self._owner_sessions.close()

    async def request(
        self,
        method: str,
        params: dict[str, Any],
        context: ClientContext,
        *,
        size: int = 0,
        input_schema: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Sends a request at most once. Raises the server's own error as RpcError."""
        result = await self._use(
            lambda session: session.request(
                method,
                {**params, **context.answers},
                input_schema=input_schema,
                client_capabilities=context.capabilities,
                on_progress=context.on_progress,
            ),
            context.owner,
            size,
        )
        if "resources" in self.capabilities:
            self.links.note(context.owner, result)
        return result

    async def list_all(self, method: str, key: str, owner: str) -> list[Any]:
        return await self._use(lambda session: session.list_all(method, key), owner, 0)

    async def _use(self, work: Callable[[McpSession], Awaitable[T]], owner: str, size: int) -> T:
        try:
            return await self.send(partial(self._send_as, owner, work, size))
        except ServerError as error:
            if await self._shows_oauth(error):
                self._on_change()
                raise StaleModel(f"{self._label} asks for OAuth; send the request again") from error
            raise self._refusal(error) from error

    async def _connect(self) -> None:
        try:
            await super()._connect()
        except ServerError as error:
            await self._shows_oauth(error)
            raise

    async def _shows_oauth(self, error: ServerError) -> bool:
        definition = self.definition
        if definition.may_ask_for_oauth and isinstance(error, HttpFailure) and error.asks_for_credentials:
            self.asks_for_oauth = self.asks_for_oauth or await offers_oauth(definition.url, error)
            return self.asks_for_oauth
        return False

    @property
    def _may_quote_requests(self) -> bool:
        return self.output.is_private

    def _session_of(self, owner: str, session: McpSession) -> AbstractAsyncContextManager[McpSession]:
        """Returns the session for an owner's request. From now on, the server's output may quote that."""
        self.output.is_private = True
        return self._owner_sessions.use(owner) if self.definition.url else nullcontext(session)

    def _confine(self, temporary: Path) -> Confinement:
        return self._launcher.sandbox.for_server(self.definition, temporary)

    async def _send_as(
        self, owner: str, work: Callable[[McpSession], Awaitable[T]], size: int, session: McpSession
    ) -> T:
        if not self._liveness.has_room_for(size, owner):
            raise QueueFull(f"{self._label} has yet to read the calls before this one; retry shortly")
        with self._liveness.request(size, owner, is_call=True):
            async with self._session_of(owner, session) as used:
                return await work(used)

    async def _list_tools(self, session: McpSession) -> list[Any]:
        with self._liveness.request():
            return await session.list_tools()

    def _refusal(self, error: ServerError) -> RequestError:
        redactor = self.output.redactor
        if isinstance(error, NotRunning):
            return Unavailable(f"{self._label} is restarting: {self.error}")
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
        """Describes an error for status and the log, without words that may repeat a request."""
        if not self._may_quote_requests or isinstance(error, NotReceived | ConnectionLost):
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

    def _warn(self, text: str) -> None:
        if not self.asks_for_oauth:
            log.warning("%s: %s", self._label, text)

    def _start_hint(self) -> str:
        return withheld_hint(self.definition.env) if self.tools is None and not self.definition.url else ""

    def _on_connected(self, session: McpSession, tasks: Tasks) -> None:
        super()._on_connected(session, tasks)
        session.shortcut, self._liveness = self._shortcut, Liveness(self._limits)
        tasks.keep_running(self._watch)

    def _streams(self, transport: str) -> AbstractAsyncContextManager[Streams]:
        if transport != "stdio":
            return self._http_streams(transport, self._end)
        self._shortcut = pipe = PlainStdio()
        limit = self._limits.control_bytes
        return stdio_streams(
            self.definition,
            self._launcher,
            self._confine,
            self.output,
            limit,
            self._ended,
            pipe,
            self._outdate,
        )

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

        return http_streams(
            self.definition,
            transport,
            self._limits.control_bytes,
            on_end,
            pace,
            cookies,
            lambda: self._access_token,
        )

    def _connect_for_owner(
        self, cookies: CookieJar, on_end: Callable[[str], None]
    ) -> AbstractAsyncContextManager[McpSession]:
        open_streams = partial(self._http_streams, on_end=on_end, cookies=cookies)
        return connect(self.definition, open_streams, self._stale.set)

    async def _watch(self) -> None:
        """Restarts a server that hangs.

        A listing is the probe, because some servers ignore `ping`, and modern ones have none.
        """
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
