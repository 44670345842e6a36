"""The routes that show the cluster, its requests and its usage. They change nothing."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from hostler_common.config.settings import Config
from hostler_common.config.values import AnyCase, CommaList
from hostler_common.errors import Forbidden, NotFound
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.groups import listed_groups
from hostler_master.accounts.usage_by_group import regrouped
from hostler_master.api.admin.bodies import Body, CursorList, Duration, Listing, Name
from hostler_master.http.access import Right, keyless_rights
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.record import RequestRecord
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.history import History, RequestRow, row_of
from hostler_master.status.metrics import Metrics
from hostler_master.status.reporter import Reporter
from hostler_master.status.rows import AliasRow, NodeRow, RefusedRow, ReplicaRow
from hostler_master.store.usage import COUNTS, DAY, HOUR, Totals, UsageQuery

MAX_REQUESTS_LISTED = 1000

Group = Annotated[Literal["key", "group", "model", "hour", "day"], AnyCase]


class ReplicaList(Listing[ReplicaRow]):
    aliases: list[AliasRow] = Field(default=[], description="Those of models.aliases")


class NodeList(Listing[NodeRow]):
    store_error: str | None = None
    refused: list[RefusedRow] = Field(default=[], description="Nodes that tried to join in the last 30 s")


class RequestList(Listing[RequestRow]):
    cursor: str = Field(description="Given as `after`, it leaves out the requests that had ended by now")


class RequestFilter(Body):
    id: Name = ""
    key: Name = ""
    model: Name = ""
    failed: bool = Field(default=False, description="Only those with an error, or whose client left")
    limit: int = Field(default=100, ge=1, le=MAX_REQUESTS_LISTED)
    after: CursorList = Field(default=[], description="An earlier `cursor`, or one from each master")

    def admits(self, record: RequestRecord) -> bool:
        return (
            self.id in ("", record.request_id)
            and self.key in ("", record.caller)
            and self.model in ("", record.model)
            and (not self.failed or record.has_failed)
        )


class UsageFilter(Body):
    by: Annotated[list[Group], CommaList] = Field(default=["key", "model"])
    since: Duration = Field(default=7 * DAY, description="It reaches back to the start of that hour")
    key: Name = ""
    group: Name = Field(default="", description="Only the people in this group of auth.oidc")
    model: Name = ""


class UsageTotals(BaseModel):
    """One row of usage. Of the first five fields, it has those in `by`."""

    key: str | None = None
    group: str | None = Field(default=None, description="It is empty for keys that are no person's")
    model: str | None = None
    hour: datetime | None = None
    day: datetime | None = None
    requests: int
    prompt_tokens: int
    completion_tokens: int
    tool_calls: int


@dataclass
class Monitoring:
    config: Config
    accounts: Accounts
    ledger_cache: LedgerCache
    status: ClusterStatus
    reporter: Reporter
    history: History
    collector: Metrics
    store_error: Callable[[], str]

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["monitor"])
        routes.get("/metrics", response_class=Response)(self.metrics)
        routes.get("/router/v1/models", response_model=ReplicaList)(self.models)
        routes.get("/router/v1/nodes", response_model=NodeList)(self.nodes)
        routes.get("/router/v1/requests")(self.requests)
        return routes

    def usage_routes(self) -> APIRouter:
        routes = APIRouter(tags=["monitor"])
        routes.get("/router/v1/usage", response_model=Listing[UsageTotals])(self.usage)
        return routes

    async def models(self, caller: CallerOf) -> Response:
        """List every replica of every model, with its state and errors."""
        await self.ledger_cache.caught_up()
        return await _listing(self.status.replicas(caller), aliases=self.status.aliases(caller))

    async def nodes(self, caller: CallerOf) -> Response:
        """List every node, with those that left in the last hour."""
        await self.ledger_cache.caught_up()
        return await _listing(
            self.status.nodes(caller),
            store_error=self.store_error() or None,
            refused=self.status.node_lister.refused(),
        )

    async def metrics(self, caller: CallerOf) -> Response:
        """Prometheus metrics."""
        self.reporter.flush()
        state = self.status.replicas(caller), self.status.nodes(caller), not self.store_error()
        text = await asyncio.to_thread(self.collector.render, caller, *state)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def requests(self, caller: CallerOf, wanted: Annotated[RequestFilter, Query()]) -> RequestList:
        """List this master's latest finished requests, the newest first."""
        self.reporter.flush()
        history = self.history
        records = filter(wanted.admits, history.visible_to(caller, wanted.after))
        return RequestList(data=list(map(row_of, islice(records, wanted.limit))), cursor=history.cursor)

    async def usage(self, caller: CallerOf, wanted: Annotated[UsageFilter, Query()]) -> Response:
        """Requests, tokens and tool calls, summed over all masters. Without `monitor`, the key's own."""
        key, keyless = wanted.key, keyless_rights(self.config, self.accounts.keyring)
        if "monitor" not in caller.rights and Right.MONITOR not in keyless:
            if key not in ("", caller.name):
                raise Forbidden(f"the key of {caller.name} lacks the right `monitor`, so it sees only itself")
            key = caller.name
        by = list(dict.fromkeys(wanted.by))
        sees = caller.sees if caller.models else None
        needs_groups = "group" in by or bool(wanted.group)
        groups = await self._groups_by_account(wanted.group) if needs_groups else {}
        stored_by = (
            list(dict.fromkeys(["key", *(each for each in by if each != "group")])) if needs_groups else by
        )
        query = UsageQuery(stored_by, time.time() - wanted.since, key, wanted.model, sees)
        totals = await self.accounts.usage.summarize(query, caller.name)
        if needs_groups:
            totals = await asyncio.to_thread(regrouped, totals, stored_by, by, groups, wanted.group)
        return Response(await asyncio.to_thread(_usage_json, by, totals), media_type="application/json")

    async def _groups_by_account(self, asked_for: str) -> dict[str, list[str]]:
        oidc = self.config.auth.oidc
        if asked_for and (oidc is None or asked_for not in oidc.groups):
            raise NotFound("auth.oidc lists no group of that name, in which case counts")
        await self.accounts.catch_up()
        known = self.accounts.keyring.directory.people.values()
        return {person.account: listed_groups(oidc, person.groups) for person in known} if oidc else {}


async def _listing(rows: Iterator[BaseModel], **beside: object) -> Response:
    """Encodes a listing in a thread, one row at a time, as a thousand nodes have 20,000 rows."""

    def encoded() -> bytes:
        body = {"object": "list", "data": rows, **beside}
        return msgspec.json.encode(body, enc_hook=_encodable)

    return Response(await asyncio.to_thread(encoded), media_type="application/json")


def _encodable(value: Any) -> object:
    if isinstance(value, BaseModel):
        return msgspec.Raw(value.model_dump_json().encode())
    return list(map(_encodable, value))


def _usage_json(by: Sequence[str], totals: Totals) -> bytes:
    rows = [dict(zip((*by, *COUNTS), (*group, *totals[group]), strict=True)) for group in sorted(totals)]
    for row in rows:
        for period in row.keys() & {"hour", "day"}:
            row[period] = datetime.fromtimestamp(row[period] * HOUR, UTC)
    return msgspec.json.encode({"object": "list", "data": rows})
