"""Ranks a tool list against a question, off the event loop."""

import asyncio
import copy
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from hostler_common.config.settings import Ranking
from hostler_common.errors import Unavailable
from hostler_node.tools.selection.embedding_model import EmbeddingModel
from hostler_node.tools.selection.examples import ExampleSet, ToolExamples
from hostler_node.tools.selection.index import Index
from hostler_node.tools.tool_list import Tool, ToolList
from mcp_tool_router import Embedder, Learned, ToolRouter
from mcp_tool_router.credit import Review

BATCH = 64  # Questions have the model between batches.
SMALL_CATALOG = 300  # It is in tools, which take about 3 ms each to embed.
SMALL_CATALOG_SECONDS = 10
LARGE_CATALOG_SECONDS = 0.2
REMOTE_QUESTIONS = 16
MAX_TRIES_AHEAD = 3  # After that, only a question has a catalog embedded again.


@dataclass
class _Indexes:
    by_keywords: Index | None = None  # It is kept only while meaning cannot answer.
    by_meaning: Index | None = None
    embed: Embedder | None = None  # that of `by_meaning`


class Ranker:
    """Owns the ranking threads, and the indexes of each tool list that is still in use."""

    def __init__(
        self, options: Ranking, model: EmbeddingModel, examples: ToolExamples, on_change: Callable[[], None]
    ) -> None:
        self.options = options
        self.error = ""
        self._model = model
        self._examples = examples
        self._on_change = on_change
        # Models may share a tool list, and have their examples under different names.
        self._indexes: WeakKeyDictionary[ToolList, dict[tuple[str, ...], _Indexes]] = WeakKeyDictionary()
        # One thread: ranking holds the GIL, and an embedding model uses every core by itself.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ranking")
        self._remote_workers = ThreadPoolExecutor(REMOTE_QUESTIONS, thread_name_prefix="ranking")
        self._keyword_builder = ThreadPoolExecutor(1, thread_name_prefix="keywords")
        # There are two, so that a small catalog need not wait for a large one.
        self._catalog_workers = ThreadPoolExecutor(2, thread_name_prefix="catalogs")

    def close(self) -> None:
        self._model.closed.set()
        for workers in (self._worker, self._remote_workers, self._keyword_builder, self._catalog_workers):
            workers.shutdown(wait=False, cancel_futures=True)

    def prepare(self, tool_list: ToolList, subjects: Collection[str]) -> None:
        """Begins to embed a catalog, ahead of its first question."""
        indexes, examples = self._indexes_of(tool_list, subjects)
        if indexes.by_meaning is None or indexes.by_meaning.failures < MAX_TRIES_AHEAD:
            self._by_meaning(tool_list, indexes, examples)

    async def review(
        self,
        tool_list: ToolList,
        subjects: Collection[str],
        query: str,
        history: Sequence[str],
        limit: int,
        learned: Learned | None,
    ) -> Review:
        """Ranks the tools for a question. Without `learned`, the result has only the ranking."""

        def ask(shared: ToolRouter) -> Review:
            router = copy.copy(shared)  # Models may share a router, and have learned different things.
            router.learned = learned or Learned()
            if learned is not None:
                return router.review(query, history, limit=limit)
            return Review([name for name, _ in router.rank(query, history, limit=limit)])

        loop, (indexes, examples) = asyncio.get_running_loop(), self._indexes_of(tool_list, subjects)
        if (index := self._by_meaning(tool_list, indexes, examples)) and (router := await index.router()):
            workers = self._remote_workers if self._model.is_remote else self._worker
            try:
                review = await loop.run_in_executor(workers, partial(self._unless_away, ask, router))
            except Exception as error:  # Only this question goes without, as it may be the cause.
                self._report_failure("the last question was ranked by keywords alone", error)
            else:
                self._report("")
                indexes.by_keywords = None
                return review
        indexes.by_keywords = index = indexes.by_keywords or Index(self._keyword_builder, None)
        tools = list(tool_list.tools.values())
        index.update(examples, partial(_router, tools, examples, None), self._on_change)
        if (router := await index.router()) is None:
            raise Unavailable("the tools could not be indexed; the node's log has the cause")
        return await loop.run_in_executor(self._worker, ask, router)

    def _unless_away(self, ask: Callable[[ToolRouter], Review], router: ToolRouter) -> Review:
        """Keeps the questions that waited for a thread from each waiting for a model that has gone."""
        if self._model.embed is None:
            raise Unavailable("the embedding model is away")
        return ask(router)

    def _indexes_of(
        self, tool_list: ToolList, subjects: Collection[str]
    ) -> tuple[_Indexes, tuple[ExampleSet, ...]]:
        names = tuple(subjects) if self._examples.model else ()
        indexes = self._indexes.setdefault(tool_list, {}).setdefault(names, _Indexes())
        return indexes, self._examples.of(names)

    def _by_meaning(
        self, tool_list: ToolList, indexes: _Indexes, examples: tuple[ExampleSet, ...]
    ) -> Index | None:
        if (embed := self._model.embed) is None:
            return None
        if indexes.by_meaning is None or indexes.embed is not embed:
            is_small = len(tool_list.tools) <= SMALL_CATALOG
            seconds = SMALL_CATALOG_SECONDS if is_small else LARGE_CATALOG_SECONDS
            indexes.by_meaning, indexes.embed = Index(self._catalog_workers, seconds), embed
        loop = asyncio.get_running_loop()
        build = partial(self._embed_catalog, weakref.ref(tool_list), examples, embed, loop)
        indexes.by_meaning.update(examples, build, self._note_embedded)
        return indexes.by_meaning

    def _embed_catalog(
        self,
        tool_list: Callable[[], ToolList | None],
        examples: Sequence[ExampleSet],
        embed: Embedder,
        loop: asyncio.AbstractEventLoop,
    ) -> ToolRouter | None:
        """Runs in a thread. It gives up on a list that has been replaced, and when the node stops."""

        def is_wanted() -> bool:
            return tool_list() is not None and not self._model.closed.is_set()

        def in_batches(texts: Sequence[str], *, query: bool) -> list[Any]:
            vectors: list[Any] = []
            for start in range(0, len(texts), BATCH):
                if not (query or is_wanted()):
                    raise Unavailable("the catalog is no longer needed")
                vectors += list(embed(texts[start : start + BATCH], query=query))
            return vectors

        try:
            router = _router(_tools_in(tool_list()), examples, in_batches)
            router.embed_catalog()
        except Exception as error:
            if is_wanted():
                loop.call_soon_threadsafe(
                    self._report_failure, "a catalog is ranked by keywords alone", error
                )
            return None
        return router

    def _note_embedded(self) -> None:
        self.error = ""
        self._on_change()  # Its examples may have changed meanwhile.

    def _report_failure(self, effect: str, error: Exception) -> None:
        if self._model.embed is not None:  # Otherwise the model's own error says why.
            self._report(f"{effect}: {error}")

    def _report(self, error: str) -> None:
        if error != self.error:
            self.error = error
            self._on_change()


def _tools_in(tool_list: ToolList | None) -> list[Tool]:
    return list(tool_list.tools.values()) if tool_list else []


def _router(tools: list[Tool], sets: Sequence[ExampleSet], embed: Embedder | None) -> ToolRouter:
    """Only these tools' examples count, so that a ranking shows nothing of a key's hidden tools."""
    names = {tool["name"] for tool in tools}
    examples = {name: each for found in sets for name, each in found.by_tool.items() if name in names}
    return ToolRouter(tools, embed=embed, examples=examples)
