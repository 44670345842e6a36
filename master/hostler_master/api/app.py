"""Every HTTP route, with the right that it demands."""

import re
from collections.abc import Awaitable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from hostler_common.api_paths import OLLAMA_MANAGING_PATHS, RELAYED_PATHS
from hostler_master.api.admin.dashboard import DashboardRoutes
from hostler_master.api.admin.declared_models import DeclarationRoutes
from hostler_master.api.admin.keys import Keys
from hostler_master.api.admin.learning import LearningRoutes
from hostler_master.api.admin.maintenance import Maintenance
from hostler_master.api.admin.models import Admin
from hostler_master.api.admin.monitoring import Monitoring
from hostler_master.api.health import health_routes
from hostler_master.api.inference.ollama_discovery import OllamaDiscovery
from hostler_master.api.inference.openai_discovery import discovery_routes
from hostler_master.api.inference.relay import Inference
from hostler_master.api.mcp.routes import FEEDBACK_PATH, SELECT_PATH, ToolRoutes
from hostler_master.api.openapi import openapi_routes
from hostler_master.api.pages import page_routes
from hostler_master.http.access import Right
from hostler_master.http.fastapi_bridge import add_router
from hostler_master.http.gate import Gate
from hostler_master.http.rendering import MCP_PATH
from hostler_master.http.routes import Route, RouteTable
from hostler_master.master import Master

_HEADERS_FOR_PAGES = ("X-Request-Id", "X-Hostler-Node", "Server-Timing", "Retry-After")


def build_app(master: Master) -> ASGIApp:
    table = route_table(master)
    gate = Gate(master.live, master.accounts.keyring, table, master.reporter.report)
    methods = sorted({route.method for route in table})
    entrance: ASGIApp = gate

    def follow_origins() -> None:
        nonlocal entrance
        origins = master.config.server.allowed_origins
        with_cors = CORSMiddleware(
            gate,
            allow_origin_regex="(?i)" + "|".join(map(re.escape, origins)),  # its list would mind the case
            allow_methods=methods,
            allow_headers=["*"],
            expose_headers=_HEADERS_FOR_PAGES,
        )
        entrance = with_cors if origins else gate

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return entrance(scope, receive, send)

    follow_origins()
    master.live.listeners.append(follow_origins)
    return app


def route_table(master: Master) -> RouteTable:
    table = RouteTable()
    _add_forwarded_routes(table, master)
    _add_fastapi_routes(table, master)
    table.absent |= dict.fromkeys(
        OLLAMA_MANAGING_PATHS,
        "only the models that `ollama list` shows are served, and `hostler model apply` adds one",
    )
    return table


def _add_forwarded_routes(table: RouteTable, master: Master) -> None:
    """These skip FastAPI, whose routing costs as much as all their own work."""
    inference, tools = Inference(master), ToolRoutes(master)
    for path in sorted(RELAYED_PATHS):
        table.add(Route("POST", path, Right.INFERENCE, inference))
    for path, serve in ((MCP_PATH, tools.mcp), (SELECT_PATH, tools.select), (FEEDBACK_PATH, tools.feedback)):
        if master.config.mcp.enabled:
            table.add(Route("POST", path, Right.TOOLS, serve))
        else:
            table.absent[path] = "mcp.enabled is off"


def _add_fastapi_routes(table: RouteTable, master: Master) -> None:
    admin, monitoring, learning = Admin(master), Monitoring(master), LearningRoutes(master)
    routers = [
        (health_routes(master.stopping), Right.OPEN),
        (page_routes(), Right.OPEN),
        *DashboardRoutes(master).routers(),
        (OllamaDiscovery(master).routes(), Right.INFERENCE),
        (discovery_routes(master.status, master.directory), Right.INFERENCE),
        (monitoring.routes(), Right.MONITOR),
        (monitoring.usage_routes(), Right.OWN_USAGE),
        (learning.routes(), Right.MONITOR),
        (learning.admin_routes(), Right.ADMIN),
        (admin.routes(), Right.ADMIN),
        (Maintenance(master).routes(), Right.ADMIN),
        (Keys(master).routes(), Right.ADMIN_KEY),
        (DeclarationRoutes(master).routes(), Right.ADMIN_KEY),
        (admin.keyed_routes(), Right.ADMIN_KEY),
    ]
    schema = openapi_routes([router for router, _ in routers], has_tools=master.config.mcp.enabled)
    for router, right in (*routers, (schema, Right.MONITOR)):
        add_router(table, router, right, master.config.limits)
