"""Describes the API at /openapi.json."""

from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi

from hostler_common import __version__
from hostler_common.selection import Selection
from hostler_master.api.tools import SELECT_PATH

_REFUSAL = {"description": 'A refusal: {"error": {"message", "type", "code"}}'}
_NEEDS_KEY: list[dict[str, list[str]]] = [{"key": []}]


def openapi_routes(routers: Sequence[APIRouter], *, has_tools: bool) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/openapi.json")
    async def openapi() -> dict[str, Any]:
        schema = _describe(routers)
        if has_tools:
            schema["paths"][SELECT_PATH] = {"post": _describe_selection()}
        return schema

    return routes


def _describe(routers: Sequence[APIRouter]) -> dict[str, Any]:
    routes = [route for router in routers for route in router.routes]
    schema = get_openapi(title="Hostler", version=__version__, routes=routes)
    for path in schema["paths"].values():
        for operation in path.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _REFUSAL
            operation["security"] = [] if "health" in operation["tags"] else _NEEDS_KEY
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return schema


def _describe_selection() -> dict[str, Any]:
    """By hand, because the route is forwarded and FastAPI does not know it."""
    body = msgspec.json.schema(Selection)["$defs"]["Selection"]
    return {
        "tags": ["tools"],
        "summary": "The tools that fit a question",
        "security": _NEEDS_KEY,
        "requestBody": {"content": {"application/json": {"schema": body}}},
        "responses": {"200": {"description": '{"tools": [...]}'}},
    }
