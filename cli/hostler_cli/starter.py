"""`hostler init` and `hostler keys`: first files for a new router. Nothing here overwrites a file."""

import os
import re
import shutil
from pathlib import Path

from hostler_common.config import Config
from hostler_common.credentials import new_key
from hostler_common.paths import ON_WINDOWS

# For GPUs that cannot be measured. Each pattern captures an index.
_GPU_LISTS = ((["nvidia-smi", "--list-gpus"], r"^GPU (\d+):"), (["rocm-smi", "--showid"], r"^GPU\[(\d+)\]"))

_CONFIG = """\
# Hostler. This file holds keys, so keep it private. Relative paths start here.

server:
  bind: "127.0.0.1:8080"  # 0.0.0.0:8080 admits the private networks in allowed_cidrs

auth:
  inference_keys: ["{inference}"]  # for OpenAI and Anthropic clients
  admin_keys: ["{admin}"]  # for /ui and the hostler command; `hostler key add` makes a colleague's

models:
  config_dir: "./kcpps"  # NAME.kcpps or NAME.model.yaml is a model, and NAME.mcp.json a set of tools

backend:
  mode: "{mode}"  # llama_sdcpp runs llama-server, and kobold runs koboldcpp
  gpus: {gpus}  # devices to hand out; with none, the machine is one device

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


def find_gpus(file: Path) -> list[int]:
    """Those that this process was given, so that a node started the same way can hand them all out."""
    from hostler_node.engines.hardware import find_devices
    from hostler_node.system.processes import output_of

    config = Config.model_validate({"file": file}, context={"base": file.parent, "windows": ON_WINDOWS})
    devices = find_devices(config)
    cards = devices.visible_cards if devices.are_gpus else []
    for command, pattern in _GPU_LISTS:
        cards = cards or sorted(set(re.findall(pattern, output_of(command, config), re.MULTILINE)), key=int)
    if cards and (inherited := devices.visibility.inherited_cards()) is not None:
        cards = inherited
    return list(map(int, cards)) if all(map(str.isdecimal, cards)) else list(range(len(cards)))


def write_config(file: Path) -> str:
    only_kobold = shutil.which("koboldcpp") and not shutil.which("llama-server")
    text = _CONFIG.format(
        mode="kobold" if only_kobold else "llama_sdcpp",
        gpus=find_gpus(file.absolute()),
        **{role: new_key(role) for role in ("inference", "admin", "cluster")},
    )
    return create_file(file, text)


def write_key(file: Path) -> str:
    return create_file(file, new_key(re.sub(r"[^a-z]", "", file.stem.lower()) or "key") + "\n")


def create_file(file: Path, text: str) -> str:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return f"kept {file}, which exists"
    with open(descriptor, "w", encoding="utf-8") as handle:
        handle.write(text)
    return f"wrote {file}"
