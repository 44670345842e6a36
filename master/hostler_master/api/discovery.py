"""The routes by which OpenAI and Ollama clients learn what is served. They load nothing."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from hostler_common import __version__, route_pb2
from hostler_master.accounts.caller import Caller
from hostler_master.http.fastapi_bridge import CallerOf
from hostler_master.routing.directory import Directory
from hostler_master.routing.resolver import not_found
from hostler_master.status.cluster_status import ClusterStatus

_DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "family": "",
    "families": [],
    "parameter_size": "",
    "quantization_level": "",
}


class Shown(BaseModel):
    model: str = ""
    name: str = ""


def discovery_routes(status: ClusterStatus, directory: Directory) -> APIRouter:
    routes = APIRouter(tags=["discovery"])

    def report_of(public_id: str, caller: Caller) -> route_pb2.Model:
        reports = status.callable_names(caller)
        if report := reports.get(public_id) or reports.get(directory.own_id(public_id)):
            return report
        raise not_found(public_id)

    @routes.get("/v1/models")
    async def list_models(caller: CallerOf) -> dict[str, Any]:
        await directory.caught_up()
        return {
            "object": "list",
            "data": [_openai(name, report) for name, report in status.callable_names(caller).items()],
        }

    @routes.get("/v1/models/{model:path}")  # an alias may have a slash, as in openai/gpt-4o
    async def get_model(model: str, caller: CallerOf) -> dict[str, Any]:
        return _openai(model, report_of(model, caller))

    @routes.get("/api/version")
    async def version() -> dict[str, Any]:
        return {"version": __version__}

    @routes.get("/api/tags")
    async def tags(caller: CallerOf) -> dict[str, Any]:
        return {"models": [_ollama(name, report) for name, report in status.callable_names(caller).items()]}

    @routes.get("/api/ps")
    async def loaded(caller: CallerOf) -> dict[str, Any]:
        served = status.served(caller)
        return {
            "models": [
                {**_ollama(name, report), "size_vram": report.size} for name, report, on in served if on
            ]
        }

    @routes.post("/api/show")
    async def show(shown: Shown, caller: CallerOf) -> dict[str, Any]:
        described = _ollama(shown.model or shown.name, report_of(shown.model or shown.name, caller))
        return {
            "model_info": {},
            **{key: described[key] for key in ("details", "capabilities", "modified_at")},
        }

    return routes


def _openai(name: str, report: route_pb2.Model) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": report.created, "owned_by": "hostler"}


def _ollama(name: str, report: route_pb2.Model) -> dict[str, Any]:
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(min(max(report.created, 0), 2**33), UTC).isoformat(),
        "size": report.size,
        "digest": report.weights,
        "details": _DETAILS,
        "capabilities": list(report.capabilities),
    }
