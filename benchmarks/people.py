"""What signing in adds to a request, and whether a crowd's personal servers stay within their bounds.

    python -m benchmarks.people

The callers take short turns on one master and one node, and each is charged for the CPU of both meanwhile.
The crowd runs the real `server-memory`, so it needs Node on PATH, and `npm install` in tests/real.
"""

import asyncio
import json
import random
import shutil
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import repeat
from statistics import median

import psutil
import uvloop

from benchmarks import clients
from benchmarks.data_path import CALL, CHAT, CLIENTS, LIMITED
from benchmarks.keys import take_turn
from benchmarks.report import against, command_line, hardware, mean_and_p95, print_table
from benchmarks.rig import FAST, fast_llama, new_fleet, process_of
from tests.fakes.provider import FakeProvider
from tests.real.test_reference_servers import script
from tests.support.people import Browser, McpClient, sign_on
from tests.support.processes import until
from tests.support.router import rpc_request

TARGET = 1.10
NAMED, OWN_KEY, SESSION, TOKEN = "a named key", "a person's key", "a session", "an MCP client's token"
WITH_SECRET = "tool call, to a server with a secret"
MAX_SERVERS, IDLE_SECONDS = 64, 60
PERMISSIONS = {"allow": "inference,tools", **{name: LIMITED[name] for name in LIMITED.keys() - {"expires"}}}


def signed_in(master, provider, name):
    provider.set_account(name, ["staff"])
    return Browser(master.url, name).sign_in()


async def cpu_for_each(master, node, requests, count, turns):
    """The CPU for each request, by caller."""
    processes, shuffle = [process_of(master), process_of(node)], random.Random(1).sample
    sent, spent = Counter(), Counter()
    async with clients.session(master.url) as http:
        for request in requests.values():
            await take_turn(http, repeat(request), count)
        for _ in range(turns):
            for caller in shuffle(list(requests), len(requests)):
                began = clients.cpu_seconds(processes)
                sent[caller] += await take_turn(http, repeat(requests[caller]), count)
                spent[caller] += clients.cpu_seconds(processes) - began
    return {caller: spent[caller] / sent[caller] for caller in requests}


def measure_cpu(fleet, provider, options):
    shared = {"command": FAST[0], "args": [FAST[1]]}
    models = {"chat": {"router_gpus": 0}, "tools.mcp.json": {"mcpServers": {"S": shared}}}
    models["tools-own.mcp.json"] = {"mcpServers": {"S": {**shared, "env": {"TOKEN": "${secret:TOKEN}"}}}}
    master = fleet.master(auth=sign_on(provider, {"staff": PERMISSIONS}))
    node = fleet.node("a", models, llama=fast_llama(fleet))
    ann = [signed_in(master, provider, f"person-{number}") for number in range(options.people)][-1]
    ann.set_secret("TOKEN", "of-ann")
    callers = {NAMED: master.add_key("bot", **PERMISSIONS), OWN_KEY: ann.add_key()}
    callers[SESSION] = ann.http.cookies["hostler_session"]
    token = McpClient(master.url, "tools").tokens_from(ann)["access_token"]
    chat, call = clients.chat("chat"), clients.tool_call("/router/mcp/tools")
    works = {
        CHAT: {name: replace(chat, role=secret) for name, secret in callers.items()},
        CALL: {name: replace(call, role=secret) for name, secret in {**callers, TOKEN: token}.items()},
    }
    works[CALL][WITH_SECRET] = replace(call, role=callers[OWN_KEY], path="/router/mcp/tools-own")
    ratios = defaultdict(list)
    for _ in range(options.rounds):
        for work, requests in works.items():
            for count in CLIENTS:
                cpu = uvloop.run(cpu_for_each(master, node, requests, count, options.turns))
                for caller in requests:
                    ratios[work, caller, count].append(cpu[caller] / cpu[NAMED])

    def cell(work, caller):
        if caller not in works[work]:
            return ""
        return " / ".join(against(median(ratios[work, caller, count]), TARGET) for count in CLIENTS)

    rows = [[caller, *(cell(work, caller) for work in works)] for caller in (OWN_KEY, SESSION, TOKEN)]
    print_table([f"CPU to that of {NAMED}, at 1 client / 32 clients", *works], rows)
    own = " / ".join(f"{median(ratios[CALL, WITH_SECRET, count]):.2f}" for count in CLIENTS)
    print(f"A {WITH_SECRET}, to one on a shared server: {own}\n")


