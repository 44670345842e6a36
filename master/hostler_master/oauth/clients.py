"""The MCP clients that people let in, and where their codes may be sent.

A client that registers itself is not stored. Its ID is its own metadata, encrypted, so that callers who have
no key cannot fill the store.
"""

import re
from urllib.parse import urlsplit

import msgspec
from mcp.server.auth.provider import RegistrationError
from mcp.shared.auth import InvalidRedirectUriError, OAuthClientInformationFull
from pydantic import AnyUrl, ValidationError

from hostler_common.config.values import Address
from hostler_common.errors import BadRequest
from hostler_master.accounts.vault import Vault
from hostler_master.http.site import MCP_SCOPE
from hostler_master.oauth.client_documents import fetch_client_document

MAX_CLIENT_ID = 1500
MAX_NAME = 80

# A browser would run these, or open a local file, where any other scheme goes to an app.
_UNSAFE_SCHEMES = {
    "javascript",
    "vbscript",
    "data",
    "blob",
    "file",
    "about",
    "filesystem",
    "view-source",
    "ftp",
}


class Client(OAuthClientInformationFull):
    def validate_scope(self, requested_scope: str | None) -> list[str]:
        """There is one scope. Clients ask for others out of habit, and are told which they got."""
        return [MCP_SCOPE]

    def validate_redirect_uri(self, redirect_uri: AnyUrl | None) -> AnyUrl:
        """It must be a registered one. On loopback any port will do, as RFC 8252 demands."""
        is_registered = redirect_uri and _without_port(redirect_uri) in map(
            _without_port, self.redirect_uris or ()
        )
        chosen = (
            redirect_uri if redirect_uri and is_registered else super().validate_redirect_uri(redirect_uri)
        )
        if not is_safe_redirect(chosen):
            raise InvalidRedirectUriError(
                "the redirect URI must be HTTPS, on loopback, or an app's own scheme"
            )
        return chosen


class _Registration(msgspec.Struct, array_like=True):
    name: str
    redirect_uris: list[str]
    auth_method: str | None
    secret: str | None


def is_safe_redirect(uri: AnyUrl) -> bool:
    if uri.fragment is not None or uri.username or uri.password or uri.scheme in _UNSAFE_SCHEMES:
        return False
    return uri.scheme != "http" or is_loopback(uri)


def is_loopback(uri: AnyUrl) -> bool:
    return uri.scheme == "http" and Address((uri.host or "").strip("[]"), 0).is_loopback


def is_document_url(client_id: str) -> bool:
    return "://" in client_id


async def register(vault: Vault, client: OAuthClientInformationFull) -> None:
    """Gives a client its ID. Raises RegistrationError."""
    uris = client.redirect_uris or []
    if not all(map(is_safe_redirect, uris)):
        raise RegistrationError(
            "invalid_redirect_uri", "each must be HTTPS, on loopback, or an app's own scheme"
        )
    name, method = _shown(client.client_name or ""), client.token_endpoint_auth_method
    client.client_id = await vault.encrypt(
        _Registration(name, list(map(str, uris)), method, client.client_secret)
    )
    if len(client.client_id) > MAX_CLIENT_ID:
        raise RegistrationError("invalid_redirect_uri", "they are too many or too long; register fewer")


async def registered_client(vault: Vault, client_id: str) -> Client | None:
    if (found := await vault.decrypt(client_id, _Registration)) is None:
        return None
    return Client(
        client_id=client_id,
        client_name=found.name,
        client_secret=found.secret,
        redirect_uris=list(map(AnyUrl, found.redirect_uris)),
        token_endpoint_auth_method=found.auth_method,
    )


async def documented_client(client_id: str) -> Client:
    """Raises BadRequest."""
    document = await fetch_client_document(client_id)
    try:
        uris = list(map(AnyUrl, document.redirect_uris))
    except ValidationError:
        raise BadRequest("the client's metadata has a redirect URI that is no URL") from None
    name = f"{_shown(document.client_name)} ({urlsplit(client_id).hostname})"
    return Client(
        client_id=client_id, client_name=name, redirect_uris=uris, token_endpoint_auth_method="none"
    )


def _without_port(uri: AnyUrl) -> str:
    return re.sub(r":\d+(?=/|\?|$)", "", str(uri), count=1) if is_loopback(uri) else str(uri)


def _shown(name: str) -> str:
    return "".join(filter(str.isprintable, name[:MAX_NAME])).strip() or "An unnamed client"
