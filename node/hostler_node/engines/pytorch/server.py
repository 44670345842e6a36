"""Starts vLLM or SGLang: their flags, their variables, and the memory that they are told to take."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml

from hostler_common.config.paths import resolve_path
from hostler_common.config.settings import Config
from hostler_common.config.yaml_file import MAX_FILE_BYTES
from hostler_common.errors import ConfigError, Problem
from hostler_common.sizes import GB
from hostler_common.spec.engine_flags import syntax_of
from hostler_common.spec.flags import Flag, Flags, Meaning
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_node.engines.dialect import COMMON_SAMPLING, CONTINUE_FINAL_MESSAGE, Dialect
from hostler_node.engines.endpoint import HEALTH_BYTES
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.launch import Allocation, Launch
from hostler_node.engines.openai_server import OpenAiServer
from hostler_node.engines.prompt_caches import SaltedCache
from hostler_node.engines.pytorch.folder import read_config, tasks_of
from hostler_node.engines.pytorch.memory import cache_bytes, is_whole_on_each_gpu, number
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.models.programs import program_fault

RUNTIME_BYTES = 2 * GB  # on each GPU: PyTorch, activations and captured graphs
CPU_RUNTIME_BYTES = 3 * GB  # In RAM, its other processes count too.
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Its workers would otherwise listen for one another on the host's outward address.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
# What is left of 16-bit weights that the engine quantizes itself. The embeddings stay as they are.
_QUANTIZED_AT_LOAD = {"fp8": 0.55, "bitsandbytes": 0.35}


class Parts(NamedTuple):
    """The bytes that a model needs, apart from the engine's own."""

    weights: int
    cache: int  # for one whole context, without which neither engine starts


