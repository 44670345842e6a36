"""The routes by which Ollama's clients learn what is served. They load nothing."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header
from pydantic import BaseModel

from hostler_common.apis import ollama
from hostler_common.config.settings import Limits
from hostler_common.errors import BadRequest, RequestError
from hostler_common.rpc import route_pb2
from hostler_master.fleet.replicas import Replica
from hostler_master.http.fastapi_bridge import CallerOf, RecordOf
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.node_request import ask
from hostler_master.status.cluster_status import ClusterStatus, Served

VERSION = "0.24.0"  # of the Ollama whose API we serve, as clients turn features on by it
DESCRIBE_SECONDS = 2

_NEVER = 2**33  # in the year 2242, which the ollama command shows as "Forever"


class Shown(BaseModel):
    model: str = ""
    name: str = ""


class _Description(msgspec.Struct):
    model_info: dict[str, Any] = {}
    template: str = ""


@dataclass
class OllamaDiscovery:
    limits: Limits
    status: ClusterStatus
    aliases: Aliases
    ledger_cache: LedgerCache

    def routes(self) -> APIRouter:
        routes = APIRouter(tags=["discovery"])
        routes.get(ollama.VERSION)(self.version)
        routes.get(ollama.TAGS)(self.tags)
        routes.get(ollama.LOADED)(self.loaded)
        routes.post(ollama.SHOW)(self.show)
        return routes

    async def version(self) -> dict[str, Any]:
        return {"version": VERSION}

    async def tags(self, caller: CallerOf) -> dict[str, Any]:
        await self.ledger_cache.caught_up()
        return {"models": [self._listed(*each) for each in self.status.callable_names(caller).items()]}

    async def loaded(self, caller: CallerOf) -> dict[str, Any]:
        return {
            "models": [
                {**self._listed(name, model), **_residence(model.loaded, time.time())}
                for name, model in self.status.served(caller).items()
                if model.loaded
            ]
        }

    async def show(
        self,
        shown: Shown,
        caller: CallerOf,
        record: RecordOf,
        user_agent: Annotated[str, Header(include_in_schema=False)] = "",
    ) -> dict[str, Any]:
        if not (name := shown.model or shown.name):
            raise BadRequest('name a model: "model" in the body')
        model = self.status.callable_as(name, caller)
        listed, context = self._listed(name, model), model.report.card.context
        description, capabilities = await self._describe(model, record.request_id), listed["capabilities"]
        if user_agent.startswith("ollama/") and "completion" in capabilities:
            # `ollama run` never chats with a model that can embed.
            capabilities = [each for each in capabilities if each != "embedding"]
        return {
            "modelfile": "",
            "parameters": f"num_ctx {context}" if context else "",
            "template": description.template,
            "details": listed["details"],
            "model_info": description.model_info,
            "tensors": [],
            "capabilities": capabilities,
            "modified_at": listed["modified_at"],
        }

    async def _describe(self, model: Served, request_id: str) -> _Description:
        """Asks a node for a model's header, and returns an empty one if the node is silent."""
        request = route_pb2.Request(describe=route_pb2.Describe(), request_id=request_id)
        with suppress(RequestError, TimeoutError, ValueError, RecursionError):
            async with asyncio.timeout(DESCRIBE_SECONDS):
                body = await ask(model.described_by, request, self.limits.control_bytes)
            return msgspec.json.decode(body, type=_Description)
        return _Description()

    def _listed(self, name: str, model: Served) -> dict[str, Any]:
        report, card = model.report, model.report.card
        return {
            "name": name,
            "model": self.aliases.tagged(name),
            "modified_at": _timestamp(report.created),
            "size": report.size,
            "digest": report.weights,
            "details": {
                "parent_model": "",
                "format": card.format or "gguf",
                "family": card.family,
                "families": [card.family] if card.family else [],
                "parameter_size": card.parameter_size,
                "quantization_level": card.quantization,
            },
            "capabilities": list(card.capabilities or report.capabilities),
        }


def _residence(loaded: list[Replica], now: float) -> dict[str, Any]:
    """Returns the memory of one replica, and the time when the last is unloaded."""
    report = loaded[0].report
    size = max(report.memory, report.size)
    seconds_left = max(each.node.heartbeat.seconds_left.get(each.report.local_id, inf) for each in loaded)
    return {
        "size": size,
        "size_vram": min(report.bytes_on_gpus, size),
        "expires_at": _timestamp(now + seconds_left),
        "context_length": report.card.context,
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(max(seconds, 0) if seconds < _NEVER else _NEVER, UTC).isoformat()
