"""Tools whose servers the model's backend runs."""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from hostler_common.config import Limits
from hostler_common.errors import BackendUnreachable, DeadlineExceeded, Refusal
from hostler_common.tasks import Tasks
from hostler_node.engines.base import Backend
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Hold, Runner
from hostler_node.tools.hosts.base import tool_list_errors, tool_timed_out
from hostler_node.tools.tool_list import REFRESH_SECONDS, ToolList
from hostler_node.wire.results import ToolResult

log = logging.getLogger("hostler.node")

ABANDONED_CALL_SECONDS = 200  # past KoboldCpp's own limit


class BackendHost:
    def __init__(self, runner: Runner, limits: Limits, on_change: Callable[[], None]) -> None:
        self._runner = runner
        self._limits = limits
        self._on_change = on_change
        self._tasks = Tasks()
        self._tool_list: ToolList | None = None  # outlives the backend, so that listing loads nothing
        self._listed_by: Backend | None = None
        self._listed_at = 0.0
        self._server_errors: dict[str, str] = {}
        self._refreshing = asyncio.Lock()
        self._turn = asyncio.Lock()

    async def tool_list(self, model: Model) -> ToolList:
        backend = self._runner.ready_backend(model)
        if self._tool_list is None or (backend is not None and backend is not self._listed_by):
            async with self._runner.hold(model) as backend:
                return await self._tool_list_of(backend)
        if backend is not None and time.monotonic() - self._listed_at > REFRESH_SECONDS:
            self.refresh(backend)
        return self._tool_list

    def refresh(self, backend: Backend) -> None:
        """In the background and without a hold, so that it keeps nothing loaded."""
        self._listed_at = time.monotonic()
        self._tasks.spawn(self._refresh(backend))

    async def call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[ToolList], None]
    ) -> ToolResult:
        if self._tool_list is not None and self._runner.ready_backend(model) is None:
            check(self._tool_list)  # a call that cannot work loads nothing
        try:
            return await self._call(model, name, arguments, check)
        except BackendUnreachable:
            return await self._call(model, name, arguments, check)

    def errors(self) -> dict[str, str]:
        return self._server_errors | tool_list_errors(self._tool_list)

    def output(self) -> list[str]:
        return []  # the servers write to the backend's output

    async def close(self) -> None:
        await self._tasks.close()

    async def _call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[ToolList], None]
    ) -> ToolResult:
        hold = self._runner.hold(model, len(arguments))
        async with hold as backend:
            try:
                check(await self._tool_list_of(backend))
                async with asyncio.timeout(self._limits.tool_timeout):
                    if backend.can_cancel_tools:
                        return await backend.call_tool(name, arguments)
                    # Waiting here and not in the backend lets a caller leave before its tool starts.
                    await self._turn.acquire()
                    call = self._tasks.spawn(
                        self._call_to_the_end(model, backend, hold.share(), name, arguments)
                    )
                    outcome = await asyncio.shield(call)
                    if isinstance(outcome, Refusal):
                        raise outcome
                    return outcome
            except TimeoutError:
                raise tool_timed_out(name, self._limits.tool_timeout) from None
            except BackendUnreachable:
                self._runner.report_dead(model, backend)
                raise

    async def _call_to_the_end(
        self, model: Model, backend: Backend, hold: Hold, name: str, arguments: msgspec.Raw
    ) -> ToolResult | Refusal:
        """The tool runs on when its caller leaves, so it keeps the model pinned until it returns."""
        try:
            async with asyncio.timeout(ABANDONED_CALL_SECONDS):
                return await backend.call_tool(name, arguments)
        except TimeoutError:
            return tool_timed_out(name, self._limits.tool_timeout)
        except Refusal as error:
            return error
        finally:
            if backend.needs_restart and self._runner.ready_backend(model) is backend:
                self._runner.scheduler.unload(model)
            self._turn.release()
            hold.release()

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
        except Refusal as error:
            log.debug("could not refresh the tools of %s: %s", backend.launch.model.name, error)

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
            log.warning("%s: MCP server %s: %s", backend.launch.model.name, server, errors[server])
        self._listed_by, self._listed_at, self._server_errors = backend, time.monotonic(), errors
        self._on_change()
