"""Ranks a tool list against a question, off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Ranking
from hostler_node.tools.tool_list import Tool, ToolList
from mcp_tool_router import Embedder, Learned, ToolRouter
from mcp_tool_router.credit import Review
from mcp_tool_router.embedders import DEFAULT_ONNX_MODEL, cached_embedder, named_embedder

log = logging.getLogger("hostler.node")

RETRY_BACKOFF = Backoff(5, 600)
BATCH = 64
SMALL_CATALOG = 300  # It is in tools, which take about 3 ms each to embed.
SMALL_CATALOG_SECONDS = 10
LARGE_CATALOG_SECONDS = 0.2


class _Embedding(NamedTuple):
    router: asyncio.Future[ToolRouter | None]
    awaited_until: float


class Ranker:
    """Owns the ranking threads, the embedding model, and an index for each tool list still in use."""

    def __init__(self, options: Ranking) -> None:
        self.options = options
        self._model_name = options.embedding_model or (
            DEFAULT_ONNX_MODEL if options.matches_by_meaning else ""
        )
        self._embedder_name = options.embedder if "embedder" in options.model_fields_set else None
        self._embed: Embedder | None = None
        self._by_keywords: WeakKeyDictionary[ToolList, ToolRouter] = WeakKeyDictionary()
        self._embeddings: WeakKeyDictionary[ToolList, _Embedding] = WeakKeyDictionary()
        self._closed = threading.Event()
        # One thread: ranking holds the GIL, and an embedding model uses every core by itself.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ranking")
        # There are two, so that a small catalog need not wait for a large one.
        self._catalog_workers = ThreadPoolExecutor(2, thread_name_prefix="catalogs")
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
        for workers in (self._worker, self._catalog_workers):
            workers.shutdown(wait=False, cancel_futures=True)

    async def review(
        self, tool_list: ToolList, query: str, history: Sequence[str], limit: int, learned: Learned | None
    ) -> Review:
        """Ranks the tools for a question. Without `learned`, the result has only the ranking."""

        def ask(router: ToolRouter) -> Review:
            router.learned = learned or Learned()  # models may share a tool list, and this thread is alone
            if learned is not None:
                return router.review(query, history, limit=limit)
            return Review([name for name, _ in router.rank(query, history, limit=limit)])

        by_meaning = await self._by_meaning(tool_list)
        return await self._loop.run_in_executor(self._worker, self._rank, tool_list, by_meaning, ask)

    async def _by_meaning(self, tool_list: ToolList) -> ToolRouter | None:
        """Returns None until the catalog is embedded. Only its first questions wait for that, and briefly."""
        if self._embed is None:
            return None
        if (embedding := self._embeddings.get(tool_list)) is None:
            tools = list(tool_list.tools.values())
            seconds = SMALL_CATALOG_SECONDS if len(tools) <= SMALL_CATALOG else LARGE_CATALOG_SECONDS
            router = self._loop.run_in_executor(self._catalog_workers, self._embed_catalog, tools)
            embedding = self._embeddings[tool_list] = _Embedding(router, self._loop.time() + seconds)
        if not embedding.router.done():
            await asyncio.wait(
                [embedding.router], timeout=max(embedding.awaited_until - self._loop.time(), 0)
            )
        if not embedding.router.done() or embedding.router.cancelled():
            return None
        if embedding.router.result() is None:
            self._embeddings.pop(tool_list, None)  # The next question tries again.
        return embedding.router.result()

    def _embed_catalog(self, tools: list[Tool]) -> ToolRouter | None:
        try:
            router = ToolRouter(tools, embed=self._embed_in_batches)
            router.rank("any question")
        except Exception as error:
            self._report_failure(error)
            return None
        return router

    def _embed_in_batches(self, texts: Sequence[str], *, query: bool) -> list[Any]:
        """Lets questions have the model between batches, and a node stop."""
        assert self._embed is not None
        starts = takewhile(lambda _: not self._closed.is_set(), range(0, len(texts), BATCH))
        return [
            vector for start in starts for vector in self._embed(texts[start : start + BATCH], query=query)
        ]

    def _rank(
        self, tool_list: ToolList, by_meaning: ToolRouter | None, ask: Callable[[ToolRouter], Review]
    ) -> Review:
        """Ranks in a thread.

        If the embedder fails, only this question goes without it, as the question may be the cause.
        """
        if by_meaning is not None:
            try:
                review = ask(by_meaning)
            except Exception as error:
                self._report_failure(error)
            else:
                self._report(self.status, "")
                self._by_keywords.pop(tool_list, None)
                return review
        if tool_list not in self._by_keywords:
            self._by_keywords[tool_list] = ToolRouter(tool_list.tools.values())
        return ask(self._by_keywords[tool_list])

    def _report_failure(self, error: Exception) -> None:
        if not self._closed.is_set():
            self._report(self.status, f"the last question was ranked by keywords alone: {error}"[:500])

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
