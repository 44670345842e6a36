"""The folder of one owner's process of one server. Nothing that it writes by default is shared. It blocks."""

import os
from pathlib import Path

_VARIABLES = {
    "XDG_CACHE_HOME": "cache",
    "XDG_DATA_HOME": "data",
    "XDG_STATE_HOME": "state",
    "NPM_CONFIG_CACHE": "cache/npm",
    "npm_config_cache": "cache/npm",
    "UV_CACHE_DIR": "cache/uv",
    "HF_HOME": "cache/huggingface",
    "MCP_REMOTE_CONFIG_DIR": "data/mcp-remote",
}


def files_in(folder: Path) -> Path:
    """Returns what `${personFolder}` stands for."""
    return folder / "files"


def prepare(folder: Path) -> dict[str, str]:
    """Makes the folder, and returns the variables that lead caches and data to it. Raises OSError."""
    for each in (folder.parents[1], folder.parent, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    for name in ("files", "cache", "data", "state"):
        os.makedirs(folder / name, exist_ok=True)
    return {variable: str(folder / name) for variable, name in _VARIABLES.items()}
