"""The routes that make, list, edit, rotate and revoke named keys."""

import asyncio
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import AfterValidator, BaseModel, Field, PlainValidator

from hostler_common.config.credentials import without_keys
from hostler_common.config.permissions import Limit, Patterns, PermissionSettings, Priority, Rights
from hostler_common.config.settings import Config
from hostler_common.errors import BadRequest, StoreError
from hostler_common.patterns import matches
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.groups import permissions_from
from hostler_master.accounts.key_manager import KeyManager
from hostler_master.accounts.keyring import Keyring, why_ended
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import AS_TEXT, Body, Duration, Listing, checked, moment, seconds_in
from hostler_master.api.admin.client_setup import SetupStep, client_settings
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.store.keys import Permissions, StoredKey
from hostler_master.store.people import ACCOUNT_PREFIX
from hostler_master.store.usage import DAY

FRESH_LIST_SECONDS = 1  # how long a listing waits for other masters' changes

_NAME = re.compile(r"[^\W_][\w.@+-]{0,63}")


def _plain_name(name: str) -> str:
    if not _NAME.fullmatch(name) or without_keys(name) != name:
        raise ValueError("must start with a letter or a digit, and hold up to 64 of those and . _ - @ +")
    return name


def _any_name(name: str) -> str:
    """A person's key is named `PERSON:KEY`."""
    return ":".join(map(_plain_name, name.split(":", 1)))


def _overlap(value: object) -> float:
    return 0 if re.fullmatch(r"0+ ?(ms|[smhdw])?", str(value).strip().lower()) else seconds_in(value)


NewName = Annotated[str, AfterValidator(_plain_name)]
Name = Annotated[str, AfterValidator(_any_name)]


async def _client_url(
    request: Request,
    url: Annotated[
        str,
        Query(
            max_length=2000,
            pattern=r"^(https?://[^\s\p{C}]+)?$",
            description="For `settings`: where clients reach the master",
        ),
    ] = "",
) -> str:
    return (url or str(request.base_url)).rstrip("/")


ClientUrl = Annotated[str, Depends(_client_url)]


class NewKey(PermissionSettings):
    name: NewName
    allow: Rights
    expires: Duration | None = None


class KeyEdit(Body):
    """A field that is left out stays as it is. Null removes patterns, a limit or the expiry."""

    allow: Rights | None = None
    models: Patterns | None = None
    tools: Patterns | None = None
    expires: Duration | None = Field(default=None, description="From now")
    requests_per_minute: Limit | None = None
    tokens_per_day: Limit | None = None
    concurrency: Limit | None = None
    priority: Priority | None = None

    def applied_to(self, key: StoredKey) -> StoredKey:
        """Raises BadRequest if the key would then break a rule."""
        given = self.model_dump(exclude_unset=True, exclude={"expires"})
        if key.person and given.keys() - {"allow", "models", "tools"}:
            raise BadRequest("a person's key has the limits and the priority of their groups; change those")
        now = {name: value for name, value in msgspec.to_builtins(key.permissions).items() if value}
        permissions = permissions_from(checked(PermissionSettings, now | given))
        if "expires" in self.model_fields_set:
            key = msgspec.structs.replace(key, expires_at=self.expires and time.time() + self.expires)
        return msgspec.structs.replace(key, permissions=permissions)


class Rotation(Body):
    overlap: Annotated[float, PlainValidator(_overlap), AS_TEXT] = Field(
        default=DAY, description="How long the old secret still works; may be 0"
    )
    expires: Duration | None = Field(default=None, description="Left out, the expiry stays as it is")


class KeyRow(BaseModel):
    name: str
    built_in: bool = Field(description="It is in the YAML")
    person: str | None = Field(description="Whose it is, if a person made it for themselves")
    state: Literal["active", "expired", "revoked"]
    allow: list[str]
    models: list[str] | None
    tools: list[str] | None
    requests_per_minute: int | None
    tokens_per_day: int | None
    concurrency: int | None
    priority: str
    created_at: datetime | None
    expires_at: datetime | None
    last_used_at: datetime | None
    overlap_ends_at: datetime | None = Field(description="Until when an earlier secret works too")
    tokens_today: int = Field(description="For a person's key, over all their keys")


