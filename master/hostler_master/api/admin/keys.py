"""The routes that make, list, rotate and revoke named keys."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import AfterValidator, BaseModel, Field, PlainValidator, model_validator

from hostler_common.config.credentials import without_keys
from hostler_common.config.settings import Config
from hostler_common.errors import StoreError
from hostler_common.patterns import matches
from hostler_master.accounts.caller import Caller
from hostler_master.accounts.key_manager import KeyManager
from hostler_master.accounts.keyring import Keyring, why_ended
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import AS_TEXT, AnyCase, Body, CommaList, Duration, Listing, seconds_in
from hostler_master.api.admin.client_setup import SetupStep, client_settings
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.store.keys import Permissions, StoredKey
from hostler_master.store.usage import DAY

MAX_PATTERNS = 100
FRESH_LIST_SECONDS = 1  # how long a listing waits for other masters' changes

_NAME = re.compile(r"[^\W_][\w.@+-]{0,63}")


def _plain_name(name: str) -> str:
    if not _NAME.fullmatch(name) or without_keys(name) != name:
        raise ValueError("must start with a letter or a digit, and hold up to 64 of those and . _ - @ +")
    return name


def _printable(pattern: str) -> str:
    if not pattern.isprintable():
        raise ValueError("must be printable text")
    return pattern


def _overlap(value: object) -> float:
    return 0 if re.fullmatch(r"0+ ?(ms|[smhdw])?", str(value).strip().lower()) else seconds_in(value)


Name = Annotated[str, AfterValidator(_plain_name)]
Rights = Annotated[list[Annotated[Literal["inference", "tools", "monitor", "admin"], AnyCase]], CommaList]
Pattern = Annotated[str, Field(max_length=255), AfterValidator(_printable)]
Patterns = Annotated[list[Pattern], Field(max_length=MAX_PATTERNS), CommaList]
Limit = Annotated[int, Field(strict=True, ge=1, le=10**15)]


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


class NewKey(Body):
    name: Name
    allow: Rights
    models: Patterns | None = Field(default=None, description="Left out, every model. `*` is any text")
    tools: Patterns | None = Field(default=None, description="Left out, every tool")
    expires: Duration | None = None
    requests_per_minute: Limit | None = None
    tokens_per_day: Limit | None = None
    concurrency: Limit | None = None
    priority: Annotated[Literal["low", "normal", "high"], AnyCase] = "normal"

    @model_validator(mode="after")
    def _can_be_obeyed(self) -> Self:
        if not self.allow:
            raise ValueError("`allow` is empty; give inference, tools, monitor or admin")
        if [] in (self.models, self.tools):
            raise ValueError("a list of patterns is empty; leave it out to allow everything")
        if "admin" in self.allow and (self.models or self.tools):
            raise ValueError("an admin can make any key, so patterns would not hold it; drop them or `admin`")
        if self.tools and "tools" not in self.allow:
            raise ValueError("`tools` has patterns, but `allow` lacks the right `tools`; add it")
        return self

    def permissions(self) -> Permissions:
        return msgspec.convert(self.model_dump(exclude_none=True), Permissions)


class Rotation(Body):
    overlap: Annotated[float, PlainValidator(_overlap), AS_TEXT] = Field(
        default=DAY, description="How long the old secret still works; may be 0"
    )
    expires: Duration | None = Field(default=None, description="Left out, the expiry stays as it is")


class KeyRow(BaseModel):
    name: str
    built_in: bool = Field(description="It is in the YAML")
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
    tokens_today: int


class IssuedKey(KeyRow):
    key: str = Field(description="The secret. It is never shown again")
    notes: list[str] = Field(description="What the admin should know about this key")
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
        routes.post("/router/v1/keys/{name}/rotate")(self.rotate)
        routes.delete("/router/v1/keys/{name}")(self.revoke)
        return routes

    async def add(self, wanted: NewKey, caller: CallerOf, url: ClientUrl, response: Response) -> IssuedKey:
        """Make a key. Only its hash is stored."""
        granted = wanted.model_dump(exclude_none=True, exclude={"name", "expires"})
        details = {
            name: ",".join(value) if isinstance(value, list) else value for name, value in granted.items()
        }
        with audited(caller, "key_add", key=wanted.name, **details) as details:
            key, secret = await self.manager.add(wanted.name, wanted.permissions(), wanted.expires)
            details["expires"] = _expiry(key)
        return self._issued(key, secret, None, url, response)

    async def list_keys(self) -> Response:
        """List every key, with the YAML's, and those that ended in the last 90 days."""
        if self.manager.store.is_shared and not self.manager.store.error:
            with suppress(StoreError, TimeoutError):  # what is known will do
                await asyncio.wait_for(self.manager.refresh(), FRESH_LIST_SECONDS)
        built_in = [
            StoredKey("", caller.name, caller.permissions, 0) for caller in self.keyring.built_in.values()
        ]
        listing = await asyncio.to_thread(self._listing, [*built_in, *self.keyring.named.values()])
        return Response(listing, media_type="application/json")

    async def rotate(
        self, name: Name, caller: CallerOf, url: ClientUrl, response: Response, wanted: Rotation | None = None
    ) -> IssuedKey:
        """Give a key a new secret. Its rights, limits and usage stay."""
        wanted = wanted or Rotation()
        with audited(caller, "key_rotate", key=name, overlap_seconds=round(wanted.overlap)) as details:
            key, secret = await self.manager.rotate(name, wanted.overlap, wanted.expires)
            details["expires"] = _expiry(key)
        namesakes = [other for other in self.keyring.named.values() if other.name == name]
        return self._issued(key, secret, _overlaps(namesakes).get(name), url, response)

    async def revoke(self, name: Name, caller: CallerOf) -> KeyRow:
        """End every secret of a key. The requests that it has running end too."""
        with audited(caller, "key_revoke", key=name):
            key = await self.manager.revoke(name)
        return KeyRow(**self._row(key, None))

    def _listing(self, keys: list[StoredKey]) -> bytes:
        overlaps = _overlaps(keys)
        current = sorted((key for key in keys if key.replaced_at is None), key=lambda key: key.name)
        rows = [self._row(key, overlaps.get(key.name)) for key in current]
        return msgspec.json.encode({"object": "list", "data": rows})

    def _row(self, key: StoredKey, overlap_ends_at: float | None) -> dict[str, Any]:
        now, last_used = time.time(), self.buffer.last_used(key.name)
        return {
            "name": key.name,
            "built_in": not key.digest,
            "state": "revoked" if key.revoked_at else "expired" if why_ended(key, now) else "active",
            **{field: value or None for field, value in msgspec.structs.asdict(key.permissions).items()},
            "created_at": _moment(key.created_at),
            "expires_at": _moment(key.expires_at),
            # An earlier use was by another key of this name.
            "last_used_at": _moment(last_used) if last_used >= key.created_at else None,
            "overlap_ends_at": _moment(overlap_ends_at),
            "tokens_today": self.buffer.tokens_today(key.name, now),
        }

    def _issued(
        self, key: StoredKey, secret: str, overlap_end: float | None, url: str, response: Response
    ) -> IssuedKey:
        response.headers["Cache-Control"] = "no-store"
        holder = Caller(key.name, key.permissions)
        chat_model = self.status.a_model_for_agents(holder)
        settings = client_settings(
            url, secret, holder.rights, self.status.a_model_with_tools(holder), chat_model
        )
        notes = list(self._notes(key.permissions))
        return IssuedKey(
            **self._row(key, overlap_end), key=secret, notes=notes, trust=self.trust, settings=settings
        )

    def _notes(self, permissions: Permissions) -> Iterator[str]:
        config = self.config
        if config.security.profile == "trusted_lan":
            yield (
                "security.profile is trusted_lan, so inference, status and most admin routes stay open "
                "to anyone: there, a client that leaves this key out escapes its patterns, its limits "
                "and its revocation"
            )
        elif not config.auth.inference_keys:
            yield "now that a key has been issued, every client needs one"
        if "tools" in permissions.allow and not config.mcp.enabled:
            yield "mcp.enabled is off, so there are no tools to use yet"
        public_ids = [entry.ids[0] for entry in self.ledger_cache.by_key.values()]
        for pattern in permissions.models:
            if any(matches((pattern,), public_id) for public_id in public_ids):
                continue
            if any(matches((pattern,), alias) for alias in config.models.aliases):
                yield f"{pattern} matches only an alias, and patterns go by the real model; name that one"
            else:
                yield f"no model matches {pattern} now; IDs are case-sensitive, and only * is special"


def _overlaps(keys: list[StoredKey]) -> dict[str, float]:
    """Returns, by key name, until when a replaced secret still works."""
    now = time.time()
    working = [key for key in keys if key.replaced_at is not None and not why_ended(key, now)]
    return {key.name: key.ends_at or 0 for key in sorted(working, key=lambda key: key.ends_at or 0)}


def _expiry(key: StoredKey) -> str:
    return moment.isoformat() if (moment := _moment(key.expires_at)) else "never"


def _moment(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(int(seconds), UTC) if seconds else None
