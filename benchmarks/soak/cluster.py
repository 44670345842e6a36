"""The cluster under soak: a master, and three nodes whose two GPUs are too few for their models."""

import subprocess
from functools import partial
from pathlib import Path

from benchmarks.soak.network import Link
from tests.support.processes import free_port, spawned, until

LIMITS = {
    "read_timeout": 30,  # above the longest pause of the master, which would count against a client
    "inference_timeout": 30,
    "queue_timeout": 25,
    "load_timeout": 10,
    "tool_timeout": 5,
    "tool_start_timeout": 5,
    "swap_patience": 1,
    "keepalive": 1,
    "drain_timeout": 10,
    "stall_timeout": 4,
    "hang_timeout": 8,
}
# The weights that each public ID must mean throughout. Node c has another model named twin.
MEANINGS = {"chat": "weights.gguf", "twin": "first.gguf", "twin-2": "second.gguf"}
# Each model with tools, and what its host puts before a tool's name.
TOOL_MODELS = {"tools": "", "chat": "S_", "kobold": ""}
UNLOADABLE = "unloadable"


def _small_disk(name):
    """The soak has a /run of its own."""
    folder = Path("/run", name)
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    return folder


class Cluster:
    def __init__(self, fleet):
        self.fleet = fleet
        # Two disks, because SQLite deletes its journal after each write. On a shared disk that was
        # filled during a write, that would give the nodes room again.
        self.store_disk, self.mcp_disk = _small_disk("store"), _small_disk("mcp")
        port = free_port()
        self.master = fleet.master(
            cluster={"bind": f"0.0.0.0:{port}", "store_dir": str(self.store_disk)}, limits=LIMITS
        )
        self.nodes, self.links, self.models = {}, {}, {}
        twins = {name: fleet.weights(name) for name in ("first", "second")}
        for number, name in enumerate("abc"):
            link = self.links[name] = Link(name, number)
            self.models[name] = {
                "chat": fleet.with_tools(host="llama"),
                "twin": {
                    "model_param": twins["second" if name == "c" else "first"],
                    "router_gpus": 0.5,
                    "parallelrequests": 1,
                },
                "kobold": fleet.with_tools(host="kobold", router_gpus=1 if name == "b" else 0.5),
                "tools": fleet.with_tools(model_param=""),
                UNLOADABLE: {"router_extra_args": ["--no-flash-attn"]},
            }
            self.nodes[name] = fleet.node(
                name,
                self.models[name],
                launch=partial(spawned, prefix=link.prefix),
                cluster={"master": f"{link.master_address}:{port}"},
                backend={"gpus": [0, 1]},
                mcp={"directory": str(self.mcp_disk / name)},
                limits=LIMITS,
            )
            until(lambda name=name: f"{name}/twin" in self.master.ids())
        self.first_ids = self.master.ids()
