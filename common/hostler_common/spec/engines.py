"""The engines that a model can name, and what a master must know of each to check a declaration.

A node runs an engine with the module of its name in `hostler_node.engines`.
"""

from dataclasses import dataclass

from hostler_common.spec.hub import Layout
from hostler_common.text import fold_key


@dataclass(frozen=True)
class EngineInfo:
    name: str
    layout: Layout
    spellings: tuple[str, ...] = ()  # These are other names that people write for it.
    keys: tuple[str, ...] = ()  # These keys of a model's document are for this engine alone.
    reserved_env: tuple[str, ...] = ()  # Hostler sets these variables, so a model may not.
    caches: tuple[str, ...] = ()  # Its folders in the user's cache, which tool servers may not write.
    cache_variable: str = ""  # It moves the engine's cache.
    mode: str = ""  # tensors-router's name for it, if it has one.

    @property
    def backend_mode(self) -> str:
        """The engine's name in `backend.mode`, in a `.kcpps`, in listings and in stored identities."""
        return self.mode or self.name


_SERVER_KEYS = ("health", "api_key", "upstream_model", "native_apis")
_GGUF_KEY_VARIABLES = ("LLAMA_API_KEY", "KCPP_PASSWORD")
_ALL = (
    EngineInfo(
        "llama.cpp",
        Layout.GGUF,
        ("llamacpp", "llama", "llamaserver", "llamasdcpp"),
        reserved_env=_GGUF_KEY_VARIABLES,
        caches=("llama.cpp",),
        cache_variable="LLAMA_CACHE",
        mode="llama_sdcpp",
    ),
    EngineInfo(
        "koboldcpp", Layout.GGUF, ("kobold", "kobold.cpp"), reserved_env=_GGUF_KEY_VARIABLES, mode="kobold"
    ),
    EngineInfo(
        "vllm", Layout.FOLDER, keys=("sleep",), reserved_env=("VLLM_API_KEY",), caches=("vllm", "flashinfer")
    ),
    EngineInfo("sglang", Layout.FOLDER, keys=("sleep",), caches=("sglang", "flashinfer")),
    EngineInfo("command", Layout.EITHER, keys=("command", *_SERVER_KEYS)),
    EngineInfo("external", Layout.EITHER, keys=("url", *_SERVER_KEYS)),
)
ENGINE_INFO = {engine.name: engine for engine in _ALL}
CACHE_FOLDERS = ("huggingface", *sorted({cache for engine in _ALL for cache in engine.caches}))
CACHE_VARIABLES = ("HF_HOME", *(engine.cache_variable for engine in _ALL if engine.cache_variable))
SET_BY_HOSTLER = "Hostler sets this for each backend; remove it"


def find_engine(typed: str) -> EngineInfo | None:
    """Finds an engine by any spelling of its name."""
    folded = fold_key(typed)
    return next((each for each in _ALL if folded in (fold_key(each.name), *each.spellings)), None)
