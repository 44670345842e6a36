"""The cluster under soak: a master, and three nodes whose two GPUs are too few for their models."""

from functools import partial

from benchmarks.soak.network import Link
from tests.support.processes import free_port, spawned, until

LIMITS = {
    "read_timeout": 30,  # above the longest pause of the master, which would count against a client
    "inference_timeout": 30,
    "queue_timeout": 15,
    "load_timeout": 10,
    "tool_timeout": 5,
    "tool_start_timeout": 5,
    "swap_patience": 1,
    "keepalive": 1,
    "drain_timeout": 10,
}
# The weights that each public ID must mean throughout. Node c has another model named twin.
MEANINGS = {"chat": "weights.gguf", "twin": "first.gguf", "twin-2": "second.gguf"}
# Each model with tools, and what its host puts before a tool's name.
TOOL_MODELS = {"tools": "", "chat": "S_", "kobold": ""}


class Cluster:
    def __init__(self, fleet):
        self.fleet = fleet
        port = free_port()
        self.master = fleet.master(cluster={"bind": f"0.0.0.0:{port}"}, limits=LIMITS)
        self.nodes, self.links, self.models = {}, {}, {}
        twins = {name: fleet.weights(name) for name in ("first", "second")}
        for number, name in enumerate("abc"):
            link = self.links[name] = Link(name, number)
            self.models[name] = {
                "chat": fleet.with_tools(host="llama"),
                "twin": {"model_param": twins["second" if name == "c" else "first"], "router_gpus": 0.5},
                "kobold": fleet.with_tools(host="kobold", router_gpus=1 if name == "b" else 0.5),
                "tools": fleet.with_tools(model_param=""),
            }
            self.nodes[name] = fleet.node(
                name,
                self.models[name],
                launch=partial(spawned, prefix=link.prefix),
                cluster={"master": f"{link.master_address}:{port}"},
                backend={"gpus": [0, 1]},
                limits=LIMITS,
            )
            until(lambda name=name: f"{name}/twin" in self.master.ids())
        self.first_ids = self.master.ids()
