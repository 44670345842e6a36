"""One master with 1,000 nodes, with ten dashboards open on 200, and with 1,000 open streams.

python -m benchmarks.scale
"""

import asyncio
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from statistics import median, quantiles

import httpx
import uvloop

from benchmarks import clients, pages
from benchmarks.data_path import LIMITED
from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import fast_llama, new_fleet, process_of
from benchmarks.simulated_nodes import SHARED, model_names
from hostler_common.config.timings import Timings
from tests.support import wire
from tests.support.processes import until

FEW, MANY, WATCHED = 2, 1000, 200
STREAMS, STALLED = 1000, 100
PACE, TOKENS = 0.2, 75
IDLE_SECONDS = 20
PAGES, CHATS_A_SECOND = 10, 50


def start_cluster(stack, fleet, count):
    master = fleet.master(f"master-{count}")
    command = [
        sys.executable,
        "-m",
        "benchmarks.simulated_nodes",
        master.settings["cluster"]["bind"],
        str(count),
    ]
    nodes = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(nodes.terminate)
    until(lambda: master.log.count(" joined from ") >= count, 60)
    return master


def request_costs(masters, keys, rounds):
    loads = {
        "10 models, each on every node": SHARED,
        "20 models, on the same two nodes": [
            name for n in range(FEW) for name in model_names(n)[len(SHARED) :]
        ],
    }
    rows = []
    for label, names in loads.items():
        # Uneven demand, or the models would visit each node in step and share its messages.
        popularity = range(1, len(names) + 1)
        requests = list(map(clients.chat, random.Random(0).choices(names, popularity, k=1000)))
        for count in (1, 32):
            costs = [
                [
                    clients.drive(master.url, with_key(requests, key), count, 1.5, [process_of(master)]).cpu
                    for master, key in zip(masters, keys, strict=True)
                ]
                for _ in range(rounds)
            ]
            few, many = map(median, zip(*costs, strict=True))
            rows.append([label, count, f"{few * 1e6:.0f}", f"{many * 1e6:.0f}", f"{many / few:.2f}"])
    print_table(
        ["master's CPU for a chat", "clients", f"{FEW} nodes, µs", f"{MANY} nodes, µs", "ratio"], rows
    )


def with_key(requests, key):
    return [replace(request, role=key) for request in requests]


def saturation(masters, keys):
    """Clients and nodes share the cores with the master, so it is their rate that is extended to one core."""
    stream = {"stream": True, "max_tokens": 100, "pace": 0.02}
    loads = [("chats", {}, 1, 128), ("streamed chunks", stream, stream["max_tokens"], 256)]
    rows = []
    for (unit, options, each, count), (master, key, nodes) in product(
        loads, zip(masters, keys, (FEW, MANY), strict=True)
    ):
        requests = with_key([clients.chat(name, **options) for name in SHARED], key)
        outcome = clients.drive(master.url, requests, count, 4, [process_of(master)])
        rates = (f"{rate * each:,.0f}" for rate in (outcome.rate, 1 / outcome.cpu))
        rows.append([unit, count, nodes, next(rates), f"{outcome.cpu * outcome.rate:.0%}", next(rates)])
    print_table(
        ["a second", "clients", "nodes", "reached", "master's share of a core", "at a whole core"], rows
    )


def idle_share(master):
    before = clients.cpu_seconds([process_of(master)])
    time.sleep(IDLE_SECONDS)
    return (clients.cpu_seconds([process_of(master)]) - before) / IDLE_SECONDS


def restart_seconds(master):
    """From the start of the new process until every model is listed. Each must then answer."""
    names = {name for node in range(MANY) for name in model_names(node)}

    def listed():
        if master.log.count(" joined from ") < joins + MANY:  # a listing is work for the master too
            return False
        with suppress(httpx.TransportError):
            return {model["id"] for model in master.get("/v1/models", "inference").json()["data"]} == names

    async def ask_all():
        async with clients.session(master.url) as http:
            unasked = iter(names)

            async def ask():
                for name in unasked:
                    await clients.send(http, clients.chat(name))

            await asyncio.gather(*(ask() for _ in range(32)))

    master.stop(signal.SIGKILL)
    joins = master.log.count(" joined from ")
    began = time.perf_counter()
    master.launch()
    until(listed, 60)
    seconds = time.perf_counter() - began
    uvloop.run(ask_all())
    return seconds


def listings(master):
    def timed(work):
        before, began = master.memory()[0], time.perf_counter()
        work()
        return f"{time.perf_counter() - began:.2f}", f"{max(master.memory()[1] - before, 0):.0f}"

    def get(path, role):
        return master.get(path, role).raise_for_status()

    works = {
        path: partial(get, path, "admin") for path in ("/metrics", "/router/v1/models", "/router/v1/nodes")
    }
    works |= {path: partial(get, path, "inference") for path in ("/v1/models", "/api/tags")}
    status = [sys.executable, "-m", "hostler_cli", "status", "--config", master.config]
    works["hostler status"] = partial(subprocess.run, status, check=True, capture_output=True)
    print_table(
        [f"{MANY} nodes", "seconds", "master's rise, MB"],
        [[name, *timed(work)] for name, work in works.items()],
    )


