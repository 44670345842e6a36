"""Decides who may use a route: by address, by origin and by key, in that order. No I/O."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from hostler_common.config import Config
from hostler_common.credentials import matches_any, peer_is_allowed
from hostler_common.errors import Forbidden, Unauthorized


class Right(Enum):
    OPEN = auto()
    INFERENCE = auto()
    ADMIN = auto()
    ADMIN_KEY = auto()  # runs tools, or shows their output: no profile waives the key


class Access:
    def __init__(self, config: Config) -> None:
        server, auth = config.server, config.auth
        self._allows_peer = lru_cache(4096)(lambda host: peer_is_allowed(host, server.allowed_cidrs))
        self._origins = set(server.allowed_origins)
        self._named_hosts = {urlsplit(origin).hostname for origin in self._origins}
        self._on_loopback = server.bind.is_loopback
        self._inference_keys = [key.encode() for key in auth.inference_keys]
        self._admin_keys = [key.encode() for key in auth.admin_keys]
        self._keyless = {Right.OPEN}
        if config.security.profile == "trusted_lan" or not (auth.inference_keys or auth.admin_keys):
            self._keyless |= {Right.INFERENCE, Right.ADMIN}
        elif not auth.inference_keys:
            self._keyless.add(Right.INFERENCE)

    def check(self, right: Right, peer: str, headers: Mapping[bytes, bytes]) -> str:
        """Returns the role of the key that admits the request, or "" where no key is needed."""
        if not self._allows_peer(peer):
            raise Forbidden(f"{peer} is outside server.allowed_cidrs")
        if right is Right.OPEN:
            return ""
        keyless = right in self._keyless
        if b"origin" in headers:
            self._check_origin(headers, keyless)
        if keyless:
            self._check_not_a_page(headers)
            return ""
        self._check_key(right, headers)
        return "inference" if right is Right.INFERENCE else "admin"

    def _check_origin(self, headers: Mapping[bytes, bytes], keyless: bool) -> None:
        origin, host = headers[b"origin"].decode("latin-1").lower(), _host(headers)
        if origin in self._origins:
            return
        # A page can point its own DNS name at us, so a matching name proves nothing by itself.
        trusted_name = _is_literal(host) or not (keyless or self._on_loopback)
        if origin.partition("://")[2] != host or not trusted_name:
            raise Forbidden(
                "this Origin may not use the router; if it is yours, add it to server.allowed_origins"
            )

    def _check_not_a_page(self, headers: Mapping[bytes, bytes]) -> None:
        """Browsers send no Origin with a plain GET."""
        if b"origin" not in headers and headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
            raise Forbidden("another site's page may not use the router")
        host = _host(headers)
        if self._on_loopback and host and not _is_literal(host) and _hostname(host) not in self._named_hosts:
            raise Forbidden(
                "without keys, reach the router as localhost, or add its URL to server.allowed_origins"
            )

    def _check_key(self, right: Right, headers: Mapping[bytes, bytes]) -> None:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        key = key.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
        is_inference, is_admin = matches_any(key, self._inference_keys), matches_any(key, self._admin_keys)
        if is_inference if right is Right.INFERENCE else is_admin:
            return
        role = "an inference" if right is Right.INFERENCE else "an admin"
        if right is not Right.INFERENCE and not self._admin_keys:
            raise Forbidden("this route needs an admin key, and auth.admin_keys has none")
        if is_inference or is_admin:
            raise Forbidden(f"this key has another role; this route needs {role} key")
        raise Unauthorized(f"send {role} key as `Authorization: Bearer KEY`")


def _host(headers: Mapping[bytes, bytes]) -> str:
    return headers.get(b"host", b"").decode("latin-1").lower()


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_literal(host: str) -> bool:
    """An address or `localhost`: a name that no DNS server can redirect."""
    return len(host) < 64 and _is_literal_cached(host)


@lru_cache(256)
def _is_literal_cached(host: str) -> bool:
    try:
        ip_address(_hostname(host))
    except ValueError:
        return _hostname(host) == "localhost"
    return True
