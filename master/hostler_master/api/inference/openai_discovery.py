"""The routes by which OpenAI's and Anthropic's clients learn what is served. They load nothing."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter

from hostler_common.apis import openai
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.status.cluster_status import ClusterStatus, Served


def discovery_routes(status: ClusterStatus, ledger_cache: LedgerCache) -> APIRouter:
    routes = APIRouter(tags=["discovery"])

    @routes.get(openai.MODELS)
    async def list_models(caller: CallerOf) -> dict[str, Any]:
        await ledger_cache.caught_up()
        names = status.callable_names(caller)
        return {
            "object": "list",
            "data": [_listed(name, model) for name, model in names.items()],
            "has_more": False,
            "first_id": next(iter(names), None),
            "last_id": next(reversed(names), None),
        }

    @routes.get(openai.MODELS + "/{model:path}")  # an alias may have a slash, as in openai/gpt-4o
    async def get_model(model: str, caller: CallerOf) -> dict[str, Any]:
        return _listed(model, status.callable_as(model, caller))

    return routes


def _listed(name: str, model: Served) -> dict[str, Any]:
    report = model.report
    for_openai = {"id": name, "object": "model", "created": report.created, "owned_by": "hostler"}
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(min(max(report.created, 0), 2**34), UTC),
        "lifecycle": "active",
        "max_input_tokens": model.context or None,
    }
    return for_openai | for_anthropic