def many_nodes(rounds):
    with new_fleet() as fleet, ExitStack() as stack:
        masters = [start_cluster(stack, fleet, count) for count in (FEW, MANY)]
        keys = [
            master.add_key("benchmark", **{**LIMITED, "models": ["shared-*", "own-*"]}) for master in masters
        ]
        master = masters[1]
        time.sleep(Timings.settle)
        idle, at_rest = idle_share(master), clients.megabytes(process_of(master))
        listings(master)
        request_costs(masters, keys, rounds)
        saturation(masters, keys)
        print_table(
            [f"{MANY} nodes", ""],
            [
                ["idle master, share of a core", f"{idle:.1%}"],
                ["master's memory at rest", f"{at_rest:.0f} MB"],
                ["and after the requests", f"{clients.megabytes(process_of(master)):.0f} MB"],
                ["every model served after a kill", f"{restart_seconds(master):.1f} s"],
            ],
        )


def open_pages(rounds):
    names = sorted({name for node in range(WATCHED) for name in model_names(node)})
    chats = list(map(clients.chat, random.Random(0).sample(names, len(names))))
    watchers = {
        f"{PAGES} dashboards": pages.dashboards(PAGES),
        "1 poll of whole listings": pages.WHOLE_LISTINGS,
    }
    with new_fleet() as fleet, ExitStack() as stack:
        master, rows = start_cluster(stack, fleet, WATCHED), []
        measure = partial(pages.cost, master.url, process_of(master), seconds=IDLE_SECONDS)
        for load, traffic in (("idle", None), (f"{CHATS_A_SECOND} chats a second", (chats, CHATS_A_SECOND))):
            runs = [[measure(each, traffic) for each in ([], *watchers.values())] for _ in range(rounds)]
            for place, watcher in enumerate(watchers, 1):
                share = median(run[place][0] - run[0][0] for run in runs)
                size = median(run[place][1] for run in runs)
                unwatched = median(run[0][0] for run in runs)
                rows.append([load, watcher, f"{unwatched:.1%}", f"{share:.1%}", f"{size / 1000:,.0f}"])
    print_table([f"{WATCHED} nodes", "watched by", "unwatched master", "added share of a core", "kB/s"], rows)


async def read_streams(master, count, processes):
    """The gaps between the tokens of `count` streams, and each process's peak memory."""
    request, gaps = clients.chat("chat", stream=True, max_tokens=TOKENS, pace=PACE), []

    async def read(http, number):
        await asyncio.sleep(2 * number / count)
        async with http.post(request.path, data=request.body, headers=clients.headers("inference")) as reply:
            arrivals = [time.perf_counter() async for line in reply.content if request.proof in line]
        if len(arrivals) != TOKENS:
            raise SystemExit(f"a stream had {len(arrivals)} of its {TOKENS} tokens")
        gaps.extend(later - earlier for earlier, later in pairwise(arrivals))

    async with clients.session(master.url) as http:
        reading, memory = asyncio.gather(*(read(http, number) for number in range(count))), []
        while not reading.done():
            memory.append(list(map(clients.megabytes, processes)))
            await asyncio.wait([reading], timeout=0.5)
        await reading
    return gaps, map(max, zip(*memory, strict=True))


def many_streams():
    # Each stalled reader is offered 1 GB as fast as the backend can send it.
    flood = {"model": "chat", "stream": True, "max_tokens": 250_000, "width": 4000, "pace": 0}
    with new_fleet() as fleet, ExitStack() as stack:
        master, node = fleet.master(), fleet.node("a", {"chat": {}}, llama=fast_llama(fleet))
        master.admin("load", model="chat").raise_for_status()
        rows, processes = [], [process_of(master), process_of(node)]
        for stalled in (0, STALLED):
            for _ in range(stalled):
                stack.enter_context(wire.send(master, flood))
            gaps, memory = uvloop.run(read_streams(master, STREAMS - stalled, processes))
            until(lambda stalled=stalled: master.nodes(leases=stalled))
            pace = (f"{seconds * 1000:.0f}" for seconds in (median(gaps), quantiles(gaps, n=100)[-1]))
            rows.append([f"{stalled} stalled", *pace, *(f"{peak:.0f}" for peak in memory)])
    title = f"{STREAMS:,} streams, a token each {PACE * 1000:.0f} ms"
    print_table([title, "median gap, ms", "99th percentile", "master's peak, MB", "node's peak, MB"], rows)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["nodes", "pages", "streams"])
    options = parser.parse_args()
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 16_384), hard_limit))
    print(hardware())
    if options.only in (None, "nodes"):
        many_nodes(options.rounds)
    if options.only in (None, "pages"):
        open_pages(min(options.rounds, 3))
    if options.only in (None, "streams"):
        many_streams()


if __name__ == "__main__":
    main()
