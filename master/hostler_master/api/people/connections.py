"""The routes by which a person or a key connects their account with an MCP server that asks for OAuth."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.responses import RedirectResponse

from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest, Forbidden, NotFound
from hostler_common.logs import audit
from hostler_common.rpc.route_pb2 import PersonalServer
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.vault import Vault
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Listing, Name
from hostler_master.api.mcp.capabilities import WAIT_SECONDS, start_servers
from hostler_master.api.people.browser import http_of
from hostler_master.http.fastapi_bridge import CallerOf, RecordOf
from hostler_master.http.site import Site, site_of
from hostler_master.oauth.credentials import LINK_SECONDS, ConnectLink, Credentials
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.status.personal_servers import PersonalServers
from hostler_master.store.client import reading, saving

CONNECT_COOKIE = "hostler_connect"
CONNECT_SECONDS = 900


class _Connecting(msgspec.Struct, array_like=True):
    """It is the cookie that ties a callback to the owner and to the browser that began."""

    owner: str
    name: str
    server_id: str
    browser: str


class ConnectionRow(BaseModel):
    id: str
    name: str
    host: str
    is_connected: bool


class Connect(Body):
    id: Name = Field(default="", description="From the list")
    link: str = Field(
        default="", max_length=4000, description="Or what follows `connect=` in an error's link"
    )


class Redirect(BaseModel):
    url: str = Field(description="Open it in the browser that got this reply's cookie")


@dataclass
class ConnectionRoutes:
    config: Config
    vault: Vault
    credentials: Credentials
    servers: PersonalServers
    dispatcher: Dispatcher

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/router/v1/me/connections", tags=["me"])
        routes.get("")(self.list_connections)
        routes.post("")(self.connect)
        routes.delete("/{connection}", response_model_exclude_none=True)(self.disconnect)
        return routes

    async def list_connections(self, caller: CallerOf, record: RecordOf) -> Listing[ConnectionRow]:
        """List the MCP servers that ask for OAuth, and whether you are connected to each."""
        if not (servers := await self._servers_of(caller, record.request_id)):
            return Listing(data=[])
        with reading("your connections"):
            stored, upstream = await self.vault.values_of(caller.owner), await self.credentials.upstream()
        rows = [
            ConnectionRow(
                id=each,
                name=server.name,
                host=urlsplit(server.oauth.url).hostname or "",
                is_connected=upstream.is_connected(server.oauth, stored),
            )
            for each, server in servers.items()
        ]
        return Listing(data=sorted(rows, key=lambda row: row.name))

    async def connect(
        self, wanted: Connect, caller: CallerOf, request: Request, response: Response
    ) -> Redirect:
        """Begin to connect your account with a server."""
        http = http_of(request)
        site, browser = site_of(self.config, http.headers), secrets.token_urlsafe(24)
        with saving():
            link = await self._link_in(wanted, caller)
            server = await self._server(link.server_id, caller, http.record.request_id)
            upstream = await self.credentials.upstream()
            url = await upstream.begin(caller.owner, server.oauth, site.url, browser, link.scopes)
            cookie = await self.vault.encrypt(_Connecting(caller.owner, caller.name, link.server_id, browser))
        site.set_cookie(response, CONNECT_COOKIE, cookie, CONNECT_SECONDS)
        response.headers["Cache-Control"] = "no-store"
        return Redirect(url=url)

    async def callback(self, request: Request, site: Site) -> Response:
        http = http_of(request)
        cookie = site.cookie(http.headers, CONNECT_COOKIE)
        began = await self.vault.decrypt(cookie, _Connecting, CONNECT_SECONDS) if cookie else None
        if began is None:
            raise Forbidden(
                f"this browser began no connection at {site.url} in the last 15 minutes; try again"
            )
        if (server := self.servers.with_oauth(None).get(began.server_id)) is None:
            raise NotFound("that server is no longer served")
        callback_url = f"{site.url}{http.path}?{request.url.query}"
        upstream = await self.credentials.upstream()
        await upstream.finish(began.owner, server.oauth, site.url, began.browser, callback_url)
        audit(began.name, "server_connect", server=server.name)
        response = RedirectResponse(f"{site.url}/ui/#account", 303)
        site.set_cookie(response, CONNECT_COOKIE, "", 0)
        return response

    async def disconnect(self, connection: str, caller: CallerOf, record: RecordOf) -> Done:
        """Delete your tokens for a server, and have them revoked there."""
        server = await self._server(connection, caller, record.request_id)
        with audited(caller, "server_disconnect", server=server.name), saving():
            await (await self.credentials.upstream()).disconnect(caller.owner, server.oauth)
        return Done()

    async def _link_in(self, wanted: Connect, caller: Caller) -> ConnectLink:
        if bool(wanted.id) == bool(wanted.link):
            raise BadRequest("give one of `id` and `link`")
        if wanted.id:
            return ConnectLink(caller.owner, wanted.id, [])
        if (link := await self.vault.decrypt(wanted.link, ConnectLink, LINK_SECONDS)) is None:
            raise BadRequest("this link is cut short or over a day old; connect from the list of servers")
        if link.owner != caller.owner:
            raise Forbidden(
                "this link was made for someone else; open it as the person or key that made the call"
            )
        return link

    async def _server(self, wanted: str, caller: Caller, request_id: str) -> PersonalServer:
        server = self.servers.with_oauth(caller).get(wanted)
        if (server := server or (await self._servers_of(caller, request_id)).get(wanted)) is None:
            raise NotFound("there is no such server among those that ask for OAuth")
        return server

    async def _servers_of(self, caller: Caller, request_id: str) -> dict[str, PersonalServer]:
        """A server shows that it wants OAuth only when it is dialled, so those that have not been are."""
        starts = (
            start_servers(self.dispatcher, each, caller, request_id) for each in self.servers.untried(caller)
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*starts), WAIT_SECONDS)
        return self.servers.with_oauth(caller)
