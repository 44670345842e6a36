"""What llama-server and KoboldCpp share: a section of the YAML, GGUF weights, and hosting tools."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from hostler_common.apis.base import Task
from hostler_common.config.paths import resolve_path
from hostler_common.config.settings import Config, Program
from hostler_common.errors import BackendFailed, ConfigError, Problem
from hostler_common.spec.engine_flags import syntax_of
from hostler_common.spec.flag_reading import unusable_flags
from hostler_common.spec.flags import Flags, Meaning
from hostler_common.spec.gguf import Header, Purpose, header_of
from hostler_common.spec.model_spec import EngineSpec, ModelSpec, is_url
from hostler_common.text import well_formed
from hostler_mcp.definition import EntryError
from hostler_node.engines.base import Backend, FillVariables
from hostler_node.engines.gguf.card import read_card
from hostler_node.engines.gguf.options import GgufOptions, with_options
from hostler_node.engines.gguf.renumbering import renumbered
from hostler_node.engines.launch import Launch
from hostler_node.models.card import ModelCard
from hostler_node.system.digest import digest


class GgufBackend(Backend):
    section: ClassVar[str]  # of the router's YAML
    can_spill = True

    @classmethod
    def find_program(cls, config: Config) -> Path:
        """Returns the path of the engine's program. Raises ConfigError."""
        given = cls.node_options(config).binary_path
        wanted = given or shutil.which(cls.program) or config.file.parent / "bin" / cls.section / cls.program
        if found := shutil.which(os.fspath(wanted)):
            return Path(found).absolute()
        missing = f"{wanted} is not an executable file" if given else f"{cls.program} is not on PATH"
        message = f"{missing}; install {cls.program} and give its path here"
        raise ConfigError([Problem(str(config.file), f"{cls.section}.binary_path", message)])

    @classmethod
    def node_options(cls, config: Config) -> Program:
        options: Program = getattr(config, cls.section)
        return options

    @classmethod
    def all_flags(cls, spec: EngineSpec, config: Config) -> Flags:
        """Returns the model's own flags, and then the node's extra arguments."""
        return Flags([*spec.flags, *cls.node_flags(spec, config)])

    @classmethod
    def node_flags(cls, spec: EngineSpec, config: Config) -> Flags:
        return syntax_of(spec.engine).parse(cls.node_options(config).extra_args)

    @classmethod
    def problems(cls, spec: ModelSpec, config: Config) -> Iterator[Problem]:
        for message in unusable_flags(cls.node_flags(spec, config)):
            yield Problem(str(config.file), f"{cls.section}.extra_args", message)

    @classmethod
    def _card(cls, header: Header | None, spec: EngineSpec, config: Config) -> ModelCard:
        flags = cls.all_flags(spec, config)
        if spec.weights.is_any_kind:
            remedy = "give an embedding model a file of its own"
        else:
            remedy = "set embeddingsmodel in its file"
        return replace(
            read_card(header, spec, flags, config.models.config_dir),
            takes_images=bool(spec.weights.projector or flags.meaning(Meaning.PROJECTOR)),
            remedies={Task.EMBEDDING: remedy},
        )

    @classmethod
    def missing_program(cls, spec: ModelSpec, config: Config) -> Problem | None:
        try:
            cls.find_program(config)
        except ConfigError as error:
            return error.problems[0]
        return None

    @classmethod
    def locate(cls, spec: ModelSpec) -> str:
        model = spec.weights.model
        is_located = not spec.weights.is_any_kind or is_url(model)  # The reader of a `.kcpps` has done it.
        return model if is_located else str(resolve_path(model, spec.origin.file.parent))

    @classmethod
    def prepare(cls, spec: ModelSpec, fill: FillVariables) -> ModelSpec:
        if not isinstance(spec.options, GgufOptions):
            spec = replace(spec, options=GgufOptions())
        header = header_of(spec.weights.model)
        if header and header.purpose in (Purpose.PROJECTOR, Purpose.DRAFT):
            cause = f"{Path(spec.weights.model).name} is {header.purpose.description}"
            raise EntryError("model", f"{cause}; name the model's own file")
        if not _names_an_embedder(spec, header):
            return spec
        weights = replace(spec.weights, model="", embedder=spec.weights.model)
        passthrough = {**spec.options.passthrough, "embeddingsgpu": True}
        return with_options(replace(spec, weights=weights), embeddingsgpu=True, passthrough=passthrough)

    @classmethod
    def weights_digest(cls, spec: ModelSpec, fingerprints: Mapping[str, list[str]]) -> str:
        """Hashes the fingerprints of every file but the draft model, which changes no answer."""
        if spec.weights.is_any_kind and spec.weights.embedder:
            # It counts as a `.kcpps` would name it, so that the two files describe one model.
            fingerprints = {"embedder": fingerprints["model"]}
        parts = [fingerprints.get(name, []) for name in ("model", "embedder", "projector", "adapters")]
        return digest([parts, spec.weights.adapter_scale if spec.weights.adapters else None])

    @classmethod
    def uses_gpu(cls, spec: EngineSpec) -> bool:
        return super().uses_gpu(spec) and spec.options.gpulayers != 0

    def _last_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Returns the extra arguments, overriding a number of layers that would prevent a spill."""
        is_fixed = syntax_of(self.launch.spec.engine).parse(arguments).has("--n-gpu-layers")
        return [*arguments, "--gpu-layers", "-1"] if self.launch.spills and is_fixed else list(arguments)

    async def _fetch_tools_json(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str] = {}
    ) -> tuple[int, bytes]:
        limit = self.launch.config.limits.control_bytes
        status, reply = await self.endpoints[0].fetch(method, path, body, limit, headers)
        return status, well_formed(reply)

    def _decode(self, status: int, body: bytes, kind: Any) -> Any:
        try:
            return msgspec.json.decode(body, type=kind)
        except (ValueError, RecursionError) as error:
            raise self._unexpected(status, body) from error

    def _unexpected(self, status: int, body: bytes) -> BackendFailed:
        return self.endpoints[0].unexpected(status, body)


def device_changes(launch: Launch) -> dict[str, Any]:
    """Returns the options to change, and perhaps `args`, to run the model on the devices it was given."""
    is_split_by_room = launch.is_reserved_in_bytes and len(launch.devices or ()) > 1 and launch.allocations
    keeps_split = not (launch.spills or is_split_by_room)
    changes = (
        {} if launch.devices is None else renumbered(launch.spec, launch.devices, keeps_split=keeps_split)
    )
    if launch.spills:  # The engines fit a model to their devices only where these are unset.
        return changes | {"gpulayers": -1, "tensor_split": None}
    if is_split_by_room:
        whole = sum(allocation.reserved for allocation in launch.allocations)
        changes["tensor_split"] = [round(each.reserved / whole, 4) for each in launch.allocations]
    return changes


def is_told_to_rerank(flags: Flags) -> bool:
    return flags.has("--reranking") or flags.value("--pooling") == "rank"


def _names_an_embedder(spec: ModelSpec, header: Header | None) -> bool:
    """Returns whether `weights.model` is an embedder or a reranker.

    A file that says which it means is overruled only where generating could never have worked.
    """
    if spec.weights.embedder or header is None or header.purpose not in (Purpose.EMBEDDING, Purpose.RERANK):
        return False
    is_told = spec.flags.has("--embeddings") or is_told_to_rerank(spec.flags)
    return spec.weights.is_any_kind or (header.is_encoder and not is_told)
