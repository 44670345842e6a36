"""The engines that this node can run, by the name that a model gives."""

import shutil

from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError
from hostler_node.engines.base import Backend
from hostler_node.engines.built_in import BuiltIn
from hostler_node.engines.command import Command
from hostler_node.engines.external import External
from hostler_node.engines.kobold import KoboldCpp
from hostler_node.engines.llama import LlamaServer
from hostler_node.engines.preset import Preset
from hostler_node.engines.sglang import Sglang
from hostler_node.engines.vllm import Vllm
from hostler_node.models.model import COMMAND, EXTERNAL, KOBOLD, LLAMA, SGLANG, VLLM

ENGINES: dict[str, type[Backend]] = {
    KOBOLD: KoboldCpp,
    LLAMA: LlamaServer,
    VLLM: Vllm,
    SGLANG: Sglang,
    COMMAND: Command,
    EXTERNAL: External,
}


def missing_program(kind: str, path: str | None, config: Config) -> str:
    """Why no model could run on this engine here, if that is so. `path` is the model's own PATH. Blocking."""
    engine = ENGINES[kind]
    if issubclass(engine, Preset) and not path and not shutil.which(engine.program):
        return f"{engine.program} is not on its PATH; install it"
    try:
        if issubclass(engine, BuiltIn):
            engine.find_program(config)
    except ConfigError as error:
        return str(error)
    return ""
