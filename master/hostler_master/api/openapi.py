"""Describes the API at /openapi.json."""

from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi

from hostler_common import __version__
from hostler_common.rpc.selection import Feedback, Selection
from hostler_master.api.mcp.routes import FEEDBACK_PATH, SELECT_PATH

_REFUSAL = {"description": 'A refusal: {"error": {"message", "type", "code"}}'}
_NEEDS_KEY: list[dict[str, list[str]]] = [{"key": []}]


def openapi_routes(routers: Sequence[APIRouter], *, has_tools: bool) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/openapi.json")
    async def openapi() -> dict[str, Any]:
        schema = _describe(routers)
        if has_tools:
            schema["paths"] |= {
                SELECT_PATH: _describe_forwarded(
                    Selection, "The tools that fit a question", '{"tools": [...]}'
                ),
                FEEDBACK_PATH: _describe_forwarded(Feedback, "Teach the ranker", '{"ok": true, "taught": 1}'),
            }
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


def _describe_forwarded(shape: type, summary: str, reply: str) -> dict[str, Any]:
    """Describes a route that FastAPI does not serve, and so does not know."""
    body = msgspec.json.schema(shape)["$defs"][shape.__name__]
    operation = {
        "tags": ["tools"],
        "summary": summary,
        "security": _NEEDS_KEY,
        "requestBody": {"content": {"application/json": {"schema": body}}},
        "responses": {"200": {"description": reply}},
    }
    return {"post": operation}
