"""What a request costs in Hostler, beside smg, nginx, a FastMCP proxy and LiteLLM's proxy.

    python -m benchmarks.data_path --smg PATH/TO/smg --litellm PATH/TO/litellm

A peer whose program is not found is left out.
"""

import shutil
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median

from benchmarks import clients, peers
from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import FAST, fast_llama, new_fleet, process_of
from tests.support.processes import free_port, until

SIZES = (5, 500)
CLIENTS = (1, 32)
CALL, CALL_500, LISTING = "tool call, 5 tools", "tool call, 500 tools", "listing of 500 tools"
CHAT, LARGE_CHAT, CHUNK = "small chat", "70 kB chat", "streamed chunk"
AGENT, AGENT_BYTES, AGENT_TARGET_SECONDS = "500 kB agent request", 500_000, 0.010
DIRECT, HOSTLER = "the backend alone", "Hostler"
WITH_SLOTS = "Hostler, choosing llama-server's slot"
TRANSLATING = "Hostler, translating to Ollama's API"
AGENT_APIS = {
    "/v1/messages": "Hostler, translating Messages",
    "/v1/responses": "Hostler, translating Responses",
}
STORING = "Hostler, translating and storing Responses"
# Hostler's three ways to a tool, by the prefix of the model that uses each.
TOOL_ROUTERS = {
    "backend": "Hostler, backend's tools",
    "stdio": "Hostler, node's stdio server",
    "http": "Hostler, node's HTTP server",
}
# The work, the router, its peer, and the highest ratio of their CPU for each number of clients.
TARGETS = [
    *((work, HOSTLER, "smg", (None, 2)) for work in (CHAT, CHUNK)),
    *((work, HOSTLER, "smg", (None, None)) for work in (LARGE_CHAT, AGENT)),
    (CALL, TOOL_ROUTERS["stdio"], "FastMCP", (None, None)),
    (CALL, TOOL_ROUTERS["http"], "FastMCP", (None, None)),
    (CHAT, HOSTLER, "nginx", (None, None)),
    (CHAT, HOSTLER, "LiteLLM", (None, 1 / 25)),
    (CHUNK, HOSTLER, "nginx", (None, None)),
    (CHUNK, TRANSLATING, HOSTLER, (1.5, 1.5)),
    *((CHUNK, router, HOSTLER, (1.5, 1.5)) for router in AGENT_APIS.values()),
    *((AGENT, router, peer, (None, None)) for router in AGENT_APIS.values() for peer in (HOSTLER, "LiteLLM")),
]
# Every pattern and limit of this key is checked, and none is reached.
LIMITED = {
    "models": ["chat*", "backend-*", "stdio-*", "http-*", "tool*"],
    "tools": ["tool_*"],
    "expires": "1d",
    "requests_per_minute": 10**6,
    "tokens_per_day": 10**12,
    "concurrency": 1000,
}
INFERENCE = {
    CHAT: clients.chat("chat"),
    LARGE_CHAT: clients.chat("chat", 70_000),
    CHUNK: clients.chat("chat", stream=True, max_tokens=clients.CHUNKS),
    AGENT: clients.agent_request("/v1/chat/completions", "chat", AGENT_BYTES),
}


@dataclass(frozen=True)
class Lane:
    work: str
    router: str
    url: str
    request: clients.Request
    processes: tuple


def tool_work(path_of):
    small, large = map(path_of, SIZES)
    return {
        CALL: clients.tool_call(small),
        CALL_500: clients.tool_call(large),
        LISTING: clients.tool_listing(large, SIZES[1]),
    }


def lanes_of(router, port, works, *processes):
    return [Lane(work, router, f"http://127.0.0.1:{port}", works[work], processes) for work in works]


