"""The one way in: every request is checked, served, refused, counted and logged here."""

import asyncio
import logging

from starlette.types import Receive, Scope, Send

from hostler_common.body_budget import BodyBudget
from hostler_common.config import Config
from hostler_common.errors import MethodNotAllowed, NotFound, Refusal, Unavailable, drop_frames
from hostler_master.http.access import Access, Right
from hostler_master.http.request import HttpRequest
from hostler_master.http.routes import Route, RouteTable
from hostler_master.routing.record import RequestRecord
from hostler_master.status.metrics import Metrics
from hostler_master.status.request_log import log_record

log = logging.getLogger("hostler.master")


class Gate:
    """The ASGI app. No route runs, and no body is read, until the caller has shown the route's right."""

    def __init__(self, config: Config, routes: RouteTable, metrics: Metrics) -> None:
        self._routes = routes
        self._access = Access(config)
        self._limits = config.limits
        # A node in this process keeps a copy of its own.
        self._budget = BodyBudget(config.limits, "master", copies=2 if config.hosts_models else 1)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send, self._limits, self._budget)
        try:
            await self._admit(http).serve(http)
        except Refusal as error:
            drop_frames(error)
            await http.refuse(error)
        except asyncio.CancelledError as error:
            drop_frames(error)
            if not http.hung_up:
                await http.refuse(http.interruption or Unavailable("the master is stopping"))
        except Exception:
            log.exception("request %s failed", http.record.request_id)
            await http.refuse(Refusal("the master failed; its log has the cause"))
        finally:
            http.close()
            self._report(http.record)

    def _admit(self, http: HttpRequest) -> Route:
        peer = http.scope["client"][0] if http.scope.get("client") else ""
        if route := self._routes.find(http.record.method, http.path):
            http.record.caller = self._access.check(route.right, peer, http.headers)
            return route
        others = self._routes.at(http.path)
        self._access.check(others[0].right if others else Right.OPEN, peer, http.headers)
        if others:
            methods = sorted({route.method for route in others})
            raise MethodNotAllowed(f"use {' or '.join(methods)} on this route", allow=", ".join(methods))
        setting = self._routes.switched_off.get(http.path)
        raise NotFound(f"there is no such route; {setting} is off" if setting else "there is no such route")

    def _report(self, record: RequestRecord) -> None:
        if record.method == "GET" and record.status == 200 and not log.isEnabledFor(logging.DEBUG):
            return  # probes, scrapes and dashboards poll, and would bury the rest
        self._metrics.observe(record)
        log_record(record)
