"""Adds the routes that browsers are sent to, and OAuth's endpoints, to the table."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from hostler_common.apis import mcp
from hostler_common.config.settings import Config
from hostler_common.tasks import import_in_thread
from hostler_master.api.people import sign_in
from hostler_master.api.people.browser import Handler, serve_endpoint, serve_page
from hostler_master.api.people.connections import ConnectionRoutes
from hostler_master.api.people.metadata import (
    OAUTH_PATH,
    SERVER_METADATA_PATHS,
    MetadataRoutes,
    require_sign_on,
)
from hostler_master.api.people.sign_in import SignInRoutes
from hostler_master.http.access import Right
from hostler_master.http.routes import Route, RouteTable
from hostler_master.http.site import LOGIN_PATH, RESOURCE_METADATA_PATH, Site
from hostler_master.oauth import upstream_names
from hostler_master.status.cluster_status import ClusterStatus


def add_browser_routes(
    table: RouteTable,
    config: Config,
    signing_in: SignInRoutes,
    connections: ConnectionRoutes,
    status: ClusterStatus,
) -> None:
    """They are there with sign-on off too, as a reload may turn it on."""

    def oauth(name: str) -> Handler:
        async def handle(request: Request, site: Site) -> Response:
            require_sign_on(config.auth)
            await import_in_thread("hostler_master.api.people.authorization")
            from hostler_master.api.people.authorization import AuthorizationRoutes

            handler: Handler = getattr(
                AuthorizationRoutes(config.auth, signing_in.accounts, signing_in, status), name
            )
            return await handler(request, site)

        return handle

    metadata = MetadataRoutes(config.auth)
    pages: list[tuple[str, str, Right, Handler]] = [
        ("GET", LOGIN_PATH, Right.OPEN, signing_in.login),
        ("GET", sign_in.CALLBACK_PATH, Right.OPEN, signing_in.callback),
        ("GET", upstream_names.CALLBACK_PATH, Right.OPEN, connections.callback),
        ("GET", f"{OAUTH_PATH}/authorize", Right.OPEN, oauth("authorize")),
        ("POST", f"{OAUTH_PATH}/consent", Right.SESSION, oauth("consent")),
    ]
    endpoints: list[tuple[str, str, Handler]] = [
        *(("POST", f"{OAUTH_PATH}/{name}", oauth(name)) for name in ("register", "token", "revoke")),
        *(("GET", path, metadata.server) for path in SERVER_METADATA_PATHS),
        ("GET", f"{RESOURCE_METADATA_PATH}{mcp.MODEL_PATH}", metadata.resource),
        ("GET", f"{OAUTH_PATH}/keys", metadata.keys),
    ]
    for method, path, right, handler in pages:
        table.add(Route(method, path, right, partial(serve_page, config, handler)))
    for method, path, handler in endpoints:
        table.add(Route(method, path, Right.OPEN, partial(serve_endpoint, config, handler)))
