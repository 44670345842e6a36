"""`serve --learn`: teaches the proxy from each call that follows a search, and keeps that in a file."""

import asyncio
import sys
import time
from pathlib import Path
from typing import Any

import mcp_types
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.tools import ToolResult
from filelock import FileLock

from mcp_tool_router._learned import Learned
from mcp_tool_router._router import ToolRouter
from mcp_tool_router.credit import Question, RecentQuestions, Repeats
from mcp_tool_router.transform import RouterSearchTransform

LOCK_SECONDS = 5
_CALLER = ""  # the proxy has one key at most


class LearningSearch(RouterSearchTransform, Middleware):
    """A search that learns from calls. Add it to a server both as a transform and as middleware.

    The file is what has been learned. Each lesson is merged into it under a lock, so several proxies may
    share one, and deleting it starts afresh.
    """

    def __init__(self, file: Path, **options: Any) -> None:
        """Raises OSError or ValueError now, if the file could never be kept."""
        super().__init__(**options)
        self._file = file
        self._recent = RecentQuestions()
        self._repeats = Repeats()
        self._unsaved = Learned()
        self._saving = asyncio.Lock()
        self._warning = ""
        self.learned = self._save()

    async def on_call_tool(
        self,
        context: MiddlewareContext[mcp_types.CallToolRequestParams],
        call_next: CallNext[mcp_types.CallToolRequestParams, ToolResult],
    ) -> ToolResult:
        """`call_tool` sends its inner call through here again."""
        result, tool = await call_next(context), context.message.name
        if not result.is_error and tool not in (self._search_tool_name, self._call_tool_name):
            await self._learn(tool)
        return result

    async def _rank(self, router: ToolRouter, query: str) -> list[str]:
        review = await asyncio.to_thread(router.review, query, limit=self._max_results)
        question = Question(review, review.ranked, self._always_visible, True, time.monotonic())
        self._recent.note(_CALLER, question)
        return list(review.ranked)

    async def _learn(self, tool: str) -> None:
        now = time.monotonic()
        imprints = [question.review.imprint for question in self._recent.credit(_CALLER, tool, now)]
        if not (imprints := [each for each in imprints if self._repeats.admit(_CALLER, each, tool, now)]):
            return
        async with self._saving:
            try:
                for imprint in imprints:
                    self._unsaved.add(imprint, [tool])
                    await asyncio.to_thread(self.learned.add, imprint, [tool])
                self.learned, self._warning = await asyncio.to_thread(self._save), ""
            except (OSError, ValueError) as error:  # the call has run, so its result must still be given
                if str(error) != self._warning:
                    print(f"warning: what is learned waits in memory: {error}", file=sys.stderr)
                self._warning = str(error)

    def _save(self) -> Learned:
        if self._file.is_dir():
            raise ValueError(f"{self._file}: is a folder; name a file for --learn")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._file}.lock", timeout=LOCK_SECONDS):
            is_new = not self._file.exists() or not self._file.stat().st_size
            learned = Learned() if is_new else Learned.load(self._file)
            learned.merge(self._unsaved)
            learned.save(self._file)
            self._unsaved = Learned()
        return learned
