"""The OpenID Connect provider: sends people there, and checks what it says of them."""

import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import msgspec
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oidc.core import CodeIDToken
from joserfc import jws, jwt
from joserfc.errors import InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet

from hostler_common.config.settings import Oidc
from hostler_common.config.values import Address
from hostler_common.errors import ProviderUnavailable, SignInNeeded
from hostler_master.accounts.person_changes import Identity

TIMEOUT_SECONDS = 10
DISCOVERY_SECONDS = 600
CLOCK_SKEW_SECONDS = 60
MAX_GROUPS = 1000
MAX_CLAIM = 255

# A shared secret or no signature at all would let others than the provider make an ID token.
_ALGORITHMS = [
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
    "Ed25519",
]
# Providers say in these ways that a grant has ended. Any other error is not about the person.
_REFUSALS = {
    *("invalid_grant", "invalid_request", "invalid_token", "token_inactive", "access_denied", "unauthorized"),
    *("interaction_required", "login_required", "consent_required"),
}


class _Metadata(msgspec.Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str = ""
    scopes_supported: list[str] = []
    token_endpoint_auth_methods_supported: list[str] = []
    authorization_response_iss_parameter_supported: bool = False


class ProviderTokens(msgspec.Struct):
    access_token: str
    id_token: str | None = None
    refresh_token: str | None = None


class Challenge(NamedTuple):
    """The random values of one sign-in, which only the browser that began it holds."""

    state: str
    nonce: str
    verifier: str


class Provider:
    """Serves one `auth.oidc`, and caches its metadata and keys. Methods raise ProviderUnavailable."""

    def __init__(self, settings: Oidc, tls: ssl.SSLContext) -> None:
        self.settings = settings
        self._tls = tls
        self._metadata: _Metadata | None = None
        self._keys: KeySet | None = None
        self._discovered_at = 0.0

    async def authorization_url(self, redirect_uri: str, challenge: Challenge, *, asks_consent: bool) -> str:
        metadata = await self._discover()
        async with self._client(metadata) as client:
            url, _ = client.create_authorization_url(
                metadata.authorization_endpoint,
                challenge.state,
                challenge.verifier,
                redirect_uri=redirect_uri,
                scope=self._scopes(metadata),
                nonce=challenge.nonce,
                access_type="offline",  # Google has this in place of the scope `offline_access`.
                **({"prompt": "consent"} if asks_consent else {}),
            )
        return url

    async def exchange(
        self, code: str, issuer: str, redirect_uri: str, challenge: Challenge
    ) -> ProviderTokens:
        """`issuer` is the callback's `iss`. Raises SignInNeeded if the code is refused."""
        metadata = await self._discover()
        if issuer != metadata.issuer and (issuer or metadata.authorization_response_iss_parameter_supported):
            raise SignInNeeded("the answer came from another issuer than auth.oidc.issuer")
        with self._translated():
            async with self._client(metadata) as client:
                answer = await client.fetch_token(
                    metadata.token_endpoint,
                    grant_type="authorization_code",
                    code=code,
                    redirect_uri=redirect_uri,
                    code_verifier=challenge.verifier,
                )
            tokens = msgspec.convert(dict(answer), ProviderTokens)
        if not tokens.id_token:
            raise ProviderUnavailable("the provider sent no ID token; allow this client the scope `openid`")
        return tokens

    async def refresh(self, refresh_token: str) -> ProviderTokens:
        """Raises SignInNeeded if the provider has ended the person's grant."""
        metadata = await self._discover()
        with self._translated():
            async with self._client(metadata) as client:
                answer = await client.refresh_token(metadata.token_endpoint, refresh_token)
            return msgspec.convert(dict(answer), ProviderTokens)

    async def identify(self, tokens: ProviderTokens, nonce: str = "") -> Identity:
        """Returns who the tokens are for. Providers put groups in the ID token or in the user info."""
        metadata = await self._discover()
        claims = await self._verified(metadata, tokens, nonce) if tokens.id_token else {}
        has_groups = _claim(claims, self.settings.groups_claim) is not None
        try:
            info = await self._user_info(metadata, tokens.access_token)
        except ProviderUnavailable:
            if not has_groups:
                raise
            info = {}
        if claims and info and info.get("sub") != claims["sub"]:
            raise ProviderUnavailable("the provider's user info is about someone else than its ID token")
        return self._identity(claims | info)

    def _identity(self, claims: Mapping[str, Any]) -> Identity:
        subject = claims.get("sub")
        if not (isinstance(subject, str) and 0 < len(subject) <= MAX_CLAIM):
            raise SignInNeeded("the provider names no subject")
        given = _claim(claims, self.settings.groups_claim)
        names = given if isinstance(given, list | dict) else [given]  # Zitadel's roles are an object's keys.
        groups = {str(name) for name in names if type(name) in (str, int) and len(str(name)) <= MAX_CLAIM}
        listed_first = sorted(groups, key=lambda name: (name not in self.settings.groups, name))
        username, email = (_text(claims.get(name)) for name in ("preferred_username", "email"))
        return Identity(self.settings.issuer, subject, username, email, tuple(listed_first[:MAX_GROUPS]))

    async def _verified(self, metadata: _Metadata, tokens: ProviderTokens, nonce: str) -> dict[str, Any]:
        assert tokens.id_token
        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        try:
            try:
                token = jwt.decode(
                    tokens.id_token, self._keys or await self._fetch_keys(metadata), registry=registry
                )
            except InvalidKeyIdError:  # The provider has a new key.
                token = jwt.decode(tokens.id_token, await self._fetch_keys(metadata), registry=registry)
            claims = CodeIDToken(
                token.claims,
                token.header,
                {"iss": {"essential": True, "value": metadata.issuer}},
                {"client_id": self.settings.client_id, "nonce": nonce, "access_token": tokens.access_token},
            )
            claims.validate(leeway=CLOCK_SKEW_SECONDS)
        except (JoseError, ValueError, TypeError) as error:
            self._keys = None
            raise ProviderUnavailable(f"the provider's ID token is not valid ({str(error)[:200]})") from None
        return dict(claims)

    async def _fetch_keys(self, metadata: _Metadata) -> KeySet:
        with self._translated():
            self._keys = KeySet.import_key_set((await self._get(metadata.jwks_uri)).raise_for_status().json())
        return self._keys

    async def _user_info(self, metadata: _Metadata, access_token: str) -> dict[str, Any]:
        if not metadata.userinfo_endpoint:
            return {}
        with self._translated():
            response = await self._get(
                metadata.userinfo_endpoint, {"Authorization": f"Bearer {access_token}"}
            )
            if response.status_code in (401, 403):
                return {}
            return msgspec.json.decode(response.raise_for_status().content, type=dict[str, Any])

    async def _discover(self) -> _Metadata:
        if self._metadata is not None and time.monotonic() - self._discovered_at < DISCOVERY_SECONDS:
            return self._metadata
        issuer = self.settings.issuer
        with self._translated():
            response = await self._get(f"{issuer}/.well-known/openid-configuration")
            metadata = msgspec.json.decode(response.raise_for_status().content, type=_Metadata)
        if metadata.issuer.rstrip("/") != issuer:
            raise ProviderUnavailable(
                f"the provider calls itself {metadata.issuer[:200]}; put that in auth.oidc.issuer"
            )
        endpoints = (metadata.authorization_endpoint, metadata.token_endpoint, metadata.jwks_uri)
        if not all(map(_is_protected, filter(None, (*endpoints, metadata.userinfo_endpoint)))):
            raise ProviderUnavailable(
                "the provider names an endpoint without HTTPS; correct its own settings"
            )
        self._metadata, self._keys, self._discovered_at = metadata, None, time.monotonic()
        return metadata

    async def _get(self, url: str, headers: Mapping[str, str] = {}) -> httpx2.Response:
        async with httpx2.AsyncClient(verify=self._tls, timeout=TIMEOUT_SECONDS) as client:
            return await client.get(url, headers=headers)

    def _scopes(self, metadata: _Metadata) -> list[str]:
        offered = (name for name in ("groups", "offline_access") if name in metadata.scopes_supported)
        return list(dict.fromkeys(["openid", *(self.settings.scopes or ["profile", "email", *offered])]))

    def _client(self, metadata: _Metadata) -> AsyncOAuth2Client:
        methods, secret = metadata.token_endpoint_auth_methods_supported, self.settings.client_secret
        takes_basic = not methods or "client_secret_basic" in methods
        return AsyncOAuth2Client(
            self.settings.client_id,
            secret or None,
            "none" if not secret else "client_secret_basic" if takes_basic else "client_secret_post",
            code_challenge_method="S256",
            verify=self._tls,
            timeout=TIMEOUT_SECONDS,
        )

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """The provider's own words are left out, as they may repeat a token."""
        name = f"the provider at {self.settings.issuer}"
        try:
            yield
        except AuthlibBaseError as error:
            code = str(error.error)[:50]
            if code in _REFUSALS:
                raise SignInNeeded(f"{name} has refused the sign-in ({code})") from None
            remedy = "; check client_id and client_secret in auth.oidc" if "client" in code else ""
            raise ProviderUnavailable(f"{name} answered {code}{remedy}") from None
        except httpx2.HTTPStatusError as error:
            raise ProviderUnavailable(f"{name} answered HTTP {error.response.status_code}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
            raise ProviderUnavailable(f"{name} cannot be reached ({error or 'timed out'})") from None
        except (JoseError, ValueError, TypeError, KeyError):
            raise ProviderUnavailable(f"{name} gave an answer that is not OpenID Connect") from None


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """Returns the claim of that name, or else follows the dots in it, as in `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _text(value: object) -> str:
    return value[:MAX_CLAIM] if isinstance(value, str) and value.isprintable() else ""


def _is_protected(url: str) -> bool:
    return url.startswith("https://") or Address(urlsplit(url).hostname or "", 0).is_loopback
