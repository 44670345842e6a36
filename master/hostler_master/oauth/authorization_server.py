"""What the MCP SDK's OAuth handlers ask of a server: its clients, and its codes and tokens."""

import time
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    AuthorizeError,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    TokenError,
)
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyUrl

from hostler_common.errors import Forbidden, Unauthorized
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.keyring import digest_of
from hostler_master.http.site import MCP_SCOPE, Site
from hostler_master.oauth import clients
from hostler_master.store.people import PendingCode, SignIn

MAX_MODEL_ID = 255


class Consent(msgspec.Struct):
    """An authorization request that has been checked, and waits for the person's answer."""

    client_id: str
    client_name: str
    model: str  # It is empty if the client named no resource, and the person then chooses.
    state: str | None
    code: PendingCode
    session: str = ""  # Only this session may answer.


@dataclass
class AuthorizationServer(OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]):
    """Serves one request. Its methods raise StoreError and Unavailable too."""

    accounts: Accounts
    site: Site
    resource: str = ""  # It is the one in a token request, which the SDK does not pass on.
    client: OAuthClientInformationFull | None = None  # It is set if it has been looked up already.
    consent: Consent | None = None  # `authorize` sets it.

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        """A client whose ID is a URL has no secret, so its metadata is needed only to ask for consent."""
        if self.client is not None:
            return self.client
        if clients.is_document_url(client_id):
            return clients.Client(client_id=client_id, token_endpoint_auth_method="none")
        return await clients.registered_client(self.accounts.vault, client_id)

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        await clients.register(self.accounts.vault, client_info)

    async def authorize(self, client: OAuthClientInformationFull, params: AuthorizationParams) -> str:
        model = self._model_in(params.resource) if params.resource else ""
        if params.resource and not model:
            raise AuthorizeError("invalid_target", f"the resource must be {self.site.mcp_url('ID')}")
        if len(params.code_challenge) != 43:  # That is a SHA-256 in base64.
            raise AuthorizeError("invalid_request", "code_challenge must be made by S256")
        code = PendingCode(
            params.code_challenge, str(params.redirect_uri), params.redirect_uri_provided_explicitly
        )
        self.consent = Consent(client.client_id, client.client_name or "", model, params.state, code)
        return self.site.url

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> AuthorizationCode | None:
        if (grant := await self._unused(client, authorization_code)) is None or grant.code is None:
            return None
        return AuthorizationCode(
            code=authorization_code,
            scopes=[MCP_SCOPE],
            expires_at=grant.expires_at,
            client_id=grant.client_id,
            code_challenge=grant.code.challenge,
            redirect_uri=AnyUrl(grant.code.redirect_uri),
            redirect_uri_provided_explicitly=grant.code.names_redirect_uri,
            resource=grant.model,
            subject=grant.person,
        )

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        return await self._renew(authorization_code.code, authorization_code)

    async def load_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: str
    ) -> RefreshToken | None:
        if (grant := await self._unused(client, refresh_token)) is None or grant.code is not None:
            return None
        return RefreshToken(
            token=refresh_token,
            client_id=grant.client_id,
            scopes=[MCP_SCOPE, "offline_access"],  # Some clients add the second to each request.
            expires_at=int(grant.expires_at),
            resource=grant.model,
            subject=grant.person,
        )

    async def exchange_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        return await self._renew(refresh_token.token, refresh_token)

    async def load_access_token(self, token: str) -> AccessToken | None:
        await self.accounts.catch_up()
        grant = self.accounts.keyring.directory.grant_of(digest_of(token.encode()))
        return AccessToken(token=token, client_id=grant.client_id, scopes=[MCP_SCOPE]) if grant else None

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        grant = self.accounts.keyring.directory.grant_of(digest_of(token.token.encode()))
        if grant := grant or await self.accounts.sign_ins.find_grant(token.token):
            await self.accounts.sign_ins.revoke(grant.person, grant.id)

    async def _unused(self, client: OAuthClientInformationFull, renewal: str) -> SignIn | None:
        """Returns the grant of a code or a refresh token. One that has been used revokes its grant."""
        await self.accounts.catch_up()
        grant = await self.accounts.sign_ins.find_grant(renewal)
        if grant is None or grant.is_revoked or grant.client_id != client.client_id:
            return None
        if grant.renewal_digest != digest_of(renewal.encode()):
            await self.accounts.sign_ins.revoke(grant.person, grant.id)
            return None
        return grant

    async def _renew(self, renewal: str, loaded: AuthorizationCode | RefreshToken) -> OAuthToken:
        if self.resource and self._model_in(self.resource) != loaded.resource:
            raise TokenError("invalid_target", "this grant is for another resource")
        try:
            self.accounts.keyring.directory.person(loaded.subject or "", time.time())
        except (Unauthorized, Forbidden) as error:
            raise TokenError("invalid_grant", str(error)) from None
        if (tokens := await self.accounts.sign_ins.renew(renewal)) is None:
            raise TokenError("invalid_grant", "it has been used, or has ended")
        return OAuthToken(
            access_token=tokens.access,
            refresh_token=tokens.refresh,
            expires_in=tokens.seconds,
            scope=MCP_SCOPE,
        )

    def _model_in(self, resource: str) -> str:
        """Returns the ID in an MCP endpoint's URL, or "" for any other. A query only chooses a mode."""
        start, address = self.site.mcp_url(""), resource.partition("?")[0].removesuffix("/")
        model = unquote(address[len(start) :]) if address[: len(start)].lower() == start.lower() else ""
        return model if len(model) <= MAX_MODEL_ID and model.isprintable() and "#" not in address else ""
