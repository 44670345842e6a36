"""`hostler init` and `hostler keys`: first files for a new router. Nothing here overwrites a file."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hostler_common.credentials import new_key
from hostler_node.models.gguf import declares_pooling

# The first program that names a device wins. Each pattern captures an index.
_GPU_LISTS = (
    (["nvidia-smi", "--list-gpus"], r"^GPU (\d+):"),
    (["rocm-smi", "--showid"], r"^GPU\[(\d+)\]"),
    (["llama-server", "--list-devices"], r"^\s*(?:CUDA|ROCm|Vulkan)(\d+):"),
)
_SHARD = re.compile(r"-(\d{5})-of-\d{5}$")

_CONFIG = """\
# Hostler. This file holds keys, so keep it private. Relative paths start here.

server:
  bind: "127.0.0.1:8080"  # 0.0.0.0:8080 admits the private networks in allowed_cidrs

auth:
  inference_keys: ["{inference}"]  # for OpenAI and Anthropic clients
  admin_keys: ["{admin}"]  # for /ui and the hostler command; `hostler key add` makes a colleague's

models:
  config_dir: "./kcpps"  # each NAME.kcpps is a model, and each NAME.mcp.json a set of tools

backend:
  mode: "{mode}"  # llama_sdcpp runs llama-server, and kobold runs koboldcpp
  gpus: {gpus}  # devices to hand out; with none, the machine runs one model at a time

# llama:
#   binary_path: "/opt/llama.cpp/llama-server"  # if it is not on PATH

mcp:
  enabled: true
  host: "node"  # Hostler runs the MCP servers, so tools need no GPU and outlive model swaps

# ranking:
#   embedding_model: "sentence-transformers/all-MiniLM-L6-v2"  # needs the semantic extra

# For several hosts, make this one the master, with a server.bind that the others can reach.
# On each other host set role to node, master to this host's name, and the same token.
cluster:
  role: "standalone"
  token: "{cluster}"
"""


def find_gpus() -> list[int]:
    for command, pattern in _GPU_LISTS:
        try:
            output = subprocess.run(command, capture_output=True, errors="replace", timeout=30).stdout
        except (OSError, subprocess.TimeoutExpired):
            continue
        if indexes := re.findall(pattern, output, re.MULTILINE):
            return sorted(set(map(int, indexes)))
    return []


def write_config(file: Path) -> str:
    only_kobold = shutil.which("koboldcpp") and not shutil.which("llama-server")
    text = _CONFIG.format(
        mode="kobold" if only_kobold else "llama_sdcpp",
        gpus=find_gpus(),
        **{role: new_key(role) for role in ("inference", "admin", "cluster")},
    )
    return _create(file, text)


def write_key(file: Path) -> str:
    return _create(file, new_key(re.sub(r"[^a-z]", "", file.stem.lower()) or "key") + "\n")


def write_models(config_dir: Path, weights_dir: Path | None) -> Iterator[str]:
    config_dir.mkdir(parents=True, exist_ok=True)
    if weights_dir is None:
        return
    found = sorted(file for file in weights_dir.absolute().rglob("*") if _is_first_gguf(file))
    projectors = [file for file in found if "mmproj" in file.name.lower()]
    models = [file for file in found if file not in projectors]
    names = Counter(map(_name, models))
    for file in models:
        settings: dict[str, Any] = {"model_param": str(file), "contextsize": 8192, "gpulayers": -1}
        beside = [other for other in found if other.parent == file.parent and other != file]
        if declares_pooling(file):
            settings = {"embeddingsmodel": str(file)}
        elif len(beside) == 1 and beside[0] in projectors:
            settings["mmproj"] = str(beside[0])
            projectors.remove(beside[0])
        name = _name(file) if names[_name(file)] == 1 else f"{file.parent.name}-{_name(file)}"
        text = json.dumps({**settings, "mcp_enabled": True, "mcp_servers": []}, indent=2) + "\n"
        yield _create(config_dir / f"{name}.kcpps", text)
    for projector in projectors:
        yield f"left out {projector}: name it as mmproj in the .kcpps of its model"
    if not found:
        yield f"found no GGUF file in {weights_dir}"


def _is_first_gguf(file: Path) -> bool:
    shard = _SHARD.search(file.stem)
    is_gguf = file.suffix.lower() == ".gguf" and not file.name.startswith(".") and file.is_file()
    return is_gguf and (shard is None or int(shard[1]) == 1)


def _name(file: Path) -> str:
    return _SHARD.sub("", file.stem)


def _create(file: Path, text: str) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return f"kept {file}, which exists"
    with open(descriptor, "w", encoding="utf-8") as handle:
        handle.write(text)
    return f"wrote {file}"
