"""The routes that declare models."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi import Body as WholeBody
from pydantic import Field

from hostler_master.api.admin.auditing import audited
from hostler_master.api.admin.bodies import Body, Done, Listing
from hostler_master.declarations.service import Declarations, not_declared
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.status.declaration_status import DeclarationRow, DeclarationStatus

_DOCUMENT = WholeBody(
    description="The keys of a NAME.model.yaml",
    examples=[{"weights": "hf:Qwen/Qwen3-8B-GGUF:Q4_K_M", "replicas": 2}],
)


class ApplyOptions(Body):
    refresh: bool = Field(default=False, description="Pin the hub's newest revision of the same weights")


@dataclass
class DeclarationRoutes:
    declarations: Declarations
    status: DeclarationStatus

    def routes(self) -> APIRouter:
        """Returns the routes. They can make a node run a command, so no profile waives the admin key."""
        routes = APIRouter(tags=["declarations"], prefix="/router/v1/declarations")
        routes.get("")(self.list_declarations)
        routes.get("/{name}")(self.get_declaration)
        routes.put("/{name}")(self.apply_declaration)
        routes.delete("/{name}", response_model_exclude_none=True)(self.remove_declaration)
        return routes

    async def list_declarations(self) -> Listing[DeclarationRow]:
        """List every declaration, with its state on each node."""
        described = []
        for row in await self.declarations.current():
            described.append(self.status.describe(row))
            await asyncio.sleep(0)  # with a thousand nodes, each takes 25 ms
        return Listing(data=described)

    async def get_declaration(self, name: str) -> DeclarationRow:
        """Show one declaration, with its state on each node."""
        for row in await self.declarations.current():
            if row.name == name:
                return self.status.describe(row)
        raise not_declared(name)

    async def apply_declaration(
        self,
        name: str,
        document: Annotated[dict[str, Any], _DOCUMENT],
        options: Annotated[ApplyOptions, Query()],
        caller: CallerOf,
    ) -> DeclarationRow:
        """Store a declaration, and begin to roll it out. It answers before the nodes have downloaded."""
        with audited(caller, "apply", model=name) as details:
            row = await self.declarations.apply(name, document, refresh=options.refresh)
            details["version"] = row.wanted.id if row.wanted else ""
        return await self.get_declaration(name)

    async def remove_declaration(self, name: str, caller: CallerOf) -> Done:
        """Take the model off its nodes once its running requests end, and free its ID."""
        with audited(caller, "remove", model=name):
            await self.declarations.remove(name)
        return Done()