class PyTorchServer(OpenAiServer):
    fills_its_reservation = True
    reports_running_usage = True
    dialect = Dialect(
        COMMON_SAMPLING | {"frequency_penalty": "frequency_penalty", "repeat_penalty": "repetition_penalty"},
        raw_format="response_format",
        is_timed_by_streaming=True,
        prefill=CONTINUE_FINAL_MESSAGE,
    )

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self.prompt_cache = SaltedCache()

    @classmethod
    def config_flags(cls, spec: ModelSpec) -> tuple[Flag, ...]:
        if not (named := spec.flags.meaning(Meaning.CONFIG)):
            return ()
        syntax = syntax_of(spec.engine)
        try:
            settings = read_config_file(named[0], spec.origin.file.parent)
        except OSError as error:
            cause = f"cannot read {error.filename} ({error.strerror}); correct the path"
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            cause = f"{named[0].value} must hold `flag: value` lines of YAML"
        else:
            return tuple(
                syntax.named(f"--{key}", value if isinstance(value, str) else json.dumps(value, default=str))
                for key, value in settings.items()
                if value is not False and value is not None
            )
        raise ConfigError([spec.origin.problem("args", f"--config: {cause}")])

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Offers tools and thinking only with a parser, as they otherwise come as plain text."""
        flags, shape = spec.flags, read_config(spec.weights.model)
        return ModelCard(
            family=str(shape.get("model_type", ""))[:100],
            format="gguf" if spec.weights.model.lower().endswith(".gguf") else "safetensors",
            trained_context=(trained := number(shape, "max_position_embeddings")),
            context=max(spec.context or trained, 0),
            takes_tools=bool(flags.value("--tool-call-parser")) or None,
            thinks=bool(flags.value("--reasoning-parser")) or None,
            serves=tasks_of(spec.weights.model, shape, flags),
        )

    @classmethod
    def model_name(cls, spec: EngineSpec) -> str:
        return re.sub(r"^-|:", "_", spec.name)  # one would be read as a flag, and SGLang refuses the other

    @classmethod
    def missing_program(cls, spec: ModelSpec, config: Config) -> Problem | None:
        path = spec.env.get("PATH")
        if "$" not in (path or "") and program_fault(cls.program, None, path, config.models.config_dir):
            return spec.origin.problem(
                "engine", f"{cls.program} is not on PATH; install it, or set PATH under env"
            )
        return None

    @classmethod
    def estimate(cls, model: EngineModel, config: Config, *, on_gpu: bool) -> Estimate:
        spec = model.backend
        shape = read_config(spec.weights.model)
        heads = number(shape, "num_attention_heads")
        if not model.size:
            return Estimate(attention_heads=heads)
        weights, cache = cls.parts(spec, config)
        if on_gpu:
            weights -= min(int(_decimal(spec.flags.value("--cpu-offload-gb")) * GB), weights)
        runtime = RUNTIME_BYTES if on_gpu else CPU_RUNTIME_BYTES
        per_device = runtime + (cache if is_whole_on_each_gpu(shape) else 0)
        return Estimate((weights + cache) * _copies(spec.flags) + runtime, per_device, heads)

    @classmethod
    def parts(cls, spec: EngineSpec, config: Config) -> Parts:
        """It blocks."""
        flags, shape = spec.flags, read_config(spec.weights.model)
        locations = filter(None, (spec.weights.model, _draft_model(flags)))
        size = sum(cls._size_of(location, config.models.config_dir) for location in locations)
        # With -1, the engine shortens the context until it fits.
        longest = number(shape, "max_position_embeddings")
        context = spec.context if spec.context > 0 else min(longest, 4096) if spec.context else longest
        bytes_per_value = 1 if "8" in flags.value("--kv-cache-dtype") else 2
        bytes_per_value = 4 if flags.value("--dtype") in ("float", "float32") else bytes_per_value
        context = max(context, flags.number("--max-total-tokens") or 0)
        cache = flags.number("--kv-cache-memory-bytes") or cache_bytes(shape, context, bytes_per_value)
        shrinks = (
            1 if "quantization_config" in shape else _QUANTIZED_AT_LOAD.get(flags.value("--quantization"), 1)
        )
        return Parts(int(size * shrinks * UNREAD_WEIGHTS_FACTOR), cache)

    @classmethod
    def _size_of(cls, location: str, folder: Path) -> int:
        with suppress(OSError, ValueError):  # The engine may have yet to fetch it.
            return sum(file.stat().st_size for file in cls.weight_files(resolve_path(location, folder)))
        return 0

    async def _control(self, method: str, path: str) -> bytes:
        """Calls one of the engine's routes for sleep, and returns its reply. Raises RequestError."""
        endpoint = self.endpoints[0]
        status, reply = await endpoint.fetch(method, path, b"{}" if method == "POST" else None, HEALTH_BYTES)
        if status != 200:
            raise endpoint.unexpected(status, reply)
        return reply

    def _allocations(self) -> list[Allocation]:
        """Returns its part of each card that it uses. Without `backend.gpus`, it may be shown more cards."""
        allocations, used = list(self.launch.allocations), self.launch.spec.placement.devices
        if not 0 < used < len(allocations) or self.launch.spec.placement.share:
            return allocations
        return [
            replace(each, reserved=each.reserved * len(allocations) // used) for each in allocations[:used]
        ]

    def _tensor_parallel_size(self) -> int | None:
        """Returns None if the model's own flags say how it is divided."""
        return None if self.launch.spec.flags.meaning(Meaning.PARALLELISM) else self.launch.card_count

    def _flags(self, values: dict[str, object]) -> list[str]:
        """Returns the flags that have a value, and then the model's own arguments."""
        pairs = [str(part) for flag, value in values.items() if value for part in (flag, value)]
        return [*pairs, *self.launch.spec.args]

    def _environment(self, defaults: dict[str, str]) -> dict[str, str]:
        """Returns the engine's variables. The model's own win, except over those that turn telemetry off."""
        return ON_LOOPBACK | defaults | dict(self.launch.spec.env) | NO_TELEMETRY

    def _share(self) -> float:
        """Returns the model's share of each card, for when the card's size is unknown."""
        gpus = self.launch.spec.placement.gpus
        return 1 if gpus == "auto" else min(gpus, 1)


def read_config_file(flag: Flag, folder: Path) -> dict[str, object]:
    """Raises OSError, or another error if the file is no YAML mapping. It blocks."""
    file = resolve_path(flag.value, folder)
    if file.stat().st_size > MAX_FILE_BYTES or not file.is_file():
        raise OSError(0, "Not a small regular file", str(file))
    return {**(yaml.safe_load(file.read_bytes()) or {})}


def fraction(value: float) -> str:
    """Formats a share, rounded down so that it never exceeds the reservation. It is "" for no GPU."""
    return f"{max(int(value * 1000 + 1e-6), 1) / 1000:g}" if value else ""


def _copies(flags: Flags) -> int:
    """Returns how many whole copies data parallelism makes, unless it divides the experts instead."""
    if flags.has("--enable-expert-parallel", "--enable-dp-attention"):
        return 1
    return max(flags.number("--data-parallel-size") or flags.number("--dp-size") or 1, 1)


def _draft_model(flags: Flags) -> str:
    with suppress(ValueError, TypeError, LookupError, RecursionError):
        return str(json.loads(flags.value("--speculative-config"))["model"] or "")
    names = ("--speculative-config.model", "--spec-model", "--speculative-draft-model-path")
    return next(filter(None, map(flags.value, names)), "")


def _decimal(text: str) -> float:
    return float(text) if re.fullmatch(r"\d{1,6}(\.\d+)?", text) else 0