def start_hostler(fleet, upstream):
    models = {"chat": {"router_gpus": 0}, "chat-slots": {"router_gpus": 0, "parallelrequests": max(CLIENTS)}}
    for size in SIZES:
        flags = ["--tools", str(size)]
        stdio = {"name": "tool", "definition": {"command": FAST[0], "args": [FAST[1], *flags]}}
        http = {"name": "tool", "definition": {"url": f"http://127.0.0.1:{upstream}/mcp/{size}"}}
        models |= {
            f"backend-{size}": fleet.with_tools(stdio, host="llama", router_gpus=0, router_extra_args=flags),
            f"stdio-{size}": fleet.with_tools(stdio),
            f"http-{size}": fleet.with_tools(http),
        }
    master = fleet.master()
    node = fleet.router("a", "node", models, llama=fast_llama(fleet))
    joins = []
    for _ in range(3):
        node.stop()
        until(lambda: not master.nodes(state="up"))
        began = time.perf_counter()
        node.launch()
        until(lambda: master.rows(available=True))
        joins.append(time.perf_counter() - began)
    port, processes = master.url.rpartition(":")[2], (process_of(master), process_of(node))
    lanes = lanes_of(HOSTLER, port, INFERENCE, *processes)
    works = {
        CHAT: clients.chat("chat-slots"),
        AGENT: clients.agent_request("/v1/chat/completions", "chat-slots", AGENT_BYTES),
    }
    lanes += lanes_of(WITH_SLOTS, port, works, *processes)
    lanes += lanes_of(TRANSLATING, port, {CHUNK: clients.ollama_stream("chat")}, *processes)
    for path, router in AGENT_APIS.items():
        unstored = {"store": False} if "responses" in path else {}
        works = {
            CHUNK: clients.translated_stream(path, "chat"),
            AGENT: clients.agent_request(path, "chat", AGENT_BYTES, **unstored),
        }
        lanes += lanes_of(router, port, works, *processes)
    lanes += lanes_of(
        STORING, port, {AGENT: clients.agent_request("/v1/responses", "chat", AGENT_BYTES)}, *processes
    )
    for host, router in TOOL_ROUTERS.items():
        works = tool_work(lambda size, host=host: f"/router/mcp?model={host}-{size}")
        lanes += lanes_of(router, port, works, *processes)
    key = master.add_key("benchmark", **LIMITED)
    lanes = [replace(lane, request=replace(lane.request, role=key)) for lane in lanes]
    return lanes, dict(zip(("Hostler's master", "Hostler's node"), processes, strict=True)), median(joins)


def start_peers(stack, options, upstream, folder):
    tools = tool_work(lambda size: f"/mcp/{size}")
    lanes, processes = lanes_of(DIRECT, upstream, tools | INFERENCE), {}
    if nginx := shutil.which(options.nginx):
        inner, outer = free_port(), free_port()
        hops = [
            stack.enter_context(peers.nginx(nginx, *hop, folder))
            for hop in ((inner, upstream), (outer, inner))
        ]
        lanes += lanes_of("nginx", outer, tools | INFERENCE, *hops)
        processes["nginx, one hop"] = hops[0]
    for size, works in zip(SIZES, ([CALL], [CALL_500, LISTING]), strict=True):
        port = free_port()
        proxy = processes[f"FastMCP, {size} tools"] = stack.enter_context(
            peers.fastmcp(port, upstream, size, folder)
        )
        lanes += lanes_of("FastMCP", port, {work: tools[work] for work in works}, proxy)
    if smg := shutil.which(options.smg):
        port = free_port()
        processes["smg"] = stack.enter_context(peers.smg(smg, port, [upstream], folder))
        until(lambda: peers.healthy_workers(f"http://127.0.0.1:{port}"), 60)
        lanes += lanes_of("smg", port, INFERENCE, processes["smg"])
    if litellm := shutil.which(options.litellm):
        port = free_port()
        processes["LiteLLM"] = stack.enter_context(peers.litellm(litellm, port, upstream, folder))
        lanes += lanes_of("LiteLLM", port, INFERENCE, processes["LiteLLM"])
    return lanes, processes