def servers_of(node):
    """The processes of `server-memory`, without their keepers."""
    found = []
    for process in process_of(node).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if process.cmdline()[1:] == [script("memory")] else []
    return found


async def use_own_servers(http, key, name, waits, refusals):
    """Saves a note on each of two servers, and checks that each then has that note and no other."""

    async def call(tool, **arguments):
        body, began = (
            rpc_request("tools/call", {"name": tool, "arguments": arguments})[0],
            time.perf_counter(),
        )
        while True:
            async with http.post("/router/mcp/memory", json=body, headers=clients.headers(key)) as reply:
                if reply.status != 503:
                    waits.append(time.perf_counter() - began)
                    return json.loads((await reply.json())["result"]["content"][0]["text"])
            refusals.append(tool)
            await asyncio.sleep(int(reply.headers["Retry-After"]))

    for server in "ab":
        await call(
            f"{server}_create_entities",
            entities=[{"name": name + server, "entityType": "note", "observations": []}],
        )
        graph = await call(f"{server}_read_graph")
        assert [entity["name"] for entity in graph["entities"]] == [name + server], graph


async def run_crowd(master, node, keys):
    waits, refusals, most, megabytes = [], [], 0, 0
    async with clients.session(master.url) as http:
        crowd = asyncio.gather(
            *(use_own_servers(http, key, name, waits, refusals) for name, key in keys.items())
        )
        while not crowd.done():
            servers = await asyncio.to_thread(servers_of, node)
            most, megabytes = (
                max(most, len(servers)),
                max(megabytes, await asyncio.to_thread(megabytes_of_children, node)),
            )
            await asyncio.wait([crowd], timeout=1)
        await crowd
    return waits, refusals, most, megabytes


def megabytes_of_children(node):
    total = 0
    for process in process_of(node).children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().uss / 2**20
    return total


def measure_crowd(fleet, provider, options):
    memory = {"command": shutil.which("node"), "args": [script("memory")]}
    memory["env"] = {"MEMORY_FILE_PATH": "${personFolder}/memory.jsonl"}
    models = {"memory.mcp.json": {"mcpServers": {name: {**memory, "prefix": f"{name}_"} for name in "ab"}}}
    master = fleet.master(auth=sign_on(provider))
    node = fleet.node("a", models, limits={"personal_idle_timeout": IDLE_SECONDS})
    keys = {
        name: signed_in(master, provider, name).add_key()
        for name in map("person-{}".format, range(options.people))
    }
    master.admin("load", model="memory").raise_for_status()
    before, began = clients.megabytes(process_of(node)), time.perf_counter()
    waits, refusals, most, megabytes = uvloop.run(run_crowd(master, node, keys))
    ended, after = time.perf_counter(), clients.megabytes(process_of(node))
    until(lambda: not servers_of(node), 2 * IDLE_SECONDS)
    print_table(
        [f"{options.people} people at once, with two servers each", "measured", "bound"],
        [
            ["servers running at once", most, MAX_SERVERS],
            ["their memory with their keepers', MB", f"{megabytes:,.0f}", ""],
            ["the node's own memory, before and after, MB", f"{before:.0f}, {after:.0f}", ""],
            ["seconds until all were served", f"{ended - began:.0f}", ""],
            ["seconds for a call: mean, p95", "{:.1f}, {:.1f}".format(*mean_and_p95(waits)), ""],
            [f"503s, each tried again, in {len(waits)} calls", len(refusals), ""],
            [
                "seconds from the last call until none ran",
                f"{time.perf_counter() - ended:.0f}",
                f"{IDLE_SECONDS} + 1, and their exit",
            ],
        ],
    )


def main():
    parser = command_line(__doc__)
    parser.add_argument("--people", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=12, help="for each figure in each round")
    parser.add_argument("--only", choices=["cpu", "crowd"])
    options = parser.parse_args()
    print(hardware())
    for name, measure in (("cpu", measure_cpu), ("crowd", measure_crowd)):
        if options.only in (None, name):
            with FakeProvider() as provider, new_fleet() as fleet:
                measure(fleet, provider, options)


if __name__ == "__main__":
    main()
