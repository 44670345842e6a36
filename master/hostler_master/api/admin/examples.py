"""The routes that show, correct and reset tools' example requests."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from hostler_common.errors import BadRequest, NotFound
from hostler_common.rpc.examples import MAX_EXAMPLE_CHARACTERS, MAX_EXAMPLES
from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Listing, Name
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.ranking.service import RankingService
from hostler_master.store.client import reading, saving
from hostler_master.store.examples import ToolRow

Subject = Annotated[Name, Path(description="A toolset or a model, by the name of its file")]


class ToolFilter(Body):
    tool: Name | None = None


class Correction(Body):
    tool: Name
    questions: list[Annotated[str, Field(max_length=MAX_EXAMPLE_CHARACTERS)]] = Field(
        max_length=MAX_EXAMPLES, description="They replace the model's. With none, the tool has no examples"
    )


class ExampleCounts(BaseModel):
    name: str
    tools: int
    written: int
    corrected: int
    failed: int
    waiting: int


class ExampleCountList(Listing[ExampleCounts]):
    model: str | None = Field(description="The ranking.examples_model of the master, or of some node")


class ToolExamples(BaseModel):
    tool: str
    state: Literal["waiting", "written", "corrected", "failed"]
    questions: list[str]
    model: str | None = Field(default=None, description="The model that wrote them, or failed to")
    error: str | None = None


@dataclass
class ExampleRoutes:
    service: RankingService

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/router/v1/examples", tags=["admin"])
        routes.get("")(self.count_examples)
        routes.get("/{name}")(self.examples)
        routes.put("/{name}", response_model_exclude_none=True)(self.correct_examples)
        routes.delete("/{name}", response_model_exclude_none=True)(self.reset_examples)
        return routes

    async def count_examples(self) -> ExampleCountList:
        """Show how many tools of each toolset or model have example requests."""
        with reading("the examples"):
            counts = await self.service.examples.counts()
        rows = [
            ExampleCounts(
                name=name,
                tools=tools,
                written=written,
                corrected=corrected,
                failed=failed,
                waiting=tools - corrected - written - failed,
            )
            for name, tools, corrected, written, failed in counts
        ]
        return ExampleCountList(data=rows, model=self.service.examples_model or None)

    async def examples(self, name: Subject, wanted: Annotated[ToolFilter, Query()]) -> Listing[ToolExamples]:
        """Show the example requests of a toolset's or a model's tools."""
        with reading("the examples"):
            rows = await self.service.examples.tools(name, wanted.tool)
        if not rows:
            raise _unknown(name, wanted.tool)
        return Listing(data=list(map(_shown, rows)))

    async def correct_examples(self, name: Subject, body: Correction, caller: CallerOf) -> Done:
        """Replace one tool's example requests. They stay when the tool changes."""
        if not self.service.examples_model:
            raise BadRequest("ranking.examples_model is not set, so no examples are used; set it first")
        questions = list(dict.fromkeys(filter(None, (" ".join(each.split()) for each in body.questions))))
        with audited(caller, "correct_examples", model=name, tool=body.tool), saving():
            if not await self.service.examples.correct(name, body.tool, questions):
                raise _unknown(name, body.tool)
        return Done()

    async def reset_examples(
        self, name: Subject, wanted: Annotated[ToolFilter, Query()], caller: CallerOf
    ) -> Done:
        """Delete the examples and corrections of one tool or of all. They are then written anew."""
        with audited(caller, "reset_examples", model=name, tool=wanted.tool or "*"), saving():
            if not await self.service.examples.reset(name, wanted.tool):
                raise _unknown(name, wanted.tool)
        return Done()


def _unknown(name: str, tool: str | None) -> NotFound:
    if tool is not None:
        return NotFound(f'no tool "{tool}" is known under "{name}"; `hostler examples NAME` lists the tools')
    remedy = "`hostler examples` lists the names, and a toolset's tools are under its own"
    return NotFound(f'no tools are known under "{name}"; {remedy}')


def _shown(row: ToolRow) -> ToolExamples:
    if row.correction is not None:
        return ToolExamples(tool=row.tool, state="corrected", questions=row.correction)
    if row.written is None:
        return ToolExamples(tool=row.tool, state="waiting", questions=[])
    state: Literal["failed", "written"] = "failed" if row.error else "written"
    return ToolExamples(
        tool=row.tool, state=state, questions=row.written, model=row.model, error=row.error or None
    )
