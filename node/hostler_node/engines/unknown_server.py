"""A server that the user runs or names, which may have any API, and may be a real Ollama."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec

from hostler_common.apis import koboldai, ollama
from hostler_common.apis.base import Api
from hostler_common.errors import RequestError
from hostler_common.spec.engine_flags import LLAMA_CPP
from hostler_common.spec.flags import Flags
from hostler_node.engines.base import Backend
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS, Endpoint
from hostler_node.engines.openai_server import OpenAiServer
from hostler_node.engines.slots import ask_for_slots
from hostler_node.models.card import ModelCard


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
    """A server whose routes only a request can show, so every API is passed on, except Ollama's."""

    apis: Collection[Api] = (*Backend.apis, koboldai.API)
    possible_apis = (ollama.API,)

    @property
    def reported_slots(self) -> int | None:
        """A number in the model's file stands, as the server may have other users."""
        return self.launch.spec.slots or super().reported_slots

    def without_admin_fields(self, body: bytes) -> bytes:
        return ollama.without_keep_alive(body) if ollama.API in self.apis else body

    async def _recognise(self) -> None:
        """Adds Ollama's API to those that are passed on, if the server is a real Ollama."""
        self.reported_card = await _ask_ollama(self.endpoints[0], self.model_name(self.launch.spec))
        if self.reported_card is not None:
            self.apis = (*self.apis, ollama.API)
        else:
            spec = self.launch.spec
            flags = Flags([*LLAMA_CPP.from_variables(spec.env), *LLAMA_CPP.parse(spec.args)])
            self.slot_layout = await ask_for_slots(self.endpoints[0], flags)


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
            parameter_size=shown.details.parameter_size[:100],
            quantization=shown.details.quantization_level[:100],
            info=shown.model_info or {},
            template=shown.template,
            capabilities=tuple(each[:100] for each in (shown.capabilities or [])[:20]),
        )
    return card
