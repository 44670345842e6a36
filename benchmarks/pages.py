"""Open dashboards, as the master sees them: the same requests as the page's, at the same pace."""

import asyncio
import time
from itertools import count, cycle, islice

import uvloop

from benchmarks import clients

# Each page asks for these, with the seconds between two askings, and for those of its view.
EVERY_PAGE = [("dashboard/changes?", 1), ("dashboard/visitor?", 10)]
VIEWS = {
    "fleet": [],
    "models": [],
    "requests": [("requests?limit=100&", 2)],
    "keys": [("dashboard/keys?", 10), ("usage?by=hour&since=24h&", 10), ("usage?since=24h&", 10)],
    "playground": [("dashboard/models?", 5)],
}
WHOLE_LISTINGS = [[("nodes?", 1), ("models?", 1)]]  # one page that asks for everything each time
WARM_UP_SECONDS = 4


def dashboards(number):
    return [EVERY_PAGE + view for view in islice(cycle(VIEWS.values()), number)]


def cost(url, process, pages, traffic, seconds):
    """The master's share of a core, and the bytes a second that the pages read, once they are open.

    `traffic` is the requests to send in turn, and how many a second.
    """
    received = []

    async def poll(http, route, pause, delay):
        await asyncio.sleep(delay)
        after = ""
        while True:
            async with http.get(f"/router/v1/{route}{after}", headers=clients.headers("admin")) as reply:
                reply.raise_for_status()
                received.append(len(await reply.read()))
                if cursor := (await reply.json()).get("cursor"):
                    after = f"after={cursor}"
            await asyncio.sleep(pause)

    async def send(http, requests, rate):
        began = time.perf_counter()
        for number, request in zip(count(), cycle(requests)):
            await asyncio.sleep(began + number / rate - time.perf_counter())
            await clients.send(http, request)

    async def run():
        async with clients.session(url) as http, asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(poll(http, route, pause, number / len(pages)))
                for number, page in enumerate(pages)
                for route, pause in page
            ]
            if traffic:
                tasks.append(group.create_task(send(http, *traffic)))
            await asyncio.sleep(WARM_UP_SECONDS)
            received.clear()
            before = clients.cpu_seconds([process])
            await asyncio.sleep(seconds)
            spent = clients.cpu_seconds([process]) - before
            for task in tasks:
                task.cancel()
        return spent / seconds, sum(received) / seconds

    return uvloop.run(run())
