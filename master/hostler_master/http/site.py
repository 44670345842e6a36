"""The address at which clients reach the master, and the cookies that belong to it. No I/O."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, urlsplit

from starlette.requests import cookie_parser
from starlette.responses import Response

from hostler_common.apis import mcp
from hostler_common.config.settings import Config

LOGIN_PATH = "/router/auth/login"
SESSION_COOKIE = "hostler_session"
RESOURCE_METADATA_PATH = "/.well-known/oauth-protected-resource"
MCP_SCOPE = "tools"


class Site:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.url = url
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self._path = f"{parts.path}/"
        self._is_https = parts.scheme == "https"
        # A browser lets no other host set a `__Host-` cookie, and no plain page a `__Secure-` one.
        self._cookie_prefix = "" if not self._is_https else "__Secure-" if parts.path else "__Host-"

    def cookie(self, headers: Mapping[bytes, bytes], name: str) -> str:
        return cookie_parser(headers.get(b"cookie", b"").decode("latin-1")).get(
            self._cookie_prefix + name, ""
        )

    def set_cookie(self, response: Response, name: str, value: str, seconds: float) -> None:
        """With no seconds, it deletes the cookie. `Lax` lets it come with a redirect from another site."""
        response.set_cookie(
            self._cookie_prefix + name,
            value,
            max_age=int(seconds),
            path=self._path,
            secure=self._is_https,
            httponly=True,
            samesite="lax",
        )

    def mcp_url(self, model: str) -> str:
        return self.url + _mcp_path(model)

    def challenge(self, model: str, error: str) -> str:
        """Returns the WWW-Authenticate header that leads an MCP client to sign in."""
        metadata = f"{self.url}{RESOURCE_METADATA_PATH}{_mcp_path(model)}"
        problem = f'error="{error}", ' if error else ""
        return f'Bearer {problem}resource_metadata="{metadata}", scope="{MCP_SCOPE}"'


def site_of(config: Config, headers: Mapping[bytes, bytes]) -> Site:
    if url := config.server.public_url:
        return _site(url)
    host = headers.get(b"host", b"").decode("latin-1").lower()
    is_well_formed = re.fullmatch(r"([a-z\d._-]{1,255}|\[[a-f\d:.]{2,45}\])(:\d{1,5})?", host, re.ASCII)
    try:
        return _site(f"{config.scheme}://{host if is_well_formed else config.server.bind.from_this_host}")
    except ValueError:  # It has brackets around something that is no IPv6 address.
        return _site(f"{config.scheme}://{config.server.bind.from_this_host}")


_site = lru_cache(64)(Site)


def _mcp_path(model: str) -> str:
    return f"{mcp.PATH}/{quote(model, safe=':@+/', errors='replace')}"
