"""Many nodes in one process, on the real node route. Each has four GPUs, and answers a chat at once.

python -m benchmarks.simulated_nodes MASTER_ADDRESS COUNT
"""

import asyncio
import json
import random
import sys
from types import SimpleNamespace

import uvloop

from hostler_common.config.certificates import Certificates
from hostler_common.config.timings import Timings
from hostler_common.config.values import parse_address
from hostler_common.rpc.route_pb2 import Device, Heartbeat, Model, Occupant, Reply, Snapshot
from hostler_common.sizes import GB
from hostler_node.uplink.dialer import GrpcDialer
from hostler_node.uplink.uplink import JoinedMasters, Uplink
from hostler_node.wire.master_calls import MasterCalls
from hostler_node.wire.prompt_log import PromptLog
from tests.support.router import KEYS

SHARED = [f"shared-{number}" for number in range(10)]
MODELS_EACH = 20
GPUS_EACH = 4
ANSWER = b'{"choices":[{"index":0,"message":{"role":"assistant","content":"neigh"}}]}'
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"neigh"},"finish_reason":null}]}\n\n'


def model_names(node):
    """Half are on every node, and half on this one alone."""
    return SHARED + [f"own-{node}-{number}" for number in range(MODELS_EACH - len(SHARED))]


class SimulatedNode:
    stopping = False

    def __init__(self, number):
        self.config = SimpleNamespace(
            cluster=SimpleNamespace(node_id=f"node-{number}", token=[KEYS["cluster"]], tls=None),
            timings=Timings(),
        )
        self.instance = f"instance-{number}"
        self.listeners = set()
        self.prompt_log = PromptLog()
        self.masters = MasterCalls(lambda: None)
        identity_parts = {f"part-{part}": "0" * 32 for part in range(7)}
        names = model_names(number)
        same = {
            "identity_parts": identity_parts,
            "state": "ready",
            "slots": 4,
            "settings": "0" * 32,
            "contents": "0" * 32,
            "capabilities": ["completion"],
            "size": 9 * GB,
        }
        self._snapshot = Snapshot(
            gpus=range(GPUS_EACH),
            models=[
                Model(local_id=name, identity=name, weights=name, gpus=[place % GPUS_EACH], **same)
                for place, name in enumerate(names)
            ],
        )
        self._heartbeat = Heartbeat()
        for index in range(GPUS_EACH):
            here = [
                Occupant(local_id=name, reserved=12 * GB, used=10 * GB) for name in names[index::GPUS_EACH]
            ]
            sizes = {"total": 80 * GB, "used_by_others": GB, "reserved": 12 * GB * len(here)}
            self._heartbeat.devices.append(Device(index=index, name="Simulated", occupants=here, **sizes))

    def snapshot(self):
        return self._snapshot

    def heartbeat(self):
        for device in self._heartbeat.devices:
            device.utilization = random.randrange(101)
        return self._heartbeat

    def accept(self, session, link, stream):
        body = link.mux.read(stream)
        if b'"stream"' in body:
            asked = json.loads(body)
            link.mux.send(stream, b"", reply=Reply(status=200, content_type="text/event-stream"))
            send_tokens(link, stream, asked["max_tokens"], asked["pace"])
        else:
            link.mux.send(stream, ANSWER, reply=Reply(status=200, content_type="application/json"), end=True)

    def apply(self, desired_state):
        """It takes no declarations."""


def send_tokens(link, stream, count, pace):
    link.mux.send(stream, TOKEN if count else b"data: [DONE]\n\n", end=not count)
    if count and not stream.cancelled:
        asyncio.get_running_loop().call_later(pace, send_tokens, link, stream, count - 1, pace)


async def run(address, count):
    def uplink(node):
        live = SimpleNamespace(config=node.config, certificates=Certificates())
        return Uplink(node, GrpcDialer(address, address, live), JoinedMasters())

    await asyncio.gather(*(uplink(SimulatedNode(number)).run() for number in range(count)))


if __name__ == "__main__":
    uvloop.run(run(parse_address(sys.argv[1]), int(sys.argv[2])))
