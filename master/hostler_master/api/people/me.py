"""The routes by which someone who is signed in keeps their own keys and MCP clients, and signs out."""

import time
from dataclasses import dataclass
from datetime import datetime

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from hostler_common.config.permissions import Patterns, PermissionSettings, Rights
from hostler_common.config.settings import Config
from hostler_common.errors import Forbidden, NotFound
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.groups import permissions_from
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Duration, Listing, checked, moment
from hostler_master.api.admin.keys import ClientUrl, IssuedKey, KeyRow, Keys, NewName
from hostler_master.api.people.browser import http_of
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.http.site import SESSION_COOKIE, site_of
from hostler_master.store.people import ACCOUNT_PREFIX


class NewOwnKey(Body):
    name: NewName
    allow: Rights = Field(default=["inference"], description="Only rights that you have")
    models: Patterns | None = Field(default=None, description="They narrow those of your groups")
    tools: Patterns | None = None
    expires: Duration | None = None


class ClientRow(BaseModel):
    id: str
    name: str
    model: str
    created_at: datetime | None


@dataclass
class OwnRoutes:
    """They take no key, as one with narrow rights could otherwise make itself a wider one."""

    config: Config
    accounts: Accounts
    keys: Keys

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/router/v1/me", tags=["me"])
        routes.post("/keys")(self.add_key)
        routes.get("/keys", response_model=Listing[KeyRow])(self.list_keys)
        routes.delete("/keys/{name}")(self.revoke_key)
        routes.get("/clients")(self.list_clients)
        routes.delete("/clients/{client}")(self.revoke_client)
        routes.delete("/session")(self.sign_out)
        return routes

    async def add_key(
        self, wanted: NewOwnKey, caller: CallerOf, url: ClientUrl, response: Response
    ) -> IssuedKey:
        """Make a key of your own. It shares your limits, and never has more than your groups give."""
        settings = checked(PermissionSettings, wanted.model_dump(include={"allow", "models", "tools"}))
        if lacking := [right for right in settings.allow if right not in caller.rights]:
            raise Forbidden(f"you lack the right `{lacking[0]}`, so your key cannot have it")
        name = _key_name(caller, wanted.name)
        with audited(caller, "key_add", key=name, allow=",".join(settings.allow)):
            key, secret = await self.accounts.keys.add(
                name, permissions_from(settings), wanted.expires, caller.owner
            )
        return self.keys.issued(key, secret, None, url, response)

    async def list_keys(self, caller: CallerOf) -> Response:
        """List your keys, with those that ended in the last 90 days."""
        return await self.keys.listing(caller.owner)

    async def revoke_key(self, name: str, caller: CallerOf) -> KeyRow:
        """End one of your keys."""
        own = _key_name(caller, name.removeprefix(_key_name(caller, "")))
        if not own.isprintable():
            raise NotFound("you have no key of that name")
        return await self.keys.revoke(own, caller)

    async def list_clients(self, caller: CallerOf) -> Listing[ClientRow]:
        """List the MCP clients that you have let in."""
        await self.accounts.catch_up()
        grants = self.accounts.keyring.directory.grants_of(caller.owner, time.time())
        return Listing(
            data=[
                ClientRow(
                    id=each.id, name=each.client_name, model=each.model, created_at=moment(each.created_at)
                )
                for each in sorted(grants, key=lambda grant: grant.created_at)
            ]
        )

    async def revoke_client(self, client: str, caller: CallerOf) -> Done:
        """End an MCP client's tokens."""
        with audited(caller, "client_revoke"):
            if not await self.accounts.sign_ins.revoke(caller.owner, client):
                raise NotFound("you have let in no such client")
        return Done()

    async def sign_out(self, caller: CallerOf, request: Request, response: Response) -> Done:
        """End this session. Your keys and MCP clients keep working."""
        await self.accounts.sign_ins.revoke(caller.owner, caller.digest)
        site_of(self.config, http_of(request).headers).set_cookie(response, SESSION_COOKIE, "", 0)
        return Done()


def _key_name(caller: Caller, name: str) -> str:
    return f"{caller.name.removeprefix(ACCOUNT_PREFIX)}:{name}"
