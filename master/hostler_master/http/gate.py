"""The one way in: every request is checked, served, refused, counted and logged here."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

from hostler_common.config import Config
from hostler_common.errors import MethodNotAllowed, NotFound, Refusal, Unavailable
from hostler_common.logs import log_request
from hostler_master.http.access import Access, Right
from hostler_master.http.request import BodyBudget, HttpRequest
from hostler_master.status.metrics import Metrics

log = logging.getLogger("hostler.master")

CLIENT_LEFT = 499


class Route(NamedTuple):
    right: Right
    method: str
    serve: Callable[[HttpRequest], Awaitable[None]]


class Gate:
    def __init__(self, config: Config, routes: Mapping[str, Route], metrics: Metrics) -> None:
        self._routes = routes
        self._access = Access(config)
        self._limits = config.limits
        self._budget = BodyBudget(config.limits)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send, self._limits, self._budget)
        try:
            await self._route(http).serve(http)
        except Refusal as error:
            await http.refuse(error)
        except asyncio.CancelledError:
            if not http.hung_up:
                await http.refuse(http.interruption or Unavailable("the master is stopping"))
        except Exception:
            log.exception("request %s failed", http.request_id)
            await http.refuse(Refusal("the master failed; its log has the cause"))
        finally:
            http.close()
            self._record(http)

    def _route(self, http: HttpRequest) -> Route:
        """Paths are matched exactly, so no spelling of another path can reach a route."""
        route = self._routes.get(http.path)
        if route is None and http.path.rpartition("/")[0] == "/v1/models":
            route = self._routes["/v1/models/{model}"]
        peer = http.scope["client"][0] if http.scope.get("client") else ""
        self._access.check(route.right if route else Right.OPEN, peer, http.headers)
        if route is None:
            hint = "; mcp.enabled is off" if http.path in ("/router/mcp", "/router/v1/tools/select") else ""
            raise NotFound(f"there is no such route{hint}")
        if http.scope["method"] != route.method:
            raise MethodNotAllowed(f"use {route.method} on this route", allow=route.method)
        return route

    def _record(self, http: HttpRequest) -> None:
        job, method = http.job, http.scope["method"]
        status = CLIENT_LEFT if http.hung_up else http.status
        seconds = time.monotonic() - http.began
        if method == "GET" and status == 200 and not log.isEnabledFor(logging.DEBUG):
            return  # probes, scrapes and dashboards poll, and would bury the rest
        self._metrics.finished(job, status, http.error_code, seconds)
        log_request(
            log,
            f"{method} {http.path[:200]}",
            request_id=http.request_id,
            model=job.model if job else "",
            node=job.node if job else "",
            status=status,
            ms=round(seconds * 1000),
            **({"error": http.error_code} if http.error_code else {}),
        )
