"""Finds an ONNX model's files, and has fastembed load them."""

import json
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from mcp_tool_router._extras import import_extra

# In order of preference.
_WEIGHTS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
_POOLING = "1_Pooling/config.json"
_SETTINGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", _POOLING)
_DEFAULTS = {
    "cuda": False,  # the GPUs are for the LLMs
    "threads": 1,  # each spins while it waits for work, and a question is too small to keep more busy
    "enable_cpu_mem_arena": False,  # or the longest text's memory is never given back
}

_registering = threading.Lock()


def load_encoder(fastembed: ModuleType, model: str, options: dict[str, Any]) -> Any:
    hub = import_extra("huggingface_hub", "onnx")
    # fastembed's own cache is in the temporary folder, which a reboot or a new container empties.
    options = {**_DEFAULTS, "cache_dir": hub.constants.HF_HUB_CACHE, **options}
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.lower() in _listed(fastembed):
            return fastembed.TextEmbedding(model, **options)
        folder = _download(hub, model, options)
    if (weights := _weights_in(folder)) is None:
        raise FileNotFoundError(f"it has none of {', '.join(_WEIGHTS)}")
    name = f"{folder.resolve()}/{weights}"
    with _registering:
        if name.lower() not in _listed(fastembed):
            kinds = fastembed.common.model_description
            pooling = kinds.PoolingType.CLS if _pools_first_token(folder) else kinds.PoolingType.MEAN
            source = kinds.ModelSource(hf=name)
            fastembed.TextEmbedding.add_custom_model(name, pooling, True, source, 0, model_file=weights)
    return fastembed.TextEmbedding(name, specific_model_path=str(folder), **options)


def _listed(fastembed: ModuleType) -> set[str]:
    return {model["model"].lower() for model in fastembed.TextEmbedding.list_supported_models()}


def _download(hub: ModuleType, model: str, options: dict[str, Any]) -> Path:
    """Returns the model's folder, and asks the hub only if it is not in the cache."""
    cache = options["cache_dir"]
    for weights in _WEIGHTS:
        if isinstance(file := hub.try_to_load_from_cache(model, weights, cache_dir=cache), str):
            return Path(file.removesuffix(str(Path(weights))))
    if options.get("local_files_only"):
        raise FileNotFoundError("it has not been downloaded, and local_files_only is set")
    files = hub.list_repo_files(model)
    # The weights come last, so that their presence shows that the rest is there.
    wanted = [file for file in _SETTINGS if file in files] + [file for file in _WEIGHTS if file in files][:1]
    if not wanted or wanted[-1] not in _WEIGHTS:
        raise FileNotFoundError(f"it has none of {', '.join(_WEIGHTS)}")
    paths = [hub.hf_hub_download(model, file, cache_dir=cache) for file in wanted]
    return Path(paths[-1].removesuffix(str(Path(wanted[-1]))))


def _weights_in(folder: Path) -> str | None:
    return next((weights for weights in _WEIGHTS if (folder / weights).is_file()), None)


def _pools_first_token(folder: Path) -> bool:
    file = folder / _POOLING
    return file.is_file() and bool(json.loads(file.read_bytes()).get("pooling_mode_cls_token"))
