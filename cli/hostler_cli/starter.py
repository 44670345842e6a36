"""The first files of a new router, for `init`, `join` and `keys`. Nothing here overwrites a file."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hostler_cli.invitation import networks_to_admit
from hostler_common.config.credentials import new_key
from hostler_common.config.paths import ON_WINDOWS
from hostler_common.config.settings import Config

# For GPUs that cannot be measured. Each pattern captures an index.
_GPU_LISTS = ((["nvidia-smi", "--list-gpus"], r"^GPU (\d+):"), (["rocm-smi", "--showid"], r"^GPU\[(\d+)\]"))

_HEADER = "# Hostler. This file holds keys, so keep it private. Relative paths start here.\n\n"

_ON_LOOPBACK = """\
server:
  bind: "127.0.0.1:8080"  # 0.0.0.0:8080 admits the private networks in allowed_cidrs
  # tls: {private_ca: "./tls"}  # turn this on with 0.0.0.0, or keys cross the network in clear text

"""

_ON_THE_NETWORK = """\
server:
  bind: "0.0.0.0:8080"  # for clients; nodes join at port 8081
  allowed_cidrs: {networks}
{tls}
"""

_HTTPS = """\
  tls:
    private_ca: "./tls"  # for this host's names and addresses; `hostler key add` says how clients trust it
"""

_KEYS = """\
auth:
  inference_keys: ["{inference}"]  # for OpenAI and Anthropic clients
  admin_keys: ["{admin}"]  # for /ui and the hostler command; `hostler key add` makes a colleague's

"""

_FOR_MODELS = """\
models:
  config_dir: "./kcpps"  # NAME.kcpps or NAME.model.yaml is a model, and NAME.mcp.json a set of tools
  from_master: "hub"  # fetches and runs what `hostler model apply hf:...` declares; or none, or any
{aliases}
backend:
  mode: "{mode}"  # llama_sdcpp runs llama-server, and kobold runs koboldcpp
  gpus: {gpus}  # devices to hand out; with none, the machine is one device

# llama:
#   binary_path: "/opt/llama.cpp/llama-server"  # if it is not on PATH

mcp:
  enabled: true
  host: "node"  # Hostler runs the MCP servers, so tools need no GPU and outlive model swaps

ranking:
  {embedder}
  # examples_model: "ID"  # a chat model of the cluster, which writes example requests for each tool
  # learn: true           # learn from the tools that are called

"""

_TO_GROW = """\
# For several hosts, set role to master and server.bind to 0.0.0.0:8080, and turn on server.tls.
# `hostler init --master` then prints the line that joins another host.
"""


def find_gpus(file: Path) -> list[int]:
    """Returns the GPUs that this process was given, which a node started the same way can use."""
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


def write_config(
    file: Path, *, is_master: bool = False, plain_http: bool = False, aliases: Mapping[str, str] = {}
) -> str:
    keys = {role: new_key(role) for role in ("inference", "admin")}
    for_clients = (
        _ON_THE_NETWORK.format(networks=json.dumps(networks_to_admit()), tls="" if plain_http else _HTTPS)
        if is_master
        else _ON_LOOPBACK
    )
    for_clients += _KEYS.format(**keys)
    cluster = _cluster_section({"role": "master" if is_master else "standalone", "token": new_key("cluster")})
    for_models = _for_models(find_gpus(file.absolute()), aliases)
    return create_file(file, _HEADER + for_clients + for_models + ("" if is_master else _TO_GROW) + cluster)


def write_node_config(file: Path, cluster: dict[str, Any]) -> Iterator[str]:
    """Writes a node's YAML. It has no client's key, as a node never sees one."""
    gpus = find_gpus(file.absolute())
    written = create_file(file, _HEADER + _for_models(gpus) + _cluster_section(cluster))
    (file.parent / "kcpps").mkdir(exist_ok=True)
    yield f"{written}, with {'GPUs ' + ', '.join(map(str, gpus)) if gpus else 'no GPU, as none was found'}"
    if not shutil.which("llama-server"):
        yield "llama-server is not on PATH; GGUF models need it, or llama.binary_path in that file"


def _for_models(gpus: list[int], aliases: Mapping[str, str] = {}) -> str:
    named = f"  aliases: {json.dumps(aliases, ensure_ascii=False)}\n" if aliases else ""
    only_kobold = shutil.which("koboldcpp") and not shutil.which("llama-server")
    mode = "kobold" if only_kobold else "llama_sdcpp"
    return _FOR_MODELS.format(mode=mode, gpus=gpus, aliases=named, embedder=_embedder_line())


def _embedder_line() -> str:
    if find_spec("fastembed"):
        return 'embedder: "onnx"  # match tools by meaning too, with a model of 23 MB from the hub; or none'
    if find_spec("sentence_transformers"):
        return 'embedding_model: "sentence-transformers/all-MiniLM-L6-v2"  # match tools by meaning too'
    return '# embedder: "onnx"      # match tools by meaning too; needs the onnx extra'


def _cluster_section(cluster: dict[str, Any]) -> str:
    lines = (f"  {key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in cluster.items())
    return "cluster:\n" + "".join(lines)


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
