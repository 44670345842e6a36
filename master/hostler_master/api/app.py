"""Every HTTP route, with the right that it demands."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from hostler_common.api_paths import RELAYED_PATHS
from hostler_master.api.admin import Admin
from hostler_master.api.dashboard import dashboard_routes
from hostler_master.api.discovery import discovery_routes
from hostler_master.api.health import health_routes
from hostler_master.api.inference import Inference
from hostler_master.api.openapi import openapi_routes
from hostler_master.api.tools import SELECT_PATH, ToolRoutes
from hostler_master.http.access import Right
from hostler_master.http.fastapi_bridge import add_router
from hostler_master.http.gate import Gate
from hostler_master.http.rendering import MCP_PATH
from hostler_master.http.routes import Route, RouteTable
from hostler_master.master import Master


def build_app(master: Master) -> ASGIApp:
    table = route_table(master)
    gate = Gate(master.config, table, master.metrics)
    if not (origins := master.config.server.allowed_origins):
        return gate
    methods = sorted({route.method for route in table})
    return CORSMiddleware(gate, allow_origins=origins, allow_methods=methods, allow_headers=["*"])


def route_table(master: Master) -> RouteTable:
    table = RouteTable()
    _add_forwarded_routes(table, master)
    _add_fastapi_routes(table, master)
    return table


def _add_forwarded_routes(table: RouteTable, master: Master) -> None:
    """These skip FastAPI, whose routing costs as much as all their own work."""
    inference, tools = Inference(master), ToolRoutes(master)
    for path in sorted(RELAYED_PATHS):
        table.add(Route("POST", path, Right.INFERENCE, inference))
    for path, serve in ((MCP_PATH, tools.mcp), (SELECT_PATH, tools.select)):
        if master.config.mcp.enabled:
            table.add(Route("POST", path, Right.ADMIN_KEY, serve))
        else:
            table.switched_off[path] = "mcp.enabled"


def _add_fastapi_routes(table: RouteTable, master: Master) -> None:
    admin = Admin(master)
    routers = [
        (health_routes(master.stopping), Right.OPEN),
        (dashboard_routes(), Right.OPEN),
        (discovery_routes(master.status, master.directory), Right.INFERENCE),
        (admin.routes(), Right.ADMIN),
        (admin.keyed_routes(), Right.ADMIN_KEY),
    ]
    schema = openapi_routes([router for router, _ in routers], has_tools=master.config.mcp.enabled)
    for router, right in (*routers, (schema, Right.ADMIN)):
        add_router(table, router, right, master.config.limits)
