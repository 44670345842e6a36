"""llama.cpp, run as llama-server."""

from hostler_node.engines.llama_cpp.backend import LlamaServer

ENGINE = LlamaServer
