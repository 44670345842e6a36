"""Serves the dashboard's files, and leads a browser to them. They hold no data, so they need no key."""

from collections.abc import Awaitable, Callable, Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, Header, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from hostler_common.apis import ollama

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    """Returns the dashboard's routes. Their addresses are relative, so a proxy may add any prefix."""
    routes, folder = APIRouter(include_in_schema=False), files("hostler_master") / "ui"
    routes.get("/")(_greet)
    page = (folder / "index.html").read_bytes()
    routes.get("/ui/")(_serving(page, ".html"))
    routes.get("/ui")(_serving(page.replace(b'="./', b'="./ui/'), ".html"))
    for path, file in _files_in(folder, "/ui"):
        if (suffix := PurePath(path).suffix) in (".js", ".css"):
            routes.get(path)(_serving(file.read_bytes(), suffix))
    return routes


async def _greet(
    accept: Annotated[str, Header()] = "", user_agent: Annotated[str, Header()] = ""
) -> Response:
    """Leads a browser to the dashboard, and greets Ollama's clients. Java's ask for HTML by default."""
    headers = {"Vary": "Accept, User-Agent"}
    if "text/html" in accept and not user_agent.startswith("Java"):
        return RedirectResponse("ui/", headers=headers)
    return PlainTextResponse(ollama.GREETING, headers=headers)


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_in(entry, f"{path}/{entry.name}")
        else:
            yield f"{path}/{entry.name}", entry


def _serving(content: bytes, suffix: str) -> Callable[[], Awaitable[Response]]:
    async def serve() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[suffix], headers=_PAGE_HEADERS)

    return serve
