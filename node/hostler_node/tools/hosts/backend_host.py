"""Tools whose servers the model's backend runs."""

import asyncio
import logging
import time
from collections.abc import Callable

from hostler_common.config.settings import Limits
from hostler_common.errors import BackendUnreachable, DeadlineExceeded, RequestError, StaleModel
from hostler_common.rpc.route_pb2 import Trailer
from hostler_common.tasks import KeyedSemaphore, Tasks
from hostler_node.engines.base import Backend
from hostler_node.models.model import EngineModel, Model, backend_hosts_tools
from hostler_node.scheduling.lease import BackendLease
from hostler_node.scheduling.runner import Runner
from hostler_node.tools.hosts.base import tool_list_errors, tool_timed_out
from hostler_node.tools.tool_list import REFRESH_SECONDS, ToolCall, ToolList
from hostler_node.wire.results import ToolResult

log = logging.getLogger("hostler.node")

ABANDONED_CALL_SECONDS = 200  # past KoboldCpp's own limit


class BackendHost:
    """Owns the cached tool list, and any call that the backend runs on after its caller has left."""

    runs_servers = False

    def __init__(
        self, model: EngineModel, runner: Runner, limits: Limits, on_change: Callable[[], None]
    ) -> None:
        self._spec = model.backend
        self._runner = runner
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._tool_list: ToolList | None = None  # outlives the backend, so that listing loads nothing
        self._listed_by: Backend | None = None
        self._listed_at = 0.0
        self._first_without_tools: Backend | None = None  # since a backend last listed some
        self._server_errors: dict[str, str] = {}
        self._last_timeout = ""
        self._first_timeout: tuple[Backend, float] | None = None  # since a call was last answered
        self._refreshing = asyncio.Lock()
        self._turn = asyncio.Lock()
        # A backend runs one call at a time on each server, in order of arrival, so no key may send it more.
        self._key_turns = KeyedSemaphore(len(self._spec.servers))

    async def tool_list(self, trailer: Trailer) -> ToolList:
        backend = self._runner.ready_backend(self._spec)
        is_outdated = backend is not None and backend is not self._listed_by
        if self._tool_list is None or is_outdated or self._is_in_doubt:
            with await self._runner.acquire(self._spec, trailer) as backend:
                try:
                    return await self._trusted_list_of(backend)
                except BackendUnreachable as error:
                    raise self._runner.report_dead(backend) from error
        if backend is not None and time.monotonic() - self._listed_at > REFRESH_SECONDS:
            self.refresh(backend)
        return self._tool_list

    @property
    def known_tools(self) -> ToolList | None:
        return self._tool_list

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        is_unloaded = self._runner.ready_backend(self._spec) is None
        if self._tool_list is not None and is_unloaded and not self._is_in_doubt:
            self._tool_list.check(call)  # a call that cannot work loads nothing
        lease = await self._runner.acquire(
            self._spec, trailer, len(call.arguments), sender=call.context.sender
        )
        began = time.monotonic()
        with lease as backend:
            try:
                (await self._trusted_list_of(backend)).check(call)
                trailer.tool = call.name
                async with (
                    asyncio.timeout(self._limits.tool_timeout),
                    self._key_turns.of(call.context.sender.name),
                ):
                    result = await self._send(call, lease)
            except TimeoutError:
                error = tool_timed_out(call.name, self._limits.tool_timeout)
                self._show_timeout(f"{error}; {self._judge_timeout(backend, began)}")
                raise error from None
            except BackendUnreachable as error:
                raise self._runner.report_dead(backend) from error
        self._first_timeout = None
        self._show_timeout("")
        return result

    def adopt(self, model: Model) -> bool:
        """Takes a new revision of the model, if the same engine hosts the same servers."""
        if not backend_hosts_tools(model):
            return False
        if (model.backend.engine, model.backend.servers) != (self._spec.engine, self._spec.servers):
            return False
        self._spec = model.backend
        return True

    def refresh(self, backend: Backend) -> None:
        """Lists the tools again in the background. It takes no lease, so it keeps nothing loaded."""
        if backend is self._runner.ready_backend(self._spec):
            self._listed_at = time.monotonic()
            self._tasks.spawn(self._refresh(backend))

    def errors(self) -> dict[str, str]:
        last_call = {"last call": self._last_timeout} if self._last_timeout else {}
        return self._server_errors | last_call | tool_list_errors(self._tool_list)

    def output(self) -> list[str]:
        return []  # the servers write to the backend's output

    async def close(self) -> None:
        await self._tasks.close()

    async def _send(self, call: ToolCall, lease: BackendLease) -> ToolResult:
        if lease.backend.can_cancel_tools:
            lease.stay()
            return await lease.backend.call_tool(call.name, call.arguments)
        # Waiting here and not in the backend lets a caller leave before its tool starts.
        await self._turn.acquire()
        lease.stay()
        outcome = await asyncio.shield(self._tasks.spawn(self._call_to_the_end(call, lease.share())))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _judge_timeout(self, backend: Backend, began: float) -> str:
        """Unloads the model after a second timeout in a row, and says what was done.

        The node cannot probe a backend's servers, so one timeout may be just a slow tool.
        """
        if self._first_timeout is None or self._first_timeout[0] is not backend:
            self._first_timeout = backend, time.monotonic()
        if began < self._first_timeout[1]:
            return "the model is unloaded, to restart its servers, if the next call times out too"
        log.warning("%s: its tools have stopped answering, so it is unloaded", self._spec.name)
        self._runner.restart_when_idle(backend)
        return "the model was unloaded, to restart its servers"

    def _show_timeout(self, message: str) -> None:
        if message != self._last_timeout:
            self._last_timeout = message
            self._on_change()

    async def _call_to_the_end(self, call: ToolCall, lease: BackendLease) -> ToolResult | RequestError:
        """Runs a call that cannot be cancelled, and keeps the model loaded until it returns."""
        with lease as backend:
            try:
                async with asyncio.timeout(ABANDONED_CALL_SECONDS):
                    return await backend.call_tool(call.name, call.arguments)
            except TimeoutError:
                return tool_timed_out(call.name, self._limits.tool_timeout)
            except RequestError as error:
                return error
            finally:
                if backend.needs_restart:
                    self._runner.restart_when_idle(backend)
                self._turn.release()

    @property
    def _is_in_doubt(self) -> bool:
        """Backends skip a server that fails to start, so an empty list is believed only from a second one."""
        return self._listed_by is not None and self._listed_by is self._first_without_tools

    async def _trusted_list_of(self, backend: Backend) -> ToolList:
        tool_list = await self._tool_list_of(backend)
        if self._is_in_doubt:
            self._runner.restart_when_idle(backend)
            raise StaleModel(f"{self._spec.name} listed no tools, and is restarting; send the request again")
        return tool_list

    async def _tool_list_of(self, backend: Backend) -> ToolList:
        if self._listed_by is not backend:
            async with self._refreshing:
                if self._listed_by is not backend:
                    await self._fetch(backend)
        assert self._tool_list is not None
        return self._tool_list

    async def _refresh(self, backend: Backend) -> None:
        try:
            await (self._fetch(backend) if backend is self._listed_by else self._tool_list_of(backend))
        except RequestError as error:
            log.debug("could not refresh the tools of %s: %s", backend.launch.spec.name, error)

    async def _fetch(self, backend: Backend) -> None:
        seconds = self._limits.tool_timeout
        fetch = asyncio.ensure_future(backend.list_tools())
        gone = asyncio.ensure_future(backend.wait())
        try:
            await asyncio.wait([fetch, gone], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not fetch.done() and gone.done():
                raise BackendUnreachable(gone.result())
            if not fetch.done():
                raise DeadlineExceeded(f"{backend.program} had not listed all its tools after {seconds:g} s")
            tools, errors = fetch.result()
        finally:
            fetch.cancel()
            gone.cancel()
        if self._tool_list is None or self._tool_list.sources != {"": tools}:
            self._tool_list = ToolList({"": tools})
        for server in errors.keys() - self._server_errors.keys():
            log.warning("%s: MCP server %s: %s", backend.launch.spec.name, server, errors[server])
        self._first_without_tools = None if tools else self._first_without_tools or backend
        self._listed_by, self._listed_at, self._server_errors = backend, time.monotonic(), errors
        self._on_change()
