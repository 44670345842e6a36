"""Decides who may use a route: by address, by origin and by key or session, in that order. No I/O."""

import time
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from hostler_common.apis import mcp
from hostler_common.config.credentials import peer_is_allowed
from hostler_common.config.settings import Config
from hostler_common.errors import Forbidden, Unauthorized, UnknownCredential
from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.accounts.keyring import Keyring
from hostler_master.http.site import SESSION_COOKIE, site_of


class Right(Enum):
    """What a route demands."""

    OPEN = auto()
    VALID_KEY_OR_NONE = auto()  # it tells callers what they may do, so a bad key must not pass for none
    SESSION = auto()  # a person in a browser, and no key or token
    INFERENCE = auto()
    TOOLS = auto()
    MONITOR = auto()
    MONITOR_KEY = auto()  # it lists keys: no profile waives the key
    OWN_USAGE = auto()  # monitor, or any named key, which the route must then hold to its own rows
    ADMIN = auto()
    ADMIN_KEY = auto()  # it makes keys, stops the master or shows tools' output: no profile waives the key


KEY_RIGHTS = {
    Right.INFERENCE: "inference",
    Right.TOOLS: "tools",
    Right.MONITOR: "monitor",
    Right.MONITOR_KEY: "monitor",
    Right.OWN_USAGE: "monitor",
    Right.ADMIN: "admin",
    Right.ADMIN_KEY: "admin",
}


ADMIN_RIGHTS = (Right.ADMIN, Right.ADMIN_KEY)
_NONE_WAIVED = frozenset({Right.OPEN})
_INFERENCE_WAIVED = _NONE_WAIVED | {Right.INFERENCE}
_MOST_WAIVED = _INFERENCE_WAIVED | {Right.MONITOR, Right.OWN_USAGE, Right.ADMIN}


def keyless_rights(config: Config, keyring: Keyring) -> frozenset[Right]:
    """Returns the rights that need no key. Under `secure`, a router with named keys or sign-on has none."""
    if config.security.profile == "trusted_lan":
        return _MOST_WAIVED
    if config.auth.inference_keys or config.auth.oidc or keyring.has_issued_keys:
        return _NONE_WAIVED
    return _INFERENCE_WAIVED if config.auth.admin_keys else _MOST_WAIVED


