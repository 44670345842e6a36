"""Serves the dashboard's static files. They hold no data, so they need no key."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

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


def dashboard_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    for path, (name, media_type) in _PAGE_FILES.items():
        routes.get(path)(_page_file(name, media_type))
    return routes


def _page_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (files("hostler_master") / "ui" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, media_type=media_type, headers=_PAGE_HEADERS)

    return serve
