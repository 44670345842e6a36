"""Every HTTP route, with the right that it demands."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message

from hostler_common import __version__
from hostler_common.api_paths import RELAYED_PATHS
from hostler_common.errors import BadRequest, NotFound, Unavailable
from hostler_common.selection import Selection
from hostler_master.api.admin import Admin
from hostler_master.api.discovery import discovery_routes
from hostler_master.api.inference import Inference
from hostler_master.api.tools import ToolRoutes
from hostler_master.http.access import Right
from hostler_master.http.gate import Gate, Route
from hostler_master.http.rendering import MCP_PATH
from hostler_master.http.request import JSON, HttpRequest
from hostler_master.master import Master

SELECT_PATH = "/router/v1/tools/select"

_PAGE_FILES = {
    "/ui": ("index.html", "text/html"),
    "/ui/": ("index.html", "text/html"),
    "/ui/app.js": ("app.js", "text/javascript"),
    "/ui/style.css": ("style.css", "text/css"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def build_app(master: Master) -> ASGIApp:
    config = master.config
    gate = Gate(config, route_table(master), master.metrics)
    if not config.server.allowed_origins:
        return gate
    origins = config.server.allowed_origins
    return CORSMiddleware(gate, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def route_table(master: Master) -> dict[str, Route]:
    """The forwarding routes skip FastAPI, whose routing costs as much as all their own work."""
    config = master.config
    api = FastAPI(title="Hostler", version=__version__, openapi_url=None, redirect_slashes=False)
    api.add_exception_handler(RequestValidationError, _refuse)
    api.add_exception_handler(HTTPException, _refuse)
    through_api = _adapter(api, config.limits.control_bytes)
    admin = Admin(master)
    table: dict[str, Route] = {}
    for right, router in (
        (Right.OPEN, _open_routes(master)),
        (Right.INFERENCE, discovery_routes(master.status, master.directory)),
        (Right.ADMIN, admin.routes()),
        (Right.ADMIN, _schema_route(api, config.mcp.enabled)),
        (Right.ADMIN_KEY, admin.keyed_routes()),
    ):
        api.include_router(router)
        for route in router.routes:
            assert isinstance(route, APIRoute) and route.methods
            table[route.path] = Route(right, min(route.methods), through_api)
    inference = Inference(config.limits, master.dispatcher, master.status, master.metrics)
    table |= dict.fromkeys(RELAYED_PATHS, Route(Right.INFERENCE, "POST", inference))
    if config.mcp.enabled:
        tools = ToolRoutes(config.limits, master.dispatcher, master.metrics)
        table[MCP_PATH] = Route(Right.ADMIN_KEY, "POST", tools.mcp)
        table[SELECT_PATH] = Route(Right.ADMIN_KEY, "POST", tools.select)
    return table


def _adapter(api: FastAPI, limit: int) -> Callable[[HttpRequest], Awaitable[None]]:
    async def serve(http: HttpRequest) -> None:
        body = await http.parse(await http.read_body(limit, "max_control_body_mb"), bytes)
        messages: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        async def collect(message: Message) -> None:
            messages.append(message)

        # Always JSON, so that a plain `curl -d` works. The gate has already turned web forms away.
        scope = {
            **http.scope,
            "headers": [(b"content-type", JSON)],
            "state": {"request_id": http.request_id},
        }
        await api(scope, receive, collect)  # a Refusal passes through to the gate
        start, *parts = messages
        headers = dict(start["headers"])
        headers.pop(b"content-length", None)
        content_type = headers.pop(b"content-type", JSON)
        await http.respond(
            start["status"], b"".join(part["body"] for part in parts), content_type, headers.items()
        )

    return serve


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}" for fault in error.errors()[:5])
        raise BadRequest("; ".join(faults))
    assert isinstance(error, HTTPException)
    raise (NotFound if error.status_code == 404 else BadRequest)(error.detail)


def _open_routes(master: Master) -> APIRouter:
    routes = APIRouter(tags=["health"])

    @routes.get("/ping")
    async def ping() -> dict[str, str]:
        """The process is alive."""
        return {"status": "healthy"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        """It is taking requests."""
        if master.stopping.is_set():
            raise Unavailable("the master is stopping")
        return {"status": "ready"}

    for path, (name, media_type) in _PAGE_FILES.items():
        routes.get(path, include_in_schema=False)(_page_file(name, media_type))
    return routes


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (files("hostler_master") / "ui" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return serve


def _schema_route(api: FastAPI, has_tools: bool) -> APIRouter:
    routes = APIRouter()

    @routes.get("/openapi.json", include_in_schema=False)
    async def openapi() -> dict[str, Any]:
        schema = get_openapi(title=api.title, version=api.version, routes=api.routes)
        for path in schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)
                operation["responses"]["default"] = {
                    "description": 'A refusal: {"error": {"message", "type", "code"}}'
                }
                operation["security"] = [] if "health" in operation["tags"] else [{"key": []}]
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        if has_tools:
            body = {
                "content": {
                    "application/json": {"schema": msgspec.json.schema(Selection)["$defs"]["Selection"]}
                }
            }
            schema["paths"][SELECT_PATH] = {
                "post": {
                    "tags": ["admin"],
                    "summary": "The tools that fit a question",
                    "security": [{"key": []}],
                    "requestBody": body,
                    "responses": {"200": {"description": '{"tools": [...]}'}},
                }
            }
        return schema

    return routes
