"""The prompts that masters have lately sent to this node, as hashes, and which of them still run. No I/O."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice

from hostler_common.rpc.route_pb2 import Request, SentPrompt, SentPrompts

MAX_PROMPTS = 2000
GATHER_SECONDS = 0.02  # On a busy node, the changes of this long share a message.


@dataclass(eq=False, slots=True)
class RunningPrompt:
    session: str  # It names the connection that the request came by.
    local_id: str
    unread_tokens: int


class PromptLog:
    """The handler writes it, and each uplink tells its master what the others have sent."""

    def __init__(self) -> None:
        self._added = 0
        self._recent: deque[tuple[str, SentPrompt]] = deque(maxlen=MAX_PROMPTS)
        self._running: set[RunningPrompt] = set()
        self._has_news: dict[str, asyncio.Event] = {}  # It has an event for each session that is being told.

    def begin(self, request: Request, session: str) -> RunningPrompt:
        self._recent.append((session, SentPrompt(local_id=request.local_id, prefixes=request.infer.prefixes)))
        self._added += 1
        self._running.add(running := RunningPrompt(session, request.local_id, request.infer.unread_tokens))
        self._tell_all_but(session)
        return running

    def note_first_token(self, running: RunningPrompt) -> None:
        running.unread_tokens = 0
        self._tell_all_but(running.session)

    def end(self, running: RunningPrompt) -> None:
        self._running.remove(running)
        self._tell_all_but(running.session)

    async def keep_telling(self, session: str, tell: Callable[[SentPrompts], Awaitable[None]]) -> None:
        """Tells a session of all that is in the log, and then of each change that another session makes."""
        has_news = self._has_news[session] = asyncio.Event()
        told = 0
        try:
            while True:
                if self._recent:
                    latest, told = islice(reversed(self._recent), self._added - told), self._added
                    news = SentPrompts(
                        prompts=[prompt for sender, prompt in latest if sender != session][::-1]
                    )
                    for running in self._running:
                        if running.session != session:
                            news.loads[running.local_id].requests += 1
                            news.loads[running.local_id].unread_tokens += running.unread_tokens
                    await tell(news)
                    # A lone request's end is told at once, as its next turn may come by another master.
                    if len(self._running) > 1:
                        await asyncio.sleep(GATHER_SECONDS)
                await has_news.wait()
                has_news.clear()
        finally:
            del self._has_news[session]

    def _tell_all_but(self, session: str) -> None:
        for other, has_news in self._has_news.items():
            if other != session:
                has_news.set()
