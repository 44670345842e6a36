"""What the engines share that are known only by OpenAI's API."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Phase, Refusal
from hostler_node.engines.base import Backend
from hostler_node.engines.dialect import LLAMA_SAMPLING, Dialect
from hostler_node.engines.ollama import ask_for_card
from hostler_node.models.card import Card
from hostler_node.models.model import EngineSpec, Model


class OpenAiServer(Backend):
    streams_usage_unasked = False
    needs_model_name = True
    may_be_ollama = True
    dialect = Dialect(LLAMA_SAMPLING)  # most such servers are built on llama.cpp
    callers_mistakes: ClassVar[re.Pattern[bytes]] = re.compile(
        rb'"type": ?"(invalid_request_error|BadRequestError)"'
    )

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        return spec.server.upstream_model or spec.name

    @classmethod
    def card(cls, model: Model) -> Card:
        """The server may not use the template that we found, so that proves nothing against a request."""
        card = model.card
        return replace(card, takes_tools=card.takes_tools or None, thinks=card.thinks or None)

    def caches(self) -> Sequence[str]:
        """A command often runs one of these engines too."""
        return "huggingface", "torch", "vllm", "sglang", "flashinfer"

    async def _recognise(self) -> None:
        self.ollama_card = await ask_for_card(self.endpoints[0], self.model_name(self.launch.spec))

    @classmethod
    def slots(cls, spec: EngineSpec, config: Config) -> int | None:
        return spec.settings.parallelrequests or None

    def own_fault(self, status: int, body: bytes) -> Refusal | None:
        name = self.model_name(self.launch.spec)
        if status == 401:  # relayed, it would tell the client that its own key is wrong
            cause = "refuses the node's key; correct api_key"
        elif status == 404 and name.encode() in body and re.search(rb"(?i)not found|not exist", body):
            cause = f"has no model named {name}; correct upstream_model"
        else:
            return None
        return BackendFailed(f"{self.program} {cause} in the model's file", phase=Phase.RUNNING)
