"""Ranks a tool list against a question, off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

from hostler_common.config import Ranking
from hostler_node.tools.tool_list import ToolList
from mcp_tool_router import Embedder, ToolRouter
from mcp_tool_router.embedders import cached_embedder, sentence_transformers_embedder

log = logging.getLogger("hostler.node")


class Ranker:
    """Owns the ranking thread, the embedding model, and an index for each tool list still in use."""

    def __init__(self, options: Ranking) -> None:
        self.max_tools = options.max_tools
        self._model_name = options.embedding_model
        self._embed: Embedder | None = None
        self._routers: WeakKeyDictionary[ToolList, ToolRouter] = WeakKeyDictionary()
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
        self._worker.shutdown(wait=False, cancel_futures=True)

    async def best(self, tool_list: ToolList, query: str, history: Sequence[str], limit: int) -> list[str]:
        return await self._loop.run_in_executor(self._worker, self._rank, tool_list, query, history, limit)

    def _rank(self, tool_list: ToolList, query: str, history: Sequence[str], limit: int) -> list[str]:
        embed = self._embed
        router = self._routers.get(tool_list)
        if router is None or router.embed is not embed:
            router = self._routers[tool_list] = ToolRouter(tool_list.tools.values(), embed=embed)
        try:
            return [name for name, _ in router.rank(query, history, limit=limit)]
        except Exception as error:
            if embed is None:
                raise
            self._fall_back(error)
            return self._rank(tool_list, query, history, limit)

    def _load_model(self) -> None:
        try:
            self._embed = cached_embedder(sentence_transformers_embedder(self._model_name))
        except Exception as error:
            self._fall_back(error)
        else:
            self._report(f"keywords and meaning ({self._model_name})")

    def _fall_back(self, error: Exception) -> None:
        self._embed = None
        self.error = f"ranking by keywords alone: {error}"[:500]
        log.warning("%s", self.error)
        self._report("keywords")

    def _report(self, status: str) -> None:
        self.status = status
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._on_change)
