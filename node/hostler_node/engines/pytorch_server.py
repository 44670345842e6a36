"""What vLLM and SGLang share: weights as a folder, tensor parallelism, and a cache that fills its room."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hostler_common.config.settings import Config
from hostler_common.errors import Problem
from hostler_common.sizes import GB
from hostler_common.spec.model_spec import EngineSpec, ModelSpec
from hostler_node.engines.dialect import COMMON_SAMPLING, Dialect
from hostler_node.engines.estimate import UNREAD_WEIGHTS_FACTOR, Estimate
from hostler_node.engines.openai_server import OpenAiServer
from hostler_node.models.arguments import flag_value
from hostler_node.models.card import ModelCard
from hostler_node.models.model import EngineModel
from hostler_node.models.programs import program_fault

RUNTIME_BYTES = 2 * GB  # on each GPU: PyTorch, activations and captured graphs
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Its workers would otherwise listen for one another on the host's outward address.
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


class PyTorchServer(OpenAiServer):
    fills_its_reservation = True
    dialect = Dialect(
        COMMON_SAMPLING | {"frequency_penalty": "frequency_penalty", "repeat_penalty": "repetition_penalty"},
        raw_format="response_format",
    )

    @classmethod
    def card(cls, spec: EngineSpec, config: Config) -> ModelCard:
        """Offers tools and thinking only with a parser, as they otherwise come as plain text."""
        takes_tools, thinks = (
            bool(flag_value(spec.args, flag)) or None for flag in ("--tool-call-parser", "--reasoning-parser")
        )
        return replace(super().card(spec, config), takes_tools=takes_tools, thinks=thinks)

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
        """Counts the weights, and a cache for one whole context, without which neither engine starts."""
        spec, shape = model.backend, _shape(Path(model.backend.weights.model))
        heads = shape.get("num_attention_heads", 0)
        if not model.size:
            return Estimate(attention_heads=heads)
        width = shape.get("head_dim") or shape.get("hidden_size", 0) // max(heads, 1)
        values = shape.get("kv_lora_rank") or 2 * shape.get("num_key_value_heads", heads) * width
        context = spec.context or shape.get("max_position_embeddings", 0)
        cache = context * shape.get("num_hidden_layers", 0) * values * 2
        return Estimate(int(model.size * UNREAD_WEIGHTS_FACTOR) + cache + RUNTIME_BYTES, RUNTIME_BYTES, heads)

    def _flags(self, values: dict[str, object]) -> list[str]:
        """Returns the flags that have a value. The model's own arguments come last, and so win."""
        pairs = [str(part) for flag, value in values.items() if value for part in (flag, value)]
        return [*pairs, *self.launch.spec.args]

    def _environment(self, defaults: dict[str, str]) -> dict[str, str]:
        """Returns the engine's variables. The model's own win, except over those that turn telemetry off."""
        return ON_LOOPBACK | defaults | dict(self.launch.spec.env) | NO_TELEMETRY

    def _share(self) -> float:
        """Returns the model's share of each card, for when the card's size is unknown."""
        gpus = self.launch.spec.placement.gpus
        return 1 if gpus == "auto" else min(gpus, 1)


def fraction(value: float) -> str:
    """Formats a share, rounded down so that it never exceeds the reservation. It is "" for no GPU."""
    return f"{max(int(value * 1000 + 1e-6), 1) / 1000:g}" if value else ""


def _shape(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        if folder.is_absolute():
            document = json.loads((folder / "config.json").read_bytes())
            merged = document | (document.get("text_config") or {})
            return {
                key: value for key, value in merged.items() if isinstance(value, int) and 0 < value < 2**31
            }
    return {}
