"""Gives a tool request its owner's secrets and tokens, and tells an owner which they lack."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from hostler_common.errors import SetupNeeded, StoreError, Unavailable
from hostler_common.rpc.route_pb2 import Lack, PersonalServer, ToolClient
from hostler_common.tasks import import_in_thread
from hostler_master.accounts.vault import Vault
from hostler_master.oauth.tls import tls_context
from hostler_master.oauth.upstream_names import server_id
from hostler_master.store.client import reading
from hostler_master.store.secrets import SECRET

if TYPE_CHECKING:
    from hostler_master.oauth.upstream import Upstream

SECRETS_PATH = "/router/v1/me/secrets"
LINK_SECONDS = 24 * 3600


class ConnectLink(msgspec.Struct, array_like=True):
    owner: str
    server_id: str
    scopes: list[str]


class Credentials:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._upstream: Upstream | None = None

    async def upstream(self) -> "Upstream":
        if self._upstream is None:
            await import_in_thread("hostler_master.oauth.upstream")
            from hostler_master.oauth.upstream import Upstream

            tls = await tls_context()
            self._upstream = self._upstream or Upstream(self._vault, tls)
        return self._upstream

    async def attach(self, client: ToolClient, owner: str, servers: Sequence[PersonalServer]) -> None:
        """Puts in a request what these servers need, and no more. Without the store, shared tools go on."""
        stored: Mapping[str, str] = {}
        if any(server.secrets or server.oauth.url for server in servers):
            with suppress(StoreError):
                stored = await self._vault.values_of(owner)
        for server in servers:
            for name in server.secrets:
                client.secrets[name] = stored.get(SECRET + name, "")
            if url := server.oauth.url:
                client.access_tokens[url] = await (await self.upstream()).access_token(
                    owner, server.oauth, stored
                )

    async def renew(self, owner: str, lacks: Sequence[Lack]) -> Unavailable | None:
        """Replaces the tokens that were refused, and reads what may have just been set on another master.

        Returns why that could not be done, if so.
        """
        outage = None
        for lack in lacks:
            if lack.refused_token and not lack.scopes:
                try:
                    await (await self.upstream()).refresh(owner, lack.server.oauth, lack.refused_token)
                except Unavailable as error:
                    outage = Unavailable(f"your token for {lack.server.name} has expired, and {error}")
        try:
            await self._vault.read_again(owner)
        except StoreError as error:
            outage = Unavailable(f"your secrets cannot be read now: {error}")
        return outage

    async def explain(self, owner: str, lacks: Sequence[Lack], site_url: str) -> SetupNeeded:
        """Returns the error that says what to do. Its links are in the quote, which only the caller sees."""
        with reading("your secrets"):
            steps = [await self._step(owner, lack, site_url) for lack in lacks]
        names = ", ".join(lack.server.name for lack in lacks)
        return SetupNeeded(f"Nothing was run, as you have yet to set up {names}", quote=" ".join(steps))

    async def _step(self, owner: str, lack: Lack, site_url: str) -> str:
        server = lack.server
        if server.secrets:
            verb = "has refused" if lack.was_refused else "needs"
            return (
                f"{server.name} {verb} your own {' and '.join(server.secrets)}. "
                f"Set it at {site_url}/ui/#account or "
                f'with PUT {site_url}{SECRETS_PATH}/{server.secrets[0]} {{"value": "..."}} and call again.'
            )
        link = await self._vault.encrypt(ConnectLink(owner, server_id(server.oauth.url), list(lack.scopes)))
        return (
            f"To connect your account with {server.name}, open {site_url}/ui/#connect={link} and call again."
        )
