"""Many nodes in one process, on the real node route. Each answers every chat at once.

python -m benchmarks.simulated_nodes MASTER_ADDRESS COUNT
"""

import asyncio
import sys
from types import SimpleNamespace

import uvloop

from hostler_common.config import parse_address
from hostler_common.route_pb2 import Heartbeat, Model, Reply, Snapshot
from hostler_node.uplink.masters import GrpcDialer
from hostler_node.uplink.uplink import Uplink
from tests.support.router import KEYS

SHARED = [f"shared-{number}" for number in range(10)]
MODELS_EACH = 20
ANSWER = b'{"choices":[{"index":0,"message":{"role":"assistant","content":"neigh"}}]}'


def model_names(node):
    """Half are on every node, and half on this one alone."""
    return SHARED + [f"own-{node}-{number}" for number in range(MODELS_EACH - len(SHARED))]


class SimulatedNode:
    stopping = False

    def __init__(self, number):
        self.config = SimpleNamespace(
            cluster=SimpleNamespace(node_id=f"node-{number}", token=[KEYS["cluster"]])
        )
        self.instance = f"instance-{number}"
        self.listeners = set()
        facets = {f"facet-{facet}": "0" * 32 for facet in range(7)}
        self._snapshot = Snapshot(
            models=[
                Model(local_id=name, identity=name, weights=name, facets=facets, state="ready", slots=4)
                for name in model_names(number)
            ]
        )

    def snapshot(self):
        return self._snapshot

    def heartbeat(self):
        return Heartbeat()

    def accept(self, link, stream):
        reply = Reply(status=200, content_type="application/json")
        link.mux.send(stream, ANSWER, reply=reply, end=True)


async def run(address, count):
    dialer = GrpcDialer(
        address, address, SimpleNamespace(config=SimpleNamespace(cluster=SimpleNamespace(tls=None)))
    )
    await asyncio.gather(*(Uplink(SimulatedNode(number), dialer, set()).run() for number in range(count)))


if __name__ == "__main__":
    uvloop.run(run(parse_address(sys.argv[1]), int(sys.argv[2])))
