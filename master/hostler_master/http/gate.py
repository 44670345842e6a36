"""The one way in: every request is checked, served, refused, counted and logged here."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import Receive, Scope, Send

from hostler_common.apis import mcp
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import (
    MethodNotAllowed,
    NotFound,
    RequestError,
    Unavailable,
    UnknownCredential,
    drop_frames,
)
from hostler_common.rpc.body_budget import BodyBudget
from hostler_master.accounts.keyring import Keyring
from hostler_master.http.access import ADMIN_RIGHTS, Access, Right
from hostler_master.http.request import HttpRequest
from hostler_master.http.routes import Route, RouteTable
from hostler_master.http.slow_requests import SlowRequests
from hostler_master.routing.record import RequestRecord

log = logging.getLogger("hostler.master")


class Gate:
    """The ASGI app. No route runs, and no body is read, until the caller has shown the route's right."""

    def __init__(
        self,
        live: LiveConfig,
        keyring: Keyring,
        routes: RouteTable,
        report: Callable[[RequestRecord], None],
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        """`catch_up` reads the keys and sessions that other masters have just issued."""
        self._catch_up = catch_up
        config = live.config
        self._routes = routes
        self._access = Access(config, keyring)
        self._limits = config.limits
        # A node in this process keeps a copy of its own.
        self._budget = BodyBudget(config.limits, "master", copies=2 if config.hosts_models else 1)
        self._admin_budget = BodyBudget(config.limits, "master")  # so that no client can keep an admin out
        self._running: dict[HttpRequest, asyncio.Task[Any] | None] = {}
        self._slow_requests = SlowRequests()
        self._report = report

        def follow_reload() -> None:
            self._access = Access(config, keyring)

        live.listeners.append(follow_reload)
        keyring.on_revoked = self._end_requests_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send, self._limits, self._budget, self._slow_requests)
        try:
            try:
                route = self._admit(http)
            except UnknownCredential:
                await self._catch_up()
                route = self._admit(http)
            self._running[http] = asyncio.current_task()
            try:
                await route.serve(http)
            finally:
                del self._running[http]
        except RequestError as error:
            drop_frames(error)
            http.record.caller = http.record.caller or self._access.name_behind(http.headers)
            await http.refuse(error)
        except asyncio.CancelledError as error:
            drop_frames(error)
            if not http.hung_up:
                await http.refuse(http.interruption or Unavailable("the master is stopping"))
        except Exception:
            log.exception("request %s failed", http.record.request_id)
            await http.refuse(RequestError("the master failed; its log has the cause"))
        finally:
            http.close()
            self._report(http.record)

    def _end_requests_of(self, subject: str, refusal: RequestError) -> None:
        for http, task in self._running.items():
            is_theirs = subject in (http.caller.digest, http.caller.owner)
            if task and is_theirs and not (http.outlives_key or http.interruption):
                http.interruption = refusal
                task.cancel()

    def _admit(self, http: HttpRequest) -> Route:
        peer = http.scope["client"][0] if http.scope.get("client") else ""
        method, raw_path = http.record.method, http.scope["raw_path"]
        if route := self._routes.find(method, http.path, raw_path):
            budget = self._admin_budget if route.right in ADMIN_RIGHTS else self._budget
            http.admit(self._access.check(route.right, peer, http.headers, method, http.path), budget)
            if route.right is not Right.OPEN:
                http.record.caller, http.record.key_name = http.caller.name, http.caller.key_name
            return route
        others = self._routes.at(http.path, raw_path)
        self._access.check(others[0].right if others else Right.OPEN, peer, http.headers, method, http.path)
        if others:
            methods = sorted({route.method for route in others})
            raise MethodNotAllowed(f"use {' or '.join(methods)} on this route", allow=", ".join(methods))
        if reason := self._routes.absent.get(mcp.PATH if mcp.model_in(http.path) else http.path):
            raise NotFound(f"there is no such route; {reason}")
        if meant := self._routes.meant_by(http.path):
            raise NotFound(f"there is no such route; did you mean {meant}? Check the client's base URL")
        raise NotFound("there is no such route")
