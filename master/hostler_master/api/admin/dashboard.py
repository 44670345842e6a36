"""The routes that only the dashboard calls. They change nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from hostler_common.config.settings import Config
from hostler_common.errors import Forbidden, Unauthorized
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.caller import ANONYMOUS
from hostler_master.api.admin.bodies import Body, CursorList
from hostler_master.api.admin.keys import Keys
from hostler_master.api.admin.models import Admin
from hostler_master.http.access import KEY_RIGHTS, Right, keyless_rights
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.http.site import LOGIN_PATH, SESSION_COOKIE, site_of
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.feed import Feed
from hostler_master.status.reporter import Reporter

_PREFIX = "/router/v1/dashboard"


class Visitor(BaseModel):
    name: str | None  # of its key
    is_named: bool
    has_session: bool
    session_refusal: str  # It says why the session in the browser's cookie has ended.
    sign_in_url: str | None
    public_url: str | None
    has_patterns: bool
    rights: list[str]
    keyless_rights: list[str]
    serves_tools: bool


class Since(Body):
    after: CursorList = Field(default=[])


@dataclass
class DashboardRoutes:
    config: Config
    accounts: Accounts
    status: ClusterStatus
    reporter: Reporter
    feed: Feed
    store_error: Callable[[], str]
    admin: Admin
    key_routes: Keys

    def routers(self) -> list[tuple[APIRouter, Right]]:
        anyone, monitor, keyed, admin = (APIRouter(prefix=_PREFIX, include_in_schema=False) for _ in range(4))
        anyone.get("/visitor")(self.visitor)
        anyone.get("/models")(self.models)
        monitor.get("/changes")(self.changes)
        keyed.get("/keys")(self.keys)
        admin.get("/logs")(self.admin.logs)
        return [
            (anyone, Right.VALID_KEY_OR_NONE),
            (monitor, Right.MONITOR),
            (keyed, Right.MONITOR_KEY),
            (admin, Right.ADMIN_KEY),
        ]

    async def visitor(self, caller: CallerOf, request: Request) -> Visitor:
        """Returns what the page may offer this caller."""
        headers, session_refusal = dict(request.headers.raw), ""
        site = site_of(self.config, headers)
        if caller is ANONYMOUS and self.config.auth.oidc and (secret := site.cookie(headers, SESSION_COOKIE)):
            await self.accounts.catch_up()  # Another master may have just begun the session.
            try:
                caller = self.accounts.keyring.identify_session(secret.encode(), time.time())
            except (Unauthorized, Forbidden) as error:
                session_refusal = str(error)
        return Visitor(
            has_session=caller.is_person and caller.key_name == caller.name,
            session_refusal=session_refusal,
            sign_in_url=site.url + LOGIN_PATH if self.config.auth.oidc else None,
            public_url=self.config.server.public_url,
            name=None if caller is ANONYMOUS else caller.name,
            is_named=caller.is_named,
            has_patterns=caller.has_patterns,
            rights=sorted(set(caller.rights)),
            keyless_rights=self._keyless_rights(),
            serves_tools=self.config.mcp.enabled,
        )

    async def models(self, caller: CallerOf) -> Response:
        """Lists the models that the caller may chat with, take tools from or monitor."""
        rights = {*caller.rights, *self._keyless_rights()}
        choices = [
            choice
            for choice in self.status.choices(caller)
            if "monitor" in rights
            or (choice.chats and "inference" in rights)
            or (choice.has_tools and "tools" in rights)
        ]
        return _json({"object": "list", "data": choices})

    async def changes(self, caller: CallerOf, since: Annotated[Since, Query()]) -> Response:
        self.reporter.flush()
        changes = await self.feed.changes(caller, since.after)
        return _json({**changes, "time": time.time(), "store_error": self.store_error()})

    async def keys(self, caller: CallerOf) -> Response:
        if caller.has_patterns:
            raise Forbidden(
                f"the key of {caller.name} has patterns, and the list of keys may name what they hide"
            )
        return await self.key_routes.list_keys()

    def _keyless_rights(self) -> list[str]:
        keyless = keyless_rights(self.config, self.accounts.keyring)
        return list(dict.fromkeys(name for right, name in KEY_RIGHTS.items() if right in keyless))


def _json(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