def measure(lanes, rounds, seconds):
    """The median of each figure, by work, router and clients. Routers take turns within a round."""
    for lane in lanes:
        clients.drive(lane.url, [lane.request], 2, 0.3)
    samples = defaultdict(list)
    for _ in range(rounds):
        for count in CLIENTS:
            for lane in lanes:
                outcome = clients.drive(lane.url, [lane.request], count, seconds, lane.processes)
                units = clients.CHUNKS if lane.work == CHUNK else 1
                samples[lane.work, lane.router, count].append(
                    (
                        outcome.cpu / units,
                        outcome.latency / units,
                        outcome.rate * units,
                        outcome.wakeups / units,
                    )
                )
    return {key: clients.Outcome(*map(median, zip(*rows, strict=True))) for key, rows in samples.items()}


def print_results(lanes, results):
    def cells(lane):
        ours = [results[lane.work, lane.router, count] for count in CLIENTS]
        floors = [results[lane.work, DIRECT, count] for count in CLIENTS]
        yield " / ".join(f"{one.cpu * 1e6:,.0f}" for one in ours)
        added = (one.latency - floor.latency for one, floor in zip(ours, floors, strict=True))
        yield " / ".join(f"{seconds * 1000:,.2f}" for seconds in added)
        yield " / ".join(f"{one.rate:,.0f}" for one in ours)
        yield " / ".join(f"{one.wakeups:.1f}" for one in ours)

    print_table(
        ["1 client / 32 clients", "router", "CPU, µs", "added latency, ms", "a second", "wake-ups"],
        [[lane.work, lane.router, *cells(lane)] for lane in lanes if lane.router != DIRECT],
    )
    rows = []
    for work, router, peer, targets in TARGETS:
        if (work, peer, 1) in results and (work, router, 1) in results:
            ratios = [results[work, router, count].cpu / results[work, peer, count].cpu for count in CLIENTS]
            rows.append([work, router, peer, *map(verdict, ratios, targets)])
    for router in TOOL_ROUTERS.values():
        if (CALL, router, 1) in results and (CALL_500, router, 1) in results:
            ratios = [results[CALL_500, router, n].cpu / results[CALL, router, n].cpu for n in CLIENTS]
            rows.append([CALL_500, router, "5 tools", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["ratio of CPU", "router", "to", "1 client", "32 clients"], rows)
    for router in (each for each in (*AGENT_APIS.values(), STORING) if (AGENT, each, 1) in results):
        is_met = max(results[AGENT, router, count].cpu for count in CLIENTS) <= AGENT_TARGET_SECONDS
        print(f"{router}: {AGENT} in {AGENT_TARGET_SECONDS * 1000:.0f} ms, {'met' if is_met else 'missed'}")


def verdict(ratio, target):
    if target is None:
        return fraction(ratio)
    return f"{fraction(ratio)} ({fraction(target)}: {'met' if ratio <= target else 'missed'})"


def fraction(ratio):
    return f"1/{1 / ratio:.3g}" if ratio < 1 else f"{ratio:.2g}"


def main():
    parser = command_line(__doc__)
    parser.add_argument("--litellm", default="litellm", help="best in a virtual environment of its own")
    parser.add_argument("--smg", default="smg")
    parser.add_argument("--nginx", default="nginx")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="for each figure in each round")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="only the work whose name holds this, or one of these"
    )
    options = parser.parse_args()
    print(hardware())
    with new_fleet() as fleet, ExitStack() as stack:
        upstream = free_port()
        stack.enter_context(peers.serving([*FAST, "--port", upstream], upstream, fleet.home))
        ours, processes, join_seconds = start_hostler(fleet, upstream)
        theirs, peer_processes = start_peers(stack, options, upstream, fleet.home)
        works = [
            work
            for work in (CALL, CALL_500, LISTING, *INFERENCE)
            if any(map(work.__contains__, options.only))
        ]
        lanes = [lane for work in works for lane in ours + theirs if lane.work == work]
        print_results(lanes, measure(lanes, options.rounds, options.seconds))
        print_table(
            ["process", "memory afterwards, MB"],
            [[name, f"{clients.megabytes(one):.0f}"] for name, one in (processes | peer_processes).items()],
        )
        print(f"A node has joined {join_seconds:.1f} s after its start.")


if __name__ == "__main__":
    main()
