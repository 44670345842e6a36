"""A search transform for FastMCP 4 that also matches stems, typos and meaning."""

import asyncio
import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mcp_tool_router._examples import Examples, checked_examples
from mcp_tool_router._extras import import_extra
from mcp_tool_router._learned import Learned
from mcp_tool_router._router import ToolRouter
from mcp_tool_router._words import Match
from mcp_tool_router.embedders import Embedder, cached_embedder

import_extra("fastmcp", "fastmcp")

from fastmcp.server.transforms.search.bm25 import BM25SearchTransform  # noqa: E402
from fastmcp.tools import Tool  # noqa: E402

CACHED_CATALOGS = 4  # callers with different rights see different tools


class RouterSearchTransform(BM25SearchTransform):
    """Lists `search_tools` and `call_tool` in place of a server's catalog.

    >>> mcp.add_transform(RouterSearchTransform(max_results=8, always_visible=["ping"]))
    """

    def __init__(
        self,
        *,
        max_results: int = 5,
        always_visible: list[str] | None = None,
        match: Match = "fuzzy",
        embed: Embedder | None = None,
        min_similarity: float | None = None,
        search_tool_name: str = "search_tools",
        call_tool_name: str = "call_tool",
        search_result_serializer: Any = None,
        learned: Learned | None = None,
        examples: Examples | None = None,
    ) -> None:
        if max_results < 1:
            raise ValueError("max_results must be at least 1")
        super().__init__(
            max_results=max_results,
            always_visible=always_visible,
            search_tool_name=search_tool_name,
            call_tool_name=call_tool_name,
            search_result_serializer=search_result_serializer,
        )
        # This also refuses bad options now, and not at the first search.
        self.learned = ToolRouter([], match=match, embed=embed, learned=learned).learned
        self._options: dict[str, Any] = {
            "max_tools": max_results,
            "match": match,
            "embed": embed and cached_embedder(embed),
            "min_similarity": min_similarity,
        }
        self._examples = checked_examples(examples)
        self._embedding: threading.Thread | None = None
        self._routers: OrderedDict[str, ToolRouter] = OrderedDict()
        self._lock = threading.Lock()

    def embed_ahead(self, tools: Sequence[Tool]) -> None:
        """Begins to embed a catalog, unless another is being embedded. A search then need not wait for it."""
        if self._options["embed"] and not (self._embedding and self._embedding.is_alive()):
            searched = {tool.name: tool for tool in tools if tool.name not in self._always_visible}
            # A daemon, so that a large catalog cannot hold up the exit.
            self._embedding = threading.Thread(target=self._embed_catalog, args=[searched], daemon=True)
            self._embedding.start()

    async def transform_tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        self.embed_ahead(tools)
        return await super().transform_tools(tools)

    def _embed_catalog(self, tools: dict[str, Tool]) -> None:
        with suppress(Exception):  # The first search tries again, and its caller is told the cause.
            self._router_for(tools).embed_catalog()

    async def _search(self, tools: Sequence[Tool], query: str) -> Sequence[Tool]:
        by_name = {tool.name: tool for tool in tools}
        router = await asyncio.to_thread(self._router_for, by_name)
        return [by_name[name] for name in await self._rank(router, query)]

    async def _rank(self, router: ToolRouter, query: str) -> list[str]:
        return [name for name, _ in await asyncio.to_thread(router.rank, query, limit=self._max_results)]

    def _router_for(self, tools: dict[str, Tool]) -> ToolRouter:
        content = json.dumps(
            [(tool.name, tool.description, tool.parameters) for tool in tools.values()], default=str
        )
        with self._lock:
            if content not in self._routers:
                examples = {name: each for name, each in self._examples.items() if name in tools}
                self._routers[content] = ToolRouter(tools.values(), examples=examples, **self._options)
            self._routers.move_to_end(content)
            if len(self._routers) > CACHED_CATALOGS:
                self._routers.popitem(last=False)
            router = self._routers[content]
        router.learned = self.learned
        return router
