"""`serve`: many MCP servers behind `search_tools` and `call_tool`."""

import hmac
import socket
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastmcp import FastMCP
from fastmcp.server.middleware import Middleware
from fastmcp.tools import Tool
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hostler_mcp.definition import ServerConfig
from mcp_tool_router._upstreams import Upstreams
from mcp_tool_router.transform import RouterSearchTransform


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def build_proxy(
    servers: Sequence[ServerConfig],
    transform: RouterSearchTransform,
    on_tools: Callable[[Sequence[Tool]], None],
) -> FastMCP:
    proxy = FastMCP("mcp-tool-router", providers=[Upstreams(servers, on_tools)], dereference_schemas=False)
    proxy.add_transform(transform)
    if isinstance(transform, Middleware):
        proxy.add_middleware(transform)
    return proxy


def serve_http(proxy: FastMCP, host: str, port: int, key: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        app = _guarded(proxy.http_app(stateless_http=True, json_response=True), key)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="on")).run([listener])


def _guarded(app: ASGIApp, key: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _refusal(Headers(scope=scope), key) if scope["type"] == "http" else None
        if refusal is None:
            await app(scope, receive, send)
            return
        status, message = refusal
        body = {"jsonrpc": "2.0", "id": None, "error": {"code": status, "message": message}}
        await JSONResponse(body, status, {"WWW-Authenticate": "Bearer"} if status == 401 else {})(
            scope, receive, send
        )

    return guard


def _refusal(headers: Headers, key: str) -> tuple[int, str] | None:
    if "origin" in headers and not _names_loopback(headers["origin"]):
        return 403, "this Origin may not use the proxy"
    if not key:
        return (
            None if _names_loopback(f"//{headers.get('host', '')}") else (403, "reach the proxy as localhost")
        )
    if not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
        return 401, "send the key as `Authorization: Bearer KEY`"
    return None


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
