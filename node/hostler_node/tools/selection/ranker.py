"""Ranks a tool list against a question, off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from weakref import WeakKeyDictionary

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Ranking
from hostler_node.tools.tool_list import ToolList
from mcp_tool_router import Embedder, Learned, ToolRouter
from mcp_tool_router.credit import Review
from mcp_tool_router.embedders import DEFAULT_ONNX_MODEL, cached_embedder, named_embedder

log = logging.getLogger("hostler.node")

RETRY_BACKOFF = Backoff(5, 600)


class Ranker:
    """Owns the ranking thread, the embedding model, and an index for each tool list still in use."""

    def __init__(self, options: Ranking) -> None:
        self.options = options
        self._model_name = options.embedding_model or (
            DEFAULT_ONNX_MODEL if options.matches_by_meaning else ""
        )
        self._embedder_name = options.embedder if "embedder" in options.model_fields_set else None
        self._embed: Embedder | None = None
        self._routers: WeakKeyDictionary[ToolList, dict[Embedder | None, ToolRouter]] = WeakKeyDictionary()
        self._closed = threading.Event()
        # One thread: ranking holds the GIL, and an embedding model uses every core by itself.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ranking")
        self.status = f"keywords, while {self._model_name} loads" if self._model_name else "keywords"
        self.error = ""

    def start(self, on_change: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_change = on_change
        if self._model_name:
            # A daemon, so that a slow download cannot hold up shutdown.
            threading.Thread(target=self._load_model, name="embedder", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._worker.shutdown(wait=False, cancel_futures=True)

    async def review(
        self, tool_list: ToolList, query: str, history: Sequence[str], limit: int, learned: Learned | None
    ) -> Review:
        """Ranks the tools for a question. Without `learned`, the result has only the ranking."""

        def ask(router: ToolRouter) -> Review:
            router.learned = learned or Learned()  # models may share a tool list, and this thread is alone
            if learned is not None:
                return router.review(query, history, limit=limit)
            return Review([name for name, _ in router.rank(query, history, limit=limit)])

        return await self._loop.run_in_executor(self._worker, self._rank, tool_list, ask)

    def _rank(self, tool_list: ToolList, ask: Callable[[ToolRouter], Review]) -> Review:
        """Ranks in a thread.

        If the embedder fails, only this question goes without it, as the question may be the cause.
        """

        def rank_with(embed: Embedder | None) -> Review:
            routers = self._routers.setdefault(tool_list, {})
            if embed not in routers:
                routers[embed] = ToolRouter(tool_list.tools.values(), embed=embed)
            return ask(routers[embed])

        if self._embed is not None:
            try:
                review = rank_with(self._embed)
            except Exception as error:
                self._report(self.status, f"the last question was ranked by keywords alone: {error}"[:500])
            else:
                self._report(self.status, "")
                return review
        return rank_with(None)

    def _load_model(self) -> None:
        """Tries until it works, as the hub or the disk may be away for a while."""
        for failures in count(1):
            try:
                self._embed = cached_embedder(named_embedder(self._embedder_name, self._model_name))
            except Exception as error:
                self._report("keywords", f"ranking by keywords alone: {error}"[:500])
            else:
                self._report(f"keywords and meaning ({self._model_name})", "")
                return
            if self._closed.wait(RETRY_BACKOFF.delay(failures)):
                return

    def _report(self, status: str, error: str) -> None:
        if (status, error) == (self.status, self.error):
            return
        if error:
            log.warning("%s", error)
        self.status, self.error = status, error
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._on_change)
