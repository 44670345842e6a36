"""What the engines share that are known only by OpenAI's API."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import msgspec

from hostler_common.apis import openai
from hostler_common.apis.base import Task
from hostler_common.config.paths import resolve_path
from hostler_common.config.settings import Config
from hostler_common.errors import BackendFailed, Phase, RequestError
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_common.spec.shards import shards
from hostler_mcp.definition import EntryError
from hostler_node.engines.base import Backend, FillVariables
from hostler_node.engines.dialect import LLAMA_SAMPLING, Dialect
from hostler_node.engines.endpoint import HEALTH_BYTES, PROBE_SECONDS
from hostler_node.models.card import ModelCard
from hostler_node.sandbox.sandbox import EngineNeeds
from hostler_node.system.digest import digest

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ServerOptions:
    url: str = ""
    health: str = ""
    api_key: str = field(default="", repr=False)
    upstream_model: str = ""
    native_apis: Sequence[str] = ()


class _Listed(msgspec.Struct):
    id: str = ""
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Listed]


class OpenAiServer(Backend):
    needs_model_name = True
    # Most such servers are built on llama.cpp.
    dialect = Dialect(LLAMA_SAMPLING, takes_dimensions=True, takes_suffix=True)
    callers_mistakes: ClassVar[re.Pattern[bytes]] = re.compile(
        rb'"type": ?"(invalid_request_error|BadRequestError)"|input is not supported'
    )

    @classmethod
    def locate(cls, spec: ModelSpec) -> str:
        """Resolves a path, and leaves a name such as `org/model` for the engine to look up on the hub."""
        typed, folder = spec.weights.model, spec.origin.file.parent
        path = resolve_path(typed, folder)
        is_hub_name = _HUB_NAME.fullmatch(typed) and not typed.lower().endswith((".gguf", ".safetensors"))
        is_on_the_hub = is_hub_name and not (folder / typed.partition("/")[0]).exists()
        return typed if not typed or is_on_the_hub else str(path)

    @classmethod
    def weight_files(cls, path: Path) -> list[Path]:
        """Takes only one format from a folder, as a repository often has the same weights in several."""
        if not path.is_dir():
            return shards(path)
        for pattern in ("model*.safetensors", "*.safetensors", "*model*.bin", "*.pt", "*.gguf", "*.onnx"):
            if files := sorted(path.glob(pattern)):
                return files
        raise ValueError(f"{path} has no .safetensors, .bin or .gguf file; name the folder that holds them")

    @classmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        options = ServerOptions(**spec.options)
        api_key = fill(options.api_key, "api_key").strip()
        if not re.fullmatch(r"[ -~]*", api_key):
            raise EntryError("api_key", "may hold only ASCII, on one line; copy the key again")
        origin = replace(spec.origin, secrets=[*spec.origin.secrets, api_key])
        return replace(spec, options=replace(options, api_key=api_key), origin=origin)

    @classmethod
    def weights_digest(cls, spec: ModelSpec, fingerprints: Mapping[str, list[str]]) -> str:
        """Hashes the weights, or else the model's name.

        Neither the URL nor the command counts, as each host of a replica has its own.
        """
        return digest(fingerprints.get("model") or [spec.engine, spec.options.upstream_model or spec.name])

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        return ModelCard(context=spec.context, serves={Task.COMPLETION: True})

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        return spec.options.upstream_model or spec.name

    def sandbox_needs(self) -> EngineNeeds:
        return replace(self.launch.needs, caches=("huggingface", "torch", "vllm", "sglang", "flashinfer"))

    def own_fault(self, status: int, body: bytes) -> RequestError | None:
        name = self.model_name(self.launch.spec)
        if status == 401:  # relayed, it would tell the client that its own key is wrong
            cause = "refuses the node's key; correct api_key"
        elif status == 404 and _lacks_model(body, name):
            cause = f"has no model named {name}; correct upstream_model"
        else:
            return None
        return BackendFailed(f"{self.program} {cause} in the model's file", phase=Phase.RUNNING)

    async def _ask_for_context(self) -> None:
        """Reads the context from the list of models, where vLLM and SGLang give it."""
        name = self.model_name(self.launch.spec)
        with suppress(RequestError, TimeoutError, ValueError, RecursionError):
            async with asyncio.timeout(PROBE_SECONDS):
                _, listing = await self.endpoints[0].fetch("GET", openai.MODELS, None, HEALTH_BYTES)
            listed = msgspec.json.decode(listing, type=_Listing).data
            self.reported_context = max([0, *(each.max_model_len or 0 for each in listed if each.id == name)])


def _lacks_model(error: bytes, name: str) -> bool:
    """A 404 may be about something else that the request names, such as an earlier response."""
    model = rb"(?i)\bmodel\W{1,4}%s(:latest)?\W.{0,20}not (found|exist)" % re.escape(name.encode())
    return re.search(model, error) is not None
