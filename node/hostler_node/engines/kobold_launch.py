"""The private copy of a model's `.kcpps` that KoboldCpp is started from, and the GPU that it names."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostler_common.config.private_files import write_private_json
from hostler_node.engines.launch import Launch
from hostler_node.engines.renumbering import cuda_digit, without_cuda_digit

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
    """With the node's arguments among the model's, so that a GPU that either names is renumbered.

    On a node that hands out no GPUs, the one that `usecuda` names must still be among those inherited.
    """
    arguments = [*launch.spec.settings.router_extra_args, *launch.config.kobold.extra_args]
    settings = launch.spec.settings.model_copy(update={"router_extra_args": arguments})
    if (
        launch.devices is None
        and launch.visibility.limited_by
        and (digit := cuda_digit(settings)) is not None
    ):
        visibility = replace(launch.visibility, gpus=[digit])
        if visibility.position(digit) is not None and not settings.tensor_split:
            launch = replace(launch, visibility=visibility, devices=[digit])
        else:
            settings = settings.model_copy(update=without_cuda_digit(settings))
    return replace(launch, spec=replace(launch.spec, settings=settings))


def launch_settings(launch: Launch, port: int) -> dict[str, Any]:
    """The model's settings plus its overlay."""
    spec, options = launch.spec, launch.config.kobold
    base = dict(spec.passthrough)
    parsed = spec.settings.model_dump(exclude_unset=True)
    # Parsed values have absolute paths and real types. The cache type keeps the form that the file gave it.
    base |= {key: parsed[key] for key in parsed.keys() & base.keys() - {"quantkv"}}
    if isinstance(base.get("jinja_kwargs"), dict):
        base["jinja_kwargs"] = json.dumps(base["jinja_kwargs"])
    if spec.settings.model_param:
        base |= {"model_param": spec.settings.model_param, "model": []}
    changes = {key: value for key, value in launch.device_changes.items() if key != "router_extra_args"}
    if "usecuda" in changes:
        base.pop("usecublas", None)
    if options.multiuser:
        base["multiuser"] = options.multiuser
    base["downloaddir"] = base.get("downloaddir") or str(download_dir(launch))
    mcpfile = str(launch.servers_file) if spec.servers else ""
    return {**base, **changes, **_NEUTRAL, "port": port, "port_param": port, "mcpfile": mcpfile}


def write_launch_file(launch: Launch, file: Path, port: int) -> None:
    write_private_json(file, launch_settings(launch, port))


def download_dir(launch: Launch) -> Path:
    return launch.config.kobold.data_dir or launch.config.cluster.store_dir / "downloads"
