"""What named keys, limits and usage add to a request, beside a key from the YAML.

    python -m benchmarks.keys

Each lane has a master and a node of its own. Lanes take short turns, so that the machine's noise reaches
all alike, and each is charged for all the CPU that it uses meanwhile, in the background too.
"""

import asyncio
import random
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import median

import uvloop

from benchmarks import clients
from benchmarks.data_path import CALL, CHUNK, CLIENTS, INFERENCE, LIMITED
from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import FAST, fast_llama, new_fleet, process_of
from tests.support.router import Router

TURN_SECONDS = 0.15
WORKS = {**INFERENCE, CALL: clients.tool_call("/router/mcp?model=tools")}


@dataclass
class Lane:
    name: str
    master: Router
    node: Router
    keys: list  # those that it uses, in turn; with none, the YAML's

    def restart(self):
        """Two processes of the same code differ by a few percent, so each round has new ones."""
        for router in (self.node, self.master):
            router.stop()
        for router in (self.master, self.node):
            router.start()
        self.master.row(public_id="chat", available=True)

    def cpu_seconds(self):
        return clients.cpu_seconds(map(process_of, (self.master, self.node)))


def new_lane(fleet, name, key_count=0):
    server = {"name": "tool", "definition": {"command": FAST[0], "args": [FAST[1]]}}
    models = {"chat": {"router_gpus": 0}, "tools": fleet.with_tools(server)}
    master = fleet.master(f"master-{len(fleet.routers)}")
    settings = {"llama": fast_llama(fleet), "cluster": {"master": master.settings["cluster"]["bind"]}}
    node = fleet.router(f"node-{len(fleet.routers)}", "node", models, **settings)
    return Lane(
        name, master, node, [master.add_key(f"key-{number}", **LIMITED) for number in range(key_count)]
    )


async def take_turn(http, requests, count):
    """Returns how many requests were sent."""
    deadline = time.perf_counter() + TURN_SECONDS

    async def client(number):
        await asyncio.sleep(number * 0.005 / count)
        sent = 0
        while not sent or time.perf_counter() < deadline:
            await clients.send(http, next(requests))
            sent += 1
        return sent

    return sum(await asyncio.gather(*map(client, range(count))))


async def compare(lanes, request, count, turns):
    """The CPU for each request, by lane."""
    async with AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(clients.session(lane.master.url)) for lane in lanes]
        requests = [cycle([replace(request, role=key) for key in lane.keys] or [request]) for lane in lanes]
        for http, its_requests in zip(sessions, requests, strict=True):
            await take_turn(http, its_requests, count)
        sent, began, shuffle = (
            [0] * len(lanes),
            [lane.cpu_seconds() for lane in lanes],
            random.Random(1).sample,
        )
        for _ in range(turns):
            for number in shuffle(range(len(lanes)), len(lanes)):
                sent[number] += await take_turn(sessions[number], requests[number], count)
        return {lane.name: (lane.cpu_seconds() - began[n]) / sent[n] for n, lane in enumerate(lanes)}


def main():
    parser = command_line(__doc__)
    parser.add_argument("--keys", type=int, default=10_000)
    parser.add_argument("--all-in-use", action="store_true", help="send with each of the keys in turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=24, help="for each figure in each round")
    parser.add_argument("--only", default="", help="only the work whose name holds this")
    options = parser.parse_args()
    works = [work for work in WORKS if options.only in work]
    print(hardware())
    samples = defaultdict(list)
    with new_fleet() as fleet:
        lanes = yaml_key, named, many = [
            new_lane(fleet, "a YAML key"),
            new_lane(fleet, "a named key", 1),
            new_lane(fleet, f"{options.keys:,} keys", options.keys),
        ]
        many.keys = many.keys if options.all_in_use else many.keys[-1:]
        for _ in range(options.rounds):
            for lane in lanes:
                lane.restart()
            for work in works:
                for count in CLIENTS:
                    turns = options.turns // 6 if work == CHUNK else options.turns  # a stream takes a second
                    samples[work, count].append(uvloop.run(compare(lanes, WORKS[work], count, turns)))
        sizes = [[lane.name, f"{clients.megabytes(process_of(lane.master)):.0f}"] for lane in lanes]

    def ratios(work, lane, base):
        rounds = ([cpu[lane.name] / cpu[base.name] for cpu in samples[work, count]] for count in CLIENTS)
        return " / ".join(f"{median(one):.2f} ±{(max(one) - min(one)) / 2:.2f}" for one in rounds)

    pairs = [(named, yaml_key), (many, named)]
    print_table(
        ["CPU at 1 client / 32 clients", *(f"{lane.name}, to {base.name}" for lane, base in pairs)],
        [[work, *(ratios(work, *pair) for pair in pairs)] for work in works],
    )
    print_table(["the master with", "memory afterwards, MB"], sizes)


if __name__ == "__main__":
    main()
