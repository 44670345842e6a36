"""The engines that this node can run, by the name that a model gives."""

from hostler_node.engines.base import Backend
from hostler_node.engines.kobold import KoboldCpp
from hostler_node.engines.llama import LlamaServer
from hostler_node.models.model import KOBOLD, LLAMA

ENGINES: dict[str, type[Backend]] = {KOBOLD: KoboldCpp, LLAMA: LlamaServer}