class Access:
    """Checks requests against the config as it was when this object was made."""

    def __init__(self, config: Config, keyring: Keyring) -> None:
        server = config.server
        self._keyring = keyring
        self._allows_peer = lru_cache(4096)(lambda host: peer_is_allowed(host, server.allowed_cidrs))
        self._origins = set(server.allowed_origins)
        if server.public_url:
            self._origins.add(site_of(config, {}).origin)
        self._named_hosts = {
            _hostname(origin.partition("://")[2])
            for origin in self._origins
            if origin.startswith(("http://", "https://"))  # an app's origin says nothing of a DNS name
        }
        self._on_loopback = server.bind.is_loopback
        self._has_admin_keys = bool(config.auth.admin_keys or config.auth.oidc)
        self._config = config

    def check(
        self, right: Right, peer: str, headers: Mapping[bytes, bytes], method: str, path: str
    ) -> Caller:
        if not self._allows_peer(peer):
            raise Forbidden(f"{peer} is outside server.allowed_cidrs")
        if right is Right.OPEN:
            return ANONYMOUS
        key = key_in(headers)
        if not key and b"cookie" in headers and (caller := self._check_session(right, headers, method)):
            return caller
        if right is Right.VALID_KEY_OR_NONE:
            return self._check_any_key(headers)
        if right is Right.SESSION:
            raise (Forbidden if key else Unauthorized)("this route takes no key; sign in to the dashboard")
        keyless = right in keyless_rights(self._config, self._keyring)
        if b"origin" in headers:
            self._check_origin(headers, keyless)
        if right is Right.TOOLS and self._config.auth.oidc and (model := mcp.model_in(path)):
            return self._check_mcp_client(model, key, headers)
        if not keyless:
            return self._check_key(right, key)
        self._check_not_a_page(headers)
        try:
            return self._keyring.identify(key, time.time(), KEY_RIGHTS[right])
        except UnknownCredential:
            return ANONYMOUS  # stock clients must be given some key, even for an open route

    def name_behind(self, headers: Mapping[bytes, bytes]) -> str:
        """Returns the name of the key in a refused request, for its record."""
        return self._keyring.name_of(key_in(headers))

    def _check_session(self, right: Right, headers: Mapping[bytes, bytes], method: str) -> Caller | None:
        """Returns None if there is no session to speak of.

        A browser sends its cookie with any site's request, so it counts only for the router's own pages.
        Not even those of `server.allowed_origins` may use it.
        """
        site = site_of(self._config, headers)
        if not (self._config.auth.oidc and (secret := site.cookie(headers, SESSION_COOKIE))):
            return None
        only_reads = method in ("GET", "HEAD")
        if (fetch_site := headers.get(b"sec-fetch-site")) is not None:
            is_own = fetch_site == b"same-origin" or (only_reads and fetch_site == b"none")
        else:
            is_own = headers[b"origin"] == site.origin.encode() if b"origin" in headers else only_reads
        if not is_own:
            raise Forbidden(f"only the pages at {site.origin} may use your session")
        try:
            caller = self._keyring.identify_session(secret.encode(), time.time(), KEY_RIGHTS.get(right, ""))
        except (Unauthorized, Forbidden):
            if right is Right.VALID_KEY_OR_NONE:  # The dashboard must still learn where to sign in again.
                return None
            raise
        if right in KEY_RIGHTS and right not in keyless_rights(self._config, self._keyring):
            _require_right(caller, right)
        return caller

    def _check_mcp_client(self, model: str, key: bytes, headers: Mapping[bytes, bytes]) -> Caller:
        """Takes a key, or a token for this endpoint. A refusal says where a client can sign in."""
        try:
            return self._check_key(Right.TOOLS, key, model)
        except (Unauthorized, Forbidden) as error:
            problem = "insufficient_scope" if isinstance(error, Forbidden) else "invalid_token" if key else ""
            error.challenge = site_of(self._config, headers).challenge(model, problem)
            raise

    def _check_any_key(self, headers: Mapping[bytes, bytes]) -> Caller:
        key = key_in(headers)
        # Without a key, it shows only what the open routes do.
        is_keyless = not key and keyless_rights(self._config, self._keyring) != _NONE_WAIVED
        if b"origin" in headers:
            self._check_origin(headers, is_keyless)
        if is_keyless:
            self._check_not_a_page(headers)
        return self._keyring.identify(key, time.time()) if key else ANONYMOUS

    def _check_origin(self, headers: Mapping[bytes, bytes], keyless: bool) -> None:
        origin, host = headers[b"origin"].decode("latin-1").lower(), _host(headers)
        if origin in self._origins:
            return
        if origin == "null":
            raise Forbidden(
                "any site can send the Origin null; serve the page from an address, and list that"
            )
        # A page can point its own DNS name at us, so a matching name proves nothing by itself.
        trusted_name = _is_literal(host) or not (keyless or self._on_loopback)
        # A proxy may have replaced Host. Browsers send Sec-Fetch-Site only over HTTPS and on loopback.
        is_own = origin.partition("://")[2] == host or headers.get(b"sec-fetch-site") == b"same-origin"
        if not (is_own and trusted_name):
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

    def _check_key(self, right: Right, key: bytes, mcp_model: str = "") -> Caller:
        needed = KEY_RIGHTS[right]
        try:
            if not key:
                raise Unauthorized(f"send a key with the right `{needed}` as `Authorization: Bearer KEY`")
            caller = self._keyring.identify(key, time.time(), needed, mcp_model)
        except Unauthorized as error:
            if right is Right.INFERENCE or self._has_admin_keys or error.code != Unauthorized.code:
                raise
            raise Forbidden("this route needs an admin key, and auth.admin_keys has none") from None
        _require_right(caller, right)
        return caller


def _require_right(caller: Caller, right: Right) -> None:
    needed = KEY_RIGHTS[right]
    if needed not in caller.rights and not (right is Right.OWN_USAGE and caller.is_named):
        who = (
            caller.name
            if caller.is_person and caller.key_name == caller.name
            else f"the key of {caller.key_name}"
        )
        raise Forbidden(f"{who} lacks the right `{needed}`, which this route needs")


def key_in(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _host(headers: Mapping[bytes, bytes]) -> str:
    return headers.get(b"host", b"").decode("latin-1").lower()


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_literal(host: str) -> bool:
    """Returns whether a host is an address or `localhost`, which no DNS server can redirect."""
    return len(host) < 64 and _is_literal_cached(host)


@lru_cache(256)
def _is_literal_cached(host: str) -> bool:
    try:
        ip_address(_hostname(host))
    except ValueError:
        return _hostname(host) == "localhost"
    return True