class EditedKey(KeyRow):
    notes: list[str] = Field(description="What the admin should know about this key")


class IssuedKey(EditedKey):
    key: str = Field(description="The secret. It is never shown again")
    trust: list[SetupStep] = Field(description="How clients trust the master, if it has a private CA")
    settings: list[SetupStep] = Field(description="What to give each kind of client")


@dataclass
class Keys:
    config: Config
    manager: KeyManager
    keyring: Keyring
    buffer: UsageBuffer
    ledger_cache: LedgerCache
    status: ClusterStatus
    trust: list[SetupStep]

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["keys"])
        routes.post("/router/v1/keys")(self.add)
        routes.get("/router/v1/keys", response_model=Listing[KeyRow])(self.list_keys)
        routes.patch("/router/v1/keys/{name}")(self.edit)
        routes.post("/router/v1/keys/{name}/rotate")(self.rotate)
        routes.delete("/router/v1/keys/{name}")(self.revoke)
        return routes

    async def add(self, wanted: NewKey, caller: CallerOf, url: ClientUrl, response: Response) -> IssuedKey:
        """Make a key. Only its hash is stored."""
        granted = _for_the_log(wanted.model_dump(exclude_none=True, exclude={"name", "expires"}))
        with audited(caller, "key_add", key=wanted.name, **granted) as details:
            key, secret = await self.manager.add(wanted.name, permissions_from(wanted), wanted.expires)
            details["expires"] = _expiry(key)
        return self.issued(key, secret, None, url, response)

    async def list_keys(self) -> Response:
        """List every key, with the YAML's, and those that ended in the last 90 days."""
        return await self.listing()

    async def edit(self, name: Name, wanted: KeyEdit, caller: CallerOf) -> EditedKey:
        """Change a key's rights, patterns, limits or expiry. Its secret stays."""
        if not wanted.model_fields_set:
            raise BadRequest("nothing to change; give any of " + ", ".join(KeyEdit.model_fields))
        changed = _for_the_log(wanted.model_dump(exclude_unset=True, exclude={"expires"}))
        with audited(caller, "key_edit", key=name, **changed) as details:
            key = await self.manager.edit(name, wanted.applied_to)
            details["expires"] = _expiry(key)
        return EditedKey(**self._row(key, self._overlap_end(name)), notes=list(self._notes(key.permissions)))

    async def rotate(
        self, name: Name, caller: CallerOf, url: ClientUrl, response: Response, wanted: Rotation | None = None
    ) -> IssuedKey:
        """Give a key a new secret. Its rights, limits and usage stay."""
        wanted = wanted or Rotation()
        with audited(caller, "key_rotate", key=name, overlap_seconds=round(wanted.overlap)) as details:
            key, secret = await self.manager.rotate(name, wanted.overlap, wanted.expires)
            details["expires"] = _expiry(key)
        return self.issued(key, secret, self._overlap_end(name), url, response)

    async def revoke(self, name: Name, caller: CallerOf) -> KeyRow:
        """End every secret of a key. The requests that it has running end too."""
        with audited(caller, "key_revoke", key=name):
            key = await self.manager.revoke(name)
        return KeyRow(**self._row(key, None))

    async def listing(self, person: str = "") -> Response:
        """Lists every key, or only those of the person whose `owner` is given."""
        if self.manager.store.is_shared and not self.manager.store.error:
            with suppress(StoreError, TimeoutError):  # what is known will do
                await asyncio.wait_for(self.manager.refresh(), FRESH_LIST_SECONDS)
        built_in = [
            StoredKey("", caller.name, caller.permissions, 0) for caller in self.keyring.built_in.values()
        ]
        listing = await asyncio.to_thread(self._listing, [*built_in, *self.keyring.named.values()], person)
        return Response(listing, media_type="application/json")

    def _overlap_end(self, name: str) -> float | None:
        return _overlaps([key for key in self.keyring.named.values() if key.name == name]).get(name)

    def _listing(self, keys: list[StoredKey], person: str) -> bytes:
        keys = [key for key in keys if key.person == person] if person else keys
        overlaps = _overlaps(keys)
        current = sorted((key for key in keys if key.replaced_at is None), key=lambda key: key.name)
        rows = [self._row(key, overlaps.get(key.name)) for key in current]
        return msgspec.json.encode({"object": "list", "data": rows})

    def _row(self, key: StoredKey, overlap_ends_at: float | None) -> dict[str, Any]:
        now, last_used = time.time(), self.buffer.last_used(key.name)
        person = key.name.partition(":")[0] if key.person else None
        return {
            "name": key.name,
            "person": person,
            "built_in": not key.digest,
            "state": "revoked" if key.revoked_at else "expired" if why_ended(key, now) else "active",
            **{field: value or None for field, value in msgspec.structs.asdict(key.permissions).items()},
            "created_at": moment(key.created_at),
            "expires_at": moment(key.expires_at),
            # An earlier use was by another key of this name.
            "last_used_at": moment(last_used) if last_used >= key.created_at else None,
            "overlap_ends_at": moment(overlap_ends_at),
            "tokens_today": self.buffer.tokens_today(ACCOUNT_PREFIX + person if person else key.name, now),
        }

    def issued(
        self, key: StoredKey, secret: str, overlap_end: float | None, url: str, response: Response
    ) -> IssuedKey:
        response.headers["Cache-Control"] = "no-store"
        holder = self._holder(key, secret)
        chat_model = self.status.a_model_for_agents(holder)
        settings = client_settings(
            self.config.server.public_url or url,
            secret,
            holder.rights,
            self.status.a_model_with_tools(holder),
            chat_model,
        )
        notes = [*self._setup_notes(), *self._notes(key.permissions, holder)]
        return IssuedKey(
            **self._row(key, overlap_end), key=secret, notes=notes, trust=self.trust, settings=settings
        )

    def _holder(self, key: StoredKey, secret: str) -> Caller:
        """Returns who a new key will be, so that its settings name no model that its person may not see."""
        if not key.person:
            return Caller(key.name, key.permissions, local_id_of=self.ledger_cache.local_id)
        return self.keyring.identify(secret.encode(), time.time())

    def _setup_notes(self) -> Iterator[str]:
        config = self.config
        if config.security.profile == "trusted_lan":
            yield (
                "security.profile is trusted_lan, so inference, status and most admin routes stay open "
                "to anyone: there, a client that leaves this key out escapes its patterns, its limits "
                "and its revocation"
            )
        elif not (config.auth.inference_keys or config.auth.oidc):
            yield "now that a key has been issued, every client needs one"

    def _notes(self, permissions: Permissions, holder: Caller | None = None) -> Iterator[str]:
        config = self.config
        if "tools" in permissions.allow and not config.mcp.enabled:
            yield "mcp.enabled is off, so there are no tools to use yet"
        public_ids = [entry.ids[0] for entry in self.ledger_cache.by_key.values()]
        aliases = list(config.models.aliases)
        if holder is not None and holder.is_person:  # They must not learn which other models there are.
            groups = Caller("", Permissions(()), groups=self.keyring.directory.groups_of(holder.owner))
            public_ids, aliases = list(filter(groups.sees, public_ids)), []
        for pattern in (each.removeprefix("!") for each in permissions.models):
            if any(matches((pattern,), public_id) for public_id in public_ids):
                continue
            if any(matches((pattern,), alias) for alias in aliases):
                yield f"{pattern} matches only an alias, and patterns go by the real model; name that one"
            else:
                yield f"no model matches {pattern} now; case counts, and only * and a leading ! are special"


def _overlaps(keys: list[StoredKey]) -> dict[str, float]:
    """Returns, by key name, until when a replaced secret still works."""
    now = time.time()
    working = [key for key in keys if key.replaced_at is not None and not why_ended(key, now)]
    return {key.name: key.ends_at or 0 for key in sorted(working, key=lambda key: key.ends_at or 0)}


def _expiry(key: StoredKey) -> str:
    return when.isoformat() if (when := moment(key.expires_at)) else "never"


def _for_the_log(values: Mapping[str, object]) -> dict[str, object]:
    return {
        name: ",".join(value) if isinstance(value, list) else "none" if value is None else value
        for name, value in values.items()
    }
