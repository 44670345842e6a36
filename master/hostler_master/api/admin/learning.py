"""The routes that show whether learning helps, and reset it."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from hostler_common.config.settings import Ranking
from hostler_common.config.values import AnyCase
from hostler_common.errors import BadRequest, NotFound
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Duration, Listing, Name
from hostler_master.fleet.registry import Registry
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.learning.learning import Learning
from hostler_master.learning.lesson_cache import LessonCache
from hostler_master.store import call_ranks
from hostler_master.store.client import reading, saving
from hostler_master.store.learning import Subject
from hostler_master.store.spans import read_in_spans
from hostler_master.store.usage import DAY, HOUR

MAX_PERIODS = 10_000


class LearningFilter(Body):
    name: Name = ""
    by: Annotated[Literal["day", "hour"], AnyCase] = "day"
    since: Duration = Field(default=7 * DAY, description="It reaches back to the start of that hour")


class Ranks(BaseModel):
    """How well the called tools had ranked. Each figure is from 0 to 1."""

    first: float
    first_five: float
    mean_reciprocal_rank: float


class Period(BaseModel):
    start: datetime
    calls: int
    learned: Ranks = Field(description="As the tools were ranked")
    unlearned: Ranks = Field(description="As the same questions would have ranked them with nothing learned")


class SubjectRow(BaseModel):
    name: str = Field(description="A toolset or a model, by the name of its file")
    lessons: int = Field(description="Published since the last reset")
    waiting: int
    published_at: datetime | None
    next_step_at: datetime | None
    error: str | None
    periods: list[Period]


class LearningList(Listing[SubjectRow]):
    enabled: bool = Field(description="Whether ranking.learn is on, here or on some node")


@dataclass
class LearningRoutes:
    ranking: Ranking
    registry: Registry
    service: Learning
    cache: LessonCache

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["monitor"])
        routes.get("/router/v1/learning")(self.learning)
        return routes

    def admin_routes(self) -> APIRouter:
        routes = APIRouter(tags=["admin"])
        routes.delete("/router/v1/learning/{name}", response_model_exclude_none=True)(self.reset_learning)
        return routes

    async def learning(self, caller: CallerOf, wanted: Annotated[LearningFilter, Query()]) -> LearningList:
        """Show what has been learned for each toolset or model, and where the called tools had ranked."""
        since, hours = time.time() - wanted.since, 24 if wanted.by == "day" else 1
        read = partial(call_ranks.summarize, hours=hours, subject=wanted.name, limit=MAX_PERIODS + 1)
        summed = []
        with reading("what was learned"):
            await self.cache.catch_up()
            async for rows in read_in_spans(self.cache.store, call_ranks.HOURS, int(since // HOUR), read):
                summed += rows
                if len(summed) > MAX_PERIODS:
                    break
        if len(summed) > MAX_PERIODS:
            raise BadRequest(f"the answer has over {MAX_PERIODS} periods; shorten `since`, or give a name")
        periods = defaultdict(list)
        for name, start, sums in summed:
            periods[name].append(_period(start, sums))
        subjects, errors = self.cache.subjects, self.service.sync.errors()
        names = [name for name in sorted({*subjects, *periods}) if wanted.name in ("", name)]
        nodes = self.registry.nodes.values()
        return LearningList(
            enabled=self.ranking.learn or any(map(self.service.is_on_for, nodes)),
            data=[
                _row(subjects.get(name, Subject(name)), errors.get(name), periods[name])
                for name in filter(caller.sees, names)
            ],
        )

    async def reset_learning(self, name: str, caller: CallerOf) -> Done:
        """Forget all that was learned for a toolset or a model. The figures of past calls stay."""
        with audited(caller, "reset_learning", model=name), saving():
            await self.cache.catch_up()
            if name not in self.cache.subjects:
                raise NotFound(
                    f'nothing has been learned for "{name[:200]}"; `hostler learning` lists the names, '
                    "and a toolset's tools are under its own"
                )
            await self.cache.reset(name)
        self.service.sync.follow()
        return Done()


def _period(start: float, sums: dict[str, float]) -> Period:
    def ranks(prefix: str) -> Ranks:
        first, five, reciprocal = (
            round(sums[prefix + name] / sums["calls"], 4) for name in ("first", "first_five", "reciprocal")
        )
        return Ranks(first=first, first_five=five, mean_reciprocal_rank=reciprocal)

    return Period(
        start=datetime.fromtimestamp(start, UTC),
        calls=round(sums["calls"]),
        learned=ranks(""),
        unlearned=ranks("unlearned_"),
    )


def _row(subject: Subject, error: str | None, periods: list[Period]) -> SubjectRow:
    published_at, next_step_at = (
        None if moment is None else datetime.fromtimestamp(moment, UTC)
        for moment in (subject.published_at, subject.due_at)
    )
    return SubjectRow(
        name=subject.name,
        lessons=subject.lessons,
        waiting=subject.waiting,
        published_at=published_at,
        next_step_at=next_step_at,
        error=error,
        periods=periods,
    )
