"""The routes that list and remove the people who have signed on."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from hostler_common.config.settings import Auth
from hostler_common.errors import Forbidden, StoreError
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.groups import listed_groups
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Listing, Name, moment
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.store.people import Person

State = Literal["active", "no group", "must sign in", "removed"]


class PersonRow(BaseModel):
    name: str
    account: str = Field(description="The `key` that their usage and requests go by")
    state: State
    email: str
    issuer: str
    subject: str
    groups: list[str] = Field(description="Those that auth.oidc lists")
    signed_in_at: datetime | None
    confirmed_at: datetime | None = Field(description="When the provider last vouched for them")
    last_used_at: datetime | None
    tokens_today: int


@dataclass
class PeopleRoutes:
    auth: Auth
    accounts: Accounts

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/router/v1/people", tags=["people"])
        routes.get("", response_model=Listing[PersonRow])(self.list_people)
        routes.delete("/{name}")(self.remove)
        routes.post("/{name}/readmit")(self.readmit)
        return routes

    async def list_people(self) -> Response:
        """List everyone who has signed on."""
        await self.accounts.catch_up()
        known = list(self.accounts.keyring.directory.people.values())

        def encoded() -> str:
            rows = sorted(map(self._row, known), key=lambda row: row.name)
            return Listing[PersonRow](data=rows).model_dump_json()

        return Response(await asyncio.to_thread(encoded), media_type="application/json")

    async def remove(self, name: Name, caller: CallerOf) -> PersonRow:
        """End a person's sessions, keys, clients and processes, delete their secrets, and keep them out."""
        with audited(caller, "person_remove", person=name):
            person = await self.accounts.people.remove(name)
        with suppress(StoreError):  # Their keys already fail, as the person is gone.
            await self.accounts.keys.refresh()
        return self._row(person)

    async def readmit(self, name: Name, caller: CallerOf) -> PersonRow:
        """Let someone who was removed sign in again. They start with nothing."""
        with audited(caller, "person_readmit", person=name):
            return self._row(await self.accounts.people.readmit(name))

    def _row(self, person: Person) -> PersonRow:
        buffer, now = self.accounts.usage.buffer, time.time()
        refusal = self.accounts.keyring.directory.why_refused(person, person.owner, now)
        state: State = (
            "active" if not refusal else "no group" if isinstance(refusal, Forbidden) else "must sign in"
        )
        return PersonRow(
            name=person.name,
            account=person.account,
            state="removed" if person.removed_at else state,
            email=person.email,
            issuer=person.issuer,
            subject=person.subject,
            groups=listed_groups(self.auth.oidc, person.groups) if self.auth.oidc else [],
            signed_in_at=moment(person.signed_in_at),
            confirmed_at=moment(person.confirmed_at),
            last_used_at=moment(buffer.last_used(person.account)),
            tokens_today=buffer.tokens_today(person.account, now),
        )
