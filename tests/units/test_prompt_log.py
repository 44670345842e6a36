"""What a node tells each master of the others' requests."""

import asyncio

from hostler_common.rpc.route_pb2 import Request
from hostler_common.tasks import race
from hostler_node.wire import prompt_log


async def test_the_end_of_a_lone_request_is_not_held_back(monkeypatch):
    """The other master would take the replica for busy, and send the conversation's next turn elsewhere."""
    monkeypatch.setattr(prompt_log, "GATHER_SECONDS", 3600)
    log, told = prompt_log.PromptLog(), asyncio.Queue()
    running = log.begin(Request(local_id="M"), "first")

    async def loads_before_and_after():
        before = await told.get()
        log.end(running)
        return [news.loads["M"].requests for news in (before, await told.get())]

    async with asyncio.timeout(10):
        assert await race(log.keep_telling("second", told.put), loads_before_and_after()) == [1, 0]
