"""The engines that this node can run, by the name that a model gives."""

from hostler_node.engines.base import Backend
from hostler_node.engines.command import Command
from hostler_node.engines.external import External
from hostler_node.engines.kobold import KoboldCpp
from hostler_node.engines.llama import LlamaServer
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
