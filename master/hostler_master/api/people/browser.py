"""Serves the routes that a browser is sent to, and OAuth's endpoints. They do not speak our JSON."""

from collections.abc import Awaitable, Callable
from html import escape

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import Message

from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest, RequestError, StoreError, Unavailable
from hostler_master.http.request import HttpRequest
from hostler_master.http.site import Site, site_of
from hostler_master.routing.record import message_of

MAX_BODY_BYTES = 64 * 1024

Handler = Callable[[Request, Site], Awaitable[Response]]

# It has no `form-action`, as browsers apply that to the redirect to the client too.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_PAGE = """<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <title>{title} · Hostler</title>
  <link rel="stylesheet" href="{url}/ui/style.css">
</head>
<body><main class="card alone"><h2>{title}</h2>{markup}</main></body>
</html>
"""


def page(site: Site, title: str, markup: str, status: int = 200) -> Response:
    """`markup` must have all foreign text escaped."""
    text = _PAGE.format(title=escape(title), url=escape(site.url), markup=markup)
    return HTMLResponse(text, status, _PAGE_HEADERS)


def http_of(request: Request) -> HttpRequest:
    http: HttpRequest = request.state.http
    return http


async def serve_endpoint(config: Config, handler: Handler, http: HttpRequest) -> None:
    await _send(http, await _run(config, handler, http))


async def serve_page(config: Config, handler: Handler, http: HttpRequest) -> None:
    """Shows a refusal as a page."""
    try:
        response = await _run(config, handler, http)
    except RequestError as error:
        http.record.error, http.record.message = error.code, message_of(error)
        site, cause = site_of(config, http.headers), error.for_caller
        markup = f"<p>{escape(cause[:1].upper() + cause[1:])}.</p>"
        markup += f'<a href="{escape(site.url)}/ui/">Go to the dashboard</a>'
        response = page(site, "That did not work", markup, error.status)
    await _send(http, response)


async def _run(config: Config, handler: Handler, http: HttpRequest) -> Response:
    body = await http.read_body(MAX_BODY_BYTES, "")
    http.outlives_key = True  # It may be the very request that ends its session.

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    request = Request({**http.scope, "state": {"http": http}}, receive)
    try:
        return await handler(request, site_of(config, http.headers))
    except StoreError as error:
        raise Unavailable("signing in needs the store, which is down; try again later") from error
    except HTTPException:
        raise BadRequest("the form is malformed") from None
    finally:
        await request.close()


async def _send(http: HttpRequest, response: Response) -> None:
    response.headers["Cache-Control"] = "no-store"
    headers = [each for each in response.raw_headers if each[0] not in (b"content-type", b"content-length")]
    kind = response.headers.get("content-type", "text/plain")
    await http.respond(response.status_code, bytes(response.body), kind, headers)
