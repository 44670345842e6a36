"""A server that the user runs or names, which may have any API, and may be a real Ollama."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from hostler_common.apis import anthropic, infill, koboldai, ollama, responses
from hostler_common.apis.base import Api
from hostler_common.errors import RequestError
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.flags import Flags
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.engines.base import Backend
from hostler_node.engines.dialect import CONTINUE_FINAL_MESSAGE, OLLAMA
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS, Endpoint
from hostler_node.engines.openai_server import OpenAiServer
from hostler_node.engines.prompt_caches import SaltedCache, SingleOwnerCache
from hostler_node.engines.slots import ask_for_slots
from hostler_node.models.card import ModelCard

_NATIVE_APIS = {"messages": anthropic.API, "responses": responses.API}


class _Loaded(msgspec.Struct):
    name: str
    context_length: int = 0


class _Running(msgspec.Struct):
    models: list[_Loaded]


class _Details(msgspec.Struct):
    family: str = ""
    format: str = ""
    parameter_size: str = ""
    quantization_level: str = ""


class _Shown(msgspec.Struct):
    details: _Details = msgspec.field(default_factory=_Details)
    model_info: dict[str, Any] | None = None
    template: str = ""
    capabilities: list[str] | None = None


class UnknownServer(OpenAiServer):
    """A server whose routes only a request can show.

    Having a route for Messages or Responses does not mean serving it whole. So those are translated to
    chat, unless the model's file vouches for them.
    """

    apis: Collection[Api] = (*Backend.apis, koboldai.API, infill.API)
    possible_apis = (ollama.API,)

    @classmethod
    def native_apis(cls, spec: EngineSpec) -> Collection[Api]:
        return [_NATIVE_APIS[name] for name in spec.options.native_apis]

    @property
    def reported_slots(self) -> int | None:
        """A number in the model's file stands, as the server may have other users."""
        return self.launch.spec.slots or super().reported_slots

    def without_admin_fields(self, body: bytes) -> bytes:
        return ollama.without_keep_alive(body) if ollama.API in self.apis else body

    async def context_to_cut_at(self) -> int:
        """Asks Ollama, which chooses the context as it loads the model."""
        name = self.model_name(self.launch.spec)
        if not (context := await self._ollamas_context(name)):
            load = msgspec.json.encode({"model": name})
            await self.endpoints[0].fetch("POST", ollama.GENERATE.path, load, HEALTH_BYTES)
        return context or await self._ollamas_context(name)

    async def _ollamas_context(self, name: str) -> int:
        _, body = await self.endpoints[0].fetch("GET", ollama.LOADED, None, HEALTH_BYTES)
        with suppress(ValueError, RecursionError):
            for each in msgspec.json.decode(body, type=_Running).models:
                if each.name.lower() in (name.lower(), f"{name.lower()}:latest"):
                    return each.context_length
        return 0

    async def _recognise(self) -> None:
        """Finds out whether the server is a real Ollama, a llama-server, or one like vLLM."""
        self.reported_card = await _ask_ollama(self.endpoints[0], self.model_name(self.launch.spec))
        if self.reported_card is not None:
            self.apis, self.dialect = (*self.apis, ollama.API), OLLAMA
            return
        spec = self.launch.spec
        flags = Flags([*LLAMA_CPP.from_variables(spec.env), *LLAMA_CPP.parse(spec.args)])
        self.adopt_slots(await ask_for_slots(self.endpoints[0], flags))
        if self.slot_layout is not None:
            self.prompt_cache = SingleOwnerCache(spec.name)
            return
        await self._ask_for_context()
        if self.reported_context:
            self.dialect = replace(self.dialect, prefill=CONTINUE_FINAL_MESSAGE, takes_dimensions=False)
            self.prompt_cache = SaltedCache()


async def _ask_ollama(endpoint: Endpoint, name: str) -> ModelCard | None:
    """Returns the model's card if the server is a real Ollama.

    KoboldCpp and SGLang copy some of Ollama's routes, but not its greeting.
    """
    card = None
    with suppress(RequestError, TimeoutError, ValueError, RecursionError):
        async with asyncio.timeout(PROBE_SECONDS):
            if await endpoint.fetch("GET", "/", None, HEALTH_BYTES) != (200, ollama.GREETING.encode()):
                return None
            card = ModelCard()  # it may not have the model yet
            _, body = await endpoint.fetch(
                "POST", ollama.SHOW, msgspec.json.encode({"model": name}), HEALTH_BYTES
            )
        shown = msgspec.json.decode(body, type=_Shown)
        card = ModelCard(
            family=shown.details.family[:100],
            format=shown.details.format[:100],
            takes_images="vision" in shown.capabilities if shown.capabilities else None,
            thinks="thinking" in shown.capabilities if shown.capabilities else None,
            parameter_size=shown.details.parameter_size[:100],
            quantization=shown.details.quantization_level[:100],
            info=shown.model_info or {},
            template=shown.template,
            capabilities=tuple(each[:100] for each in (shown.capabilities or [])[:20]),
        )
    return card
