"""The wait for a first token when agents share many replicas, beside smg's `cache_aware` policy.

    python -m benchmarks.routing --smg PATH/TO/smg

The routers and Hostler's nodes are real, and the replicas are simulated. Each router has its own.
"""

import asyncio
import json
import shutil
from contextlib import ExitStack, asynccontextmanager
from itertools import cycle

import uvloop
from aiohttp import web

from benchmarks import clients, peers
from benchmarks.agent_workload import SLOTS, SimulatedReplica, conversations
from benchmarks.report import against, command_line, hardware, mean_and_p95, print_table
from benchmarks.rig import new_fleet
from tests.support.processes import free_port, until

TARGET = 0.9


class Servers:
    """Serves one simulated replica on each of its ports."""

    def __init__(self, count):
        self.ports = [free_port() for _ in range(count)]
        self.empty()

    def empty(self):
        self.replicas = {port: SimulatedReplica() for port in self.ports}

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=2**24)
        app.add_routes([web.post("/v1/chat/completions", self._chat)])
        app.add_routes(
            [
                web.get(path, self._about)
                for path in ("/health", "/v1/models", "/get_server_info", "/get_model_info")
            ]
        )
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=0.1)).setup()
        for port in self.ports:
            await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def _about(self, _):
        return web.json_response({"data": [{"id": "chat", "object": "model"}], "served_model_name": "chat"})

    async def _chat(self, request):
        body, response = (
            await request.json(),
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}),
        )

        async def first_token():
            event = {"model": "chat", "choices": [{"index": 0, "delta": {"content": "neigh"}}]}
            await response.prepare(request)
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        replica = self.replicas[request.transport.get_extra_info("sockname")[1]]
        await replica.answer(body["messages"], body["max_tokens"], first_token)
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def start_hostler(stack, ports, master_count):
    """Returns each master's URL. With several, a conversation's turns go to each in turn."""
    fleet = stack.enter_context(new_fleet())
    masters = [fleet.master(f"master-{number}") for number in range(master_count)]
    for port in ports:
        model = {"engine": "external", "url": f"http://127.0.0.1:{port}/v1", "parallel": SLOTS}
        fleet.node(f"node-{port}", {"chat.model.yaml": model})
    until(
        lambda: all(len(master.rows(loaded=True, public_id="chat")) == len(ports) for master in masters), 60
    )
    return [master.url for master in masters]


def start_smg(stack, ports, program):
    fleet, port = stack.enter_context(new_fleet()), free_port()
    stack.enter_context(peers.smg(program, port, ports, fleet.home))
    url = f"http://127.0.0.1:{port}"
    until(lambda: peers.healthy_workers(url) == len(ports), 60)
    return [url]


async def converse(urls, turns):
    waits = []
    for url, turn in zip(cycle(urls), turns):
        await asyncio.sleep(turn.pause)
        async with clients.session(url) as http:
            body = {"model": "chat", "messages": turn.messages, "max_tokens": turn.reply_tokens}
            waits.append((await clients.first_token(http, body))[0])
    return waits


async def measure(start, count, seeds):
    """Returns the mean and p95 wait, and the tokens read for each turn."""
    servers, waits, read, stack = Servers(count), [], 0, ExitStack()
    async with servers.serving():
        try:
            urls = await asyncio.to_thread(start, stack, servers.ports)
            for seed in seeds:
                servers.empty()
                for each in await asyncio.gather(
                    *(converse(urls, turns) for turns in conversations(seed, count))
                ):
                    waits += each
                read += sum(replica.tokens_read for replica in servers.replicas.values())
        finally:
            await asyncio.to_thread(stack.close)
    return *mean_and_p95(waits), read / len(waits)


def main():
    parser = command_line(__doc__)
    parser.add_argument("--smg", default=shutil.which("smg"), required=not shutil.which("smg"))
    parser.add_argument("--replicas", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    print(hardware())
    routers = {
        "smg": lambda stack, ports: start_smg(stack, ports, options.smg),
        "Hostler": lambda stack, ports: start_hostler(stack, ports, 1),
        "Hostler, two masters": lambda stack, ports: start_hostler(stack, ports, 2),
    }
    rows = []
    for count in options.replicas:
        results = {name: uvloop.run(measure(start, count, options.seeds)) for name, start in routers.items()}
        for name, (mean, p95, read) in results.items():
            ratio = "" if name == "smg" else against(mean / results["smg"][0], TARGET)
            rows.append([count, name, f"{mean * 1000:,.0f}", f"{p95 * 1000:,.0f}", f"{read:,.0f}", ratio])
    print_table(["replicas", "router", "mean, ms", "p95, ms", "tokens read a turn", "ratio of means"], rows)


if __name__ == "__main__":
    main()
