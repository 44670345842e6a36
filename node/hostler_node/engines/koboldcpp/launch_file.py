"""The private copy of a model's `.kcpps` that KoboldCpp is started from, and the GPU that it names."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostler_common.config.private_files import write_private_json
from hostler_common.config.settings import Config
from hostler_common.spec.model_spec import EngineSpec
from hostler_node.engines.gguf.backend import device_changes
from hostler_node.engines.gguf.options import with_options
from hostler_node.engines.gguf.renumbering import cuda_digit, without_cuda_digit
from hostler_node.engines.launch import Launch

# Settings that would open a tunnel, a browser or a port, or take the process out of our hands.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        ("launch", "showgui", "remotetunnel", "admin", "routermode", "autoswapmode", "singleinstance"), False
    ),
    **dict.fromkeys(("cli", "foreground", "nomodel"), False),
    **dict.fromkeys(("hordekey", "hordeworkername", "hordemodelname", "prompt", "onready", "admindir"), ""),
    **dict.fromkeys(("baseconfig", "analyze", "unpack", "exportconfig", "exporttemplate"), ""),
    **dict.fromkeys(("ssl", "adminpassword", "benchmark", "hordeconfig", "config"), None),
    "rpcmode": "disabled",
    "skiplauncher": True,
    "quiet": True,
    "host": "127.0.0.1",
}


def fitted(launch: Launch) -> Launch:
    """Adds the node's arguments to the model's, so that a GPU that either names is renumbered.

    On a node that hands out no GPUs, the one that `usecuda` names must still be among those inherited.
    """
    spec = replace(launch.spec, args=(*launch.spec.args, *launch.config.kobold.extra_args))
    if launch.devices is None and launch.visibility.limited_by and (digit := cuda_digit(spec)) is not None:
        visibility = replace(launch.visibility, gpus=[digit])
        if visibility.position(digit) is not None and not spec.options.tensor_split:
            launch = replace(launch, visibility=visibility, devices=[digit])
        else:
            spec = with_options(spec, **without_cuda_digit(spec))
    return replace(launch, spec=spec)


def launch_settings(launch: Launch, port: int) -> dict[str, Any]:
    """Returns the contents of the `.kcpps` that KoboldCpp is started from."""
    spec, options = launch.spec, launch.config.kobold
    base = dict(spec.options.passthrough)
    parsed = spec.options.model_dump(exclude_unset=True, exclude={"passthrough"})
    # Parsed values have absolute paths and real types. The cache type keeps the form that the file gave it.
    base |= {key: parsed[key] for key in parsed.keys() & base.keys() - {"quantkv"}}
    if isinstance(base.get("jinja_kwargs"), dict):
        base["jinja_kwargs"] = json.dumps(base["jinja_kwargs"])
    base |= {key: value for key, value in _spec_keys(spec).items() if value or base.get(key)}
    if spec.weights.model:
        base["model"] = []  # It is the older name of `model_param`.
    else:
        base.pop("model", None)
    changes = {key: value for key, value in device_changes(launch).items() if key != "args"}
    if "usecuda" in changes:
        base.pop("usecublas", None)
    if options.multiuser:
        base["multiuser"] = options.multiuser
    base["downloaddir"] = base.get("downloaddir") or str(download_dir(launch.config))
    mcpfile = str(launch.servers_file) if spec.servers else ""
    return {**base, **changes, **_NEUTRAL, "port": port, "port_param": port, "mcpfile": mcpfile}


def write_launch_file(launch: Launch, file: Path, port: int) -> None:
    write_private_json(file, launch_settings(launch, port))


def download_dir(config: Config) -> Path:
    return config.kobold.data_dir or config.downloads_dir


def _spec_keys(spec: EngineSpec) -> dict[str, Any]:
    weights = spec.weights
    return {
        "model_param": weights.model,
        "embeddingsmodel": weights.embedder,
        "mmproj": weights.projector,
        "draftmodel": weights.draft,
        "jinjatemplate": weights.chat_template,
        "lora": list(weights.adapters),
        "contextsize": spec.context,
        "parallelrequests": spec.slots,
        **({"loramult": weights.adapter_scale} if spec.options.passthrough.get("loramult") else {}),
    }
