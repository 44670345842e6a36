"""Gets, refreshes and revokes each owner's tokens for the MCP servers that ask for OAuth.

The MCP SDK runs the flows. It keeps them in the vault, with a lock, so one master alone refreshes a token.
"""

import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2
from mcp.client.oauth import (
    AuthorizationRequiredError,
    OAuthApp,
    OAuthError,
    OAuthUnavailableError,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StoredTokens,
    StoreKey,
)

from hostler_common.errors import BadRequest, Unavailable
from hostler_common.rpc.route_pb2 import OAuthServer
from hostler_common.tasks import KeyedSemaphore
from hostler_master.accounts.vault import Vault
from hostler_master.oauth.upstream_names import CALLBACK_PATH, tokens_name
from hostler_master.store.secrets import FLOW

TOKEN_SECONDS = 10


@dataclass
class _OwnersStore:
    """The SDK's `OAuthStore`, within one owner's part of the vault."""

    vault: Vault
    owner: str

    async def get(self, key: StoreKey, /) -> str | None:
        return await self.vault.read(self.owner, _name_of(key))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await self.vault.swap(self.owner, _name_of(key), expected, value, ttl)


class Upstream:
    """Its methods raise Unavailable if a server or the store is down, and BadRequest if OAuth fails."""

    def __init__(self, vault: Vault, tls: ssl.SSLContext) -> None:
        self._vault = vault
        self._tls = tls
        self._refreshing = KeyedSemaphore(1)
        self._issuers: dict[str, str] = {}  # These are by URL, for servers whose entry names a client.

    async def access_token(self, owner: str, server: OAuthServer, stored: Mapping[str, str]) -> str:
        """Returns the owner's token, or "" if they must connect. In an outage, it is the old one."""
        state = _state(server, stored)
        if state is None or state.tokens is None or state.status.state != "authorized":
            return ""
        if state.tokens.expires_soon:
            with suppress(Unavailable):
                return await self.refresh(owner, server)
        return state.tokens.access_token

    async def refresh(self, owner: str, server: OAuthServer, rejected: str | None = None) -> str:
        """Returns a token that will last and is not `rejected`, or "" if the owner must connect again."""
        async with self._refreshing.of(f"{owner} {server.url}"):
            with suppress(BadRequest), _translated():
                auth = (await self._app(owner, server)).auth(server.url, user_id=owner)
                return await auth.get_access_token(rejected_token=rejected)
        return ""

    def is_connected(self, server: OAuthServer, stored: Mapping[str, str]) -> bool:
        state = _state(server, stored)
        return state is not None and state.status.state == "authorized"

    async def begin(
        self, owner: str, server: OAuthServer, site_url: str, browser: str, scopes: Sequence[str]
    ) -> str:
        """Returns where to send the browser. Only the one that holds `browser` can finish."""
        with _translated():
            auth = (await self._app(owner, server, site_url)).auth(server.url, user_id=owner)
            return (await auth.start_authorization(session_id=browser, additional_scopes=scopes)).url

    async def finish(
        self, owner: str, server: OAuthServer, site_url: str, browser: str, callback_url: str
    ) -> None:
        with _translated():
            app = await self._app(owner, server, site_url)
            await app.finish_authorization(callback_url, user_id=owner, session_id=browser)

    async def disconnect(self, owner: str, server: OAuthServer) -> None:
        """Deletes the tokens, and has them revoked if the server can be reached."""
        with suppress(Unavailable, BadRequest), _translated():
            await (await self._app(owner, server)).auth(server.url, user_id=owner).delete_tokens()
        await self._vault.write(owner, tokens_name(server.url), None)

    async def _app(self, owner: str, server: OAuthServer, site_url: str = "") -> OAuthApp:
        client = None
        if server.client_id:
            if server.url not in self._issuers:
                plain = await self._app(owner, OAuthServer(url=server.url))
                discovery = await plain.auth(server.url, user_id=owner).discover()
                self._issuers[server.url] = discovery.authorization_server.issuer
            issuer, secret = self._issuers[server.url], server.client_secret or None
            client = RegisteredClient(issuer=issuer, client_id=server.client_id, client_secret=secret)
        settings = ServerSettings(
            client=client,
            scopes=list(server.scopes) or None,
            redirect_uri=site_url + CALLBACK_PATH if site_url else None,
            token_timeout=TOKEN_SECONDS,
            allow_insecure_http=True,  # An admin chose both URLs. Those that a server names need HTTPS.
        )
        return OAuthApp(
            "Hostler",
            store=_OwnersStore(self._vault, owner),
            server_settings={server.url: settings},
            http_client_factory=lambda: httpx2.AsyncClient(verify=self._tls),
        )


def _state(server: OAuthServer, stored: Mapping[str, str]) -> StoredTokens | None:
    text = stored.get(tokens_name(server.url))
    return StoredTokens.model_validate_json(text) if text else None


def _name_of(key: StoreKey) -> str:
    return tokens_name(key.context.server_url) if key.kind == "tokens" and key.context else f"{FLOW}{key}"


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OAuthUnavailableError as error:
        raise Unavailable(f"the server's sign-in is out of reach ({error}); try again later") from None
    except PreRegistrationRequiredError as error:
        raise BadRequest(
            f"{error.issuer} takes only clients that are registered by hand. An admin must register "
            f"{error.redirect_uri} there, and add "
            '"oauth": {"clientId": ..., "clientSecret": ...} to the entry of the server'
        ) from None
    except AuthorizationRequiredError:
        raise BadRequest("the server asks you to connect again") from None
    except (OAuthError, ValueError) as error:
        raise BadRequest(f"could not connect: {str(error)[:300]}") from None
