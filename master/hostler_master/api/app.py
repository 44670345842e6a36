"""Every HTTP route, with the right that it demands."""

import re
from collections.abc import Awaitable
from functools import partial

from fastapi import APIRouter
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from hostler_common.apis import mcp
from hostler_common.apis.registry import ROUTES
from hostler_master.api.admin.client_setup import trust_steps
from hostler_master.api.admin.dashboard import DashboardRoutes
from hostler_master.api.admin.declared_models import DeclarationRoutes
from hostler_master.api.admin.examples import ExampleRoutes
from hostler_master.api.admin.keys import Keys
from hostler_master.api.admin.learning import LearningRoutes
from hostler_master.api.admin.maintenance import Maintenance
from hostler_master.api.admin.models import Admin
from hostler_master.api.admin.monitoring import Monitoring
from hostler_master.api.admin.people import PeopleRoutes
from hostler_master.api.health import health_routes
from hostler_master.api.inference.ollama_discovery import OllamaDiscovery
from hostler_master.api.inference.openai_discovery import discovery_routes
from hostler_master.api.inference.relay import InferenceRoutes
from hostler_master.api.inference.responses import stored_response_routes
from hostler_master.api.mcp.routes import FEEDBACK_PATH, SELECT_PATH, ToolRoutes
from hostler_master.api.openapi import openapi_routes
from hostler_master.api.pages import page_routes
from hostler_master.api.people.connections import ConnectionRoutes
from hostler_master.api.people.me import OwnRoutes
from hostler_master.api.people.own_secrets import SecretRoutes
from hostler_master.api.people.routes import add_browser_routes
from hostler_master.api.people.sign_in import SignInRoutes
from hostler_master.http.access import Right
from hostler_master.http.fastapi_bridge import add_routers
from hostler_master.http.gate import Gate
from hostler_master.http.routes import Route, RouteTable
from hostler_master.master import Master
from hostler_master.status.declaration_status import DeclarationStatus
from hostler_master.status.personal_servers import PersonalServers

_HEADERS_FOR_PAGES = (
    "X-Request-Id",
    "Request-Id",
    "X-Hostler-Node",
    "Server-Timing",
    "Retry-After",
    "WWW-Authenticate",
)


def build_app(master: Master) -> ASGIApp:
    table = route_table(master)
    gate = Gate(master.live, master.accounts.keyring, table, master.reporter.report, master.accounts.catch_up)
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
    config, accounts = master.config, master.accounts
    servers = PersonalServers(master.registry, master.ledger_cache)
    connections = ConnectionRoutes(config, accounts.vault, master.credentials, servers, master.dispatcher)
    add_browser_routes(
        table, config, SignInRoutes(config, accounts, master.sign_on), connections, master.status
    )
    routers = [
        *_client_routers(master),
        *_operator_routers(master),
        (SecretRoutes(accounts.vault, servers).routes(), Right.TOOLS),
        (connections.routes(), Right.TOOLS),
    ]
    schema = openapi_routes([router for router, _ in routers], has_tools=master.config.mcp.enabled)
    add_routers(table, [*routers, (schema, Right.MONITOR)], master.config.limits, master.accounts.idempotency)
    return table


def _add_forwarded_routes(table: RouteTable, master: Master) -> None:
    """Adds the routes that skip FastAPI, whose routing costs as much as all their own work."""
    limits, accounts, aliases = master.config.limits, master.accounts, master.aliases
    inference = InferenceRoutes(limits, accounts, master.resolver, aliases, master.dispatcher, master.status)
    for path, (api, route) in sorted(ROUTES.items()):
        table.add(Route("POST", path, Right.INFERENCE, partial(inference.serve, api, route)))
        table.absent |= api.absent
    tools = ToolRoutes(
        master.config,
        accounts,
        aliases,
        master.resolver,
        master.homes,
        master.dispatcher,
        master.learning,
        master.credentials,
    )
    for path, serve in ((mcp.PATH, tools.mcp), (SELECT_PATH, tools.select), (FEEDBACK_PATH, tools.feedback)):
        if master.config.mcp.enabled:
            table.add(Route("POST", path, Right.TOOLS, serve))
        else:
            table.absent[path] = "mcp.enabled is off"
    if master.config.mcp.enabled:
        table.add(Route("POST", mcp.MODEL_PATH, Right.TOOLS, tools.mcp))


def _client_routers(master: Master) -> list[tuple[APIRouter, Right]]:
    listings = OllamaDiscovery(master.config.limits, master.status, master.aliases, master.ledger_cache)
    return [
        (health_routes(master.stopping), Right.OPEN),
        (page_routes(), Right.OPEN),
        (listings.routes(), Right.INFERENCE),
        (discovery_routes(master.status, master.ledger_cache), Right.INFERENCE),
        (stored_response_routes(master.accounts.responses), Right.INFERENCE),
    ]


def _operator_routers(master: Master) -> list[tuple[APIRouter, Right]]:
    config, accounts, status = master.config, master.accounts, master.status
    registry, ledger_cache, reporter = master.registry, master.ledger_cache, master.reporter
    trust = trust_steps(config.ca_file.read_text()) if config.ca_file else []  # A change needs a restart.
    admin = Admin(
        config,
        master.stopping,
        registry,
        ledger_cache,
        master.aliases,
        master.resolver,
        master.dispatcher,
        master.homes,
    )
    keys = Keys(config, accounts.keys, accounts.keyring, accounts.usage.buffer, ledger_cache, status, trust)
    dashboard = DashboardRoutes(
        config, accounts, status, reporter, master.feed, master.store_error, admin, keys
    )
    monitoring = Monitoring(
        config, accounts, ledger_cache, status, reporter, master.history, master.metrics, master.store_error
    )
    learning = LearningRoutes(config.ranking, registry, master.learning, master.learning.cache)
    maintenance = Maintenance(
        master.live, master.stopping, registry, master.known_nodes, master.sessions, ledger_cache
    )
    declarations = DeclarationRoutes(master.declarations, DeclarationStatus(registry, ledger_cache, status))
    return [
        *dashboard.routers(),
        (monitoring.routes(), Right.MONITOR),
        (monitoring.usage_routes(), Right.OWN_USAGE),
        (learning.routes(), Right.MONITOR),
        (learning.admin_routes(), Right.ADMIN),
        (ExampleRoutes(master.ranking).routes(), Right.ADMIN_KEY),
        (admin.routes(), Right.ADMIN),
        (maintenance.routes(), Right.ADMIN),
        (keys.routes(), Right.ADMIN_KEY),
        (PeopleRoutes(config.auth, accounts).routes(), Right.ADMIN_KEY),
        (OwnRoutes(config, accounts, keys).routes(), Right.SESSION),
        (declarations.routes(), Right.ADMIN_KEY),
        (admin.keyed_routes(), Right.ADMIN_KEY),
    ]
