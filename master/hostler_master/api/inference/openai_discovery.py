"""The routes by which OpenAI's clients learn what is served. They load nothing."""

from typing import Any

from fastapi import APIRouter

from hostler_common.apis import openai
from hostler_common.rpc import route_pb2
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.cluster_status import ClusterStatus


def discovery_routes(status: ClusterStatus, ledger_cache: LedgerCache) -> APIRouter:
    routes = APIRouter(tags=["discovery"])

    @routes.get(openai.MODELS)
    async def list_models(caller: CallerOf) -> dict[str, Any]:
        await ledger_cache.caught_up()
        return {
            "object": "list",
            "data": [_openai(name, model.report) for name, model in status.callable_names(caller).items()],
        }

    @routes.get(openai.MODELS + "/{model:path}")  # an alias may have a slash, as in openai/gpt-4o
    async def get_model(model: str, caller: CallerOf) -> dict[str, Any]:
        return _openai(model, status.callable_as(model, caller).report)

    return routes


def _openai(name: str, report: route_pb2.Model) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": report.created, "owned_by": "hostler"}
