"""Gives each owner a session and cookies of their own with one HTTP server."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from http.cookiejar import CookieJar

from hostler_common.errors import QueueFull
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.errors import HttpFailure, NotReceived, first_cause
from hostler_mcp.session import McpSession

MAX_OWNERS = 1000
IDLE_SECONDS = 24 * 3600
HANDSHAKE_SECONDS = 30
REFUSAL_SECONDS = 2  # for calls on a dead session to learn that they were refused, and so can be sent again

# It is given the cookies, and a function to call if the transport can carry nothing more.
Connect = Callable[[CookieJar, Callable[[str], None]], AbstractAsyncContextManager[McpSession]]


@dataclass(eq=False)
class _Opening:
    """One session, from its handshake to its end."""

    session: McpSession | None = None
    failure: BaseException | None = None
    calls: int = 0
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class _Owner:
    opening: _Opening
    cookies: CookieJar  # they outlast a session that the server has forgotten
    used_at: float


class OwnerSessions:
    """Owns a task for each open session, until `close`. A session is opened by its owner's first request."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._owners: dict[str, _Owner] = {}  # the least recently used is first
        self._tasks = Tasks()
        self._call_ends = Changes()

    @asynccontextmanager
    async def use(self, owner: str) -> AsyncIterator[McpSession]:
        """Yields the owner's session, and opens it if needed. Raises NotReceived or QueueFull."""
        opening = self._opening_for(owner)
        opening.calls += 1
        try:
            await opening.is_settled.wait()
            if opening.session is None:
                raise _not_opened(opening.failure)
            yield opening.session
        finally:
            opening.calls -= 1
            if opening.session is not None and opening.session.is_dead:
                opening.has_ended.set()
            self._call_ends.notify()

    def end_sessions(self) -> None:
        for owner in self._owners.values():
            owner.opening.has_ended.set()

    def drop_idle(self) -> None:
        while self._owners:
            name, owner = next(iter(self._owners.items()))
            if owner.opening.calls or time.monotonic() - owner.used_at < IDLE_SECONDS:
                return
            self._owners.pop(name).opening.has_ended.set()

    async def close(self) -> None:
        await self._tasks.close()

    def _opening_for(self, name: str) -> _Opening:
        known = self._owners.pop(name, None)
        if known is None and len(self._owners) >= MAX_OWNERS:
            self._drop_least_used()
        cookies = known.cookies if known else CookieJar()
        if known and not known.opening.has_ended.is_set():
            opening = known.opening
        else:
            self._tasks.spawn(self._keep_open(opening := _Opening(), cookies))
        self._owners[name] = _Owner(opening, cookies, time.monotonic())
        return opening

    def _drop_least_used(self) -> None:
        idle = next((name for name, owner in self._owners.items() if not owner.opening.calls), None)
        if idle is None:
            raise QueueFull(f"{MAX_OWNERS} keys have calls running on this MCP server; retry shortly")
        self._owners.pop(idle).opening.has_ended.set()

    async def _keep_open(self, opening: _Opening, cookies: CookieJar) -> None:
        try:
            async with (
                asyncio.timeout(HANDSHAKE_SECONDS) as deadline,
                self._connect(cookies, lambda _: opening.has_ended.set()) as opening.session,
            ):
                deadline.reschedule(None)
                opening.is_settled.set()
                await opening.has_ended.wait()
                await self._call_ends.wait_until(lambda: not opening.calls, REFUSAL_SECONDS)
        except Exception as error:  # the SDK raises many kinds, and whoever waits for the session is told
            opening.failure = first_cause(error)
        finally:
            opening.has_ended.set()
            opening.is_settled.set()


def _not_opened(failure: BaseException | None) -> NotReceived:
    """Makes a new error for each waiter, as raising one adds to its traceback."""
    if isinstance(failure, NotReceived):
        return type(failure)(str(failure))
    cause = (
        HttpFailure(failure.status) if isinstance(failure, HttpFailure) else "it must allow one for each key"
    )
    return NotReceived(f"opened no session for this key: {cause}")
