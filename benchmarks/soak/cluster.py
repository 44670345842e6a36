"""The cluster under soak: two masters on PostgreSQL, and nodes with too few GPUs for their models."""

import hashlib
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.soak.network import SHARED_ADDRESS, Link
from tests.fakes.hub import FakeHub
from tests.support.fleet import toolset
from tests.support.processes import free_port, spawned, until
from tests.support.router import KEYS

LIMITS = {
    "read_timeout": 30,  # above the longest pause of a master, which would count against a client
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
    "hub_timeout": 3,
    "memory_budget_mb": 8,
}
# The weights that each public ID must mean throughout. Node c has another model named duplicate.
MEANINGS = {"chat": "weights.gguf", "twin": "first.gguf", "twin-2": "second.gguf"}
# Each model with tools, and what its host puts before a tool's name.
TOOL_MODELS = {"tools": "", "chat": "S_", "kobold": "", "dev": "", "agent": ""}
SHARING = ("dev", "agent")  # a toolset and its user
UNLOADABLE, DECLARED = "unloadable", "declared"
NOTES = "notes"  # a toolset that keeps data on disk, on the nodes that are restarted
# The greedy key has a node of its own, which no fault strikes, so that it alone can be to blame there.
CROWDED, QUEUED_MODELS, MAX_QUEUE, CONTEXT = "d", [f"q{number}" for number in range(6)], 20, 1000
SWAPPING, SWAPPING_MODELS = "e", ("talk", "other-talk")  # This node's faults are ConversationWatch's.
DECLARED_SHARE = 0.25  # of a GPU
PLANTED = {"server": "planted-in-a-server-81c3", "hub": "hf_plantedForTheHub5d20", "store": "db-secret"}
# One key puts these in prompts and arguments. Only it may see them, and an admin in a child's output.
PRIVATE_WORDS = "planted-in-a-request-6b07"


def _small_disk(name):
    """The soak has a /run of its own."""
    folder = Path("/run", name)
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    return folder


class Cluster:
    def __init__(self, fleet, store):
        self.fleet, self.store = fleet, store
        self.mcp_disk = _small_disk("mcp")
        self.secrets = [*PLANTED.values(), *KEYS.values()]
        self.hub, self.versions = FakeHub(SHARED_ADDRESS), {}  # the hash of each file that it has published
        self.hub.tokens["acme/m"] = PLANTED["hub"]
        self._hub_env = self.hub.env | {"HF_TOKEN": PLANTED["hub"]}
        self.route_ports = [free_port(), free_port()]
        self.masters = [
            fleet.master(
                f"master-{number}",
                env=self._hub_env,
                cluster={"bind": f"0.0.0.0:{port}", "store_url": store.url},
                limits=LIMITS,
            )
            for number, port in enumerate(self.route_ports, 1)
        ]
        self.master = self.masters[0]  # the one that the soak itself asks
        self.nodes, self.links, self.models = {}, {}, {}
        for name in "abc":
            self._add_node(name)
        self._add_crowded_node()
        self._add_swapping_node()
        self.routers = [*self.masters, *self.nodes.values()]
        for master in self.masters:  # each loads its client for the hub, before its memory is measured
            self.publish()
            self.declare(master, 0).raise_for_status()
        until(lambda: self.has_rolled_out(replicas=0), 60)
        self.first_ids = self.master.ids()

    def add_key(self, name, **settings):
        self.secrets.append(secret := self.master.add_key(name, **settings))
        until(lambda: all(master.get("/v1/models", secret).is_success for master in self.masters))
        return secret

    def publish(self):
        """A new version of the declared model's weights."""
        file = f"m-Q{len(self.versions) + 1}_0.gguf"
        data = b"GGUF" + hashlib.shake_128(file.encode()).digest(1_000_000)
        self.versions[file] = hashlib.sha256(data).hexdigest()
        self.hub.publish("acme/m", {file: data})

    def declare(self, master, replicas):
        weights = f"hf:acme/m:Q{len(self.versions)}_0"
        return master.declare(DECLARED, weights=weights, memory="2GB", replicas=replicas, nodes=list("abc"))

    def has_rolled_out(self, replicas):
        """Declares the newest version, as a fault may have stopped its rollout."""
        return (
            self.declare(self.master, replicas).is_success
            and self.master.settled(DECLARED, 90)["state"] == "ready"
            and all(master.settled(DECLARED, 90)["state"] == "ready" for master in self.masters)
        )

    def has_first_ids(self):
        return all(master.ids() == self.first_ids for master in self.masters)

    def _add_node(self, name):
        fleet = self.fleet
        duplicate = self.fleet.home / ("second.gguf" if name == "c" else "first.gguf")
        models = {
            "chat": fleet.with_tools(host="llama"),
            "twin": {
                "model_param": str(duplicate) if duplicate.exists() else fleet.weights(duplicate.stem),
                "router_gpus": 0.5,
                "parallelrequests": 1,
            },
            "kobold": fleet.with_tools(host="kobold", router_gpus=1 if name == "b" else 0.5),
            "tools": fleet.with_tools(model_param=""),
            "agent": {"model_param": "", "router_toolsets": ["dev"]},
            UNLOADABLE: {"router_extra_args": ["--no-flash-attn"]},
        }
        node = self._router(name, models, env=self._hub_env, backend={"gpus": [0, 1], "gpu_memory": "8GB"})
        node.write_model("dev.mcp.json", toolset(fleet.server(env={"TOKEN": PLANTED["server"]})))
        if name != "a":
            node.write_model(f"{NOTES}.mcp.json", toolset(fleet.notes_server()))
        node.behave(hashes_weights=True)
        node.start(limits=LIMITS, models={"from_master": "hub"}, mcp={"directory": str(self.mcp_disk / name)})
        until(lambda: all(f"{name}/twin" in master.ids() for master in self.masters))

    def _add_crowded_node(self):
        models = {name: {} for name in ("m", "n", *QUEUED_MODELS)}
        models |= {"one-slot": {"parallelrequests": 1}, "slow": self.fleet.with_tools(model_param="")}
        node = self._router(CROWDED, models, backend={"gpus": [0], "gpu_memory": "8GB"})
        node.behave(total_slots=4, n_ctx=CONTEXT)
        node.start(limits=LIMITS | {"max_queue": MAX_QUEUE})
        until(lambda: all(f"{CROWDED}/m" in master.ids() for master in self.masters))

    def _add_swapping_node(self):
        models = {name: {"model_param": self.fleet.weights(name)} for name in SWAPPING_MODELS}
        node = self._router(SWAPPING, models, backend={"gpus": [0], "gpu_memory": "8GB"})
        node.behave(total_slots=2)
        node.start(limits=LIMITS, models={"prompt_cache": "1MB"})
        until(lambda: all(f"{SWAPPING}/talk" in master.ids() for master in self.masters))

    def _router(self, name, models, **settings):
        link = self.links[name] = Link(name, len(self.links))
        self.models[name] = models
        self.nodes[name] = self.fleet.router(
            name,
            "node",
            models,
            launch=partial(spawned, prefix=link.prefix),
            cluster={"master": [f"{link.master_address}:{port}" for port in self.route_ports]},
            **settings,
        )
        return self.nodes[name]
