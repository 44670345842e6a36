"""Answers the requests that rank a model's tools: a search, a selection and feedback."""

import asyncio
import time

import msgspec

from hostler_common import exact_json
from hostler_common.errors import BadRequest
from hostler_common.rpc.operations import tool_client
from hostler_common.rpc.route_pb2 import Request, Trailer
from hostler_common.rpc.selection import Feedback, Selection
from hostler_node.tools.selection import search
from hostler_node.tools.selection.formats import FORMATS
from hostler_node.tools.selection.learner import Learner
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire.results import ToolResult
from mcp_tool_router.credit import Review

FORMAT_IN_THREAD_TOOLS = 32
REVIEWED_RANKS = 50  # a called tool that ranked lower is reported as not found


class Selector:
    """Ranks tools for one request. `subjects` has the tools of each toolset or model."""

    def __init__(
        self,
        ranker: Ranker,
        learner: Learner,
        request: Request,
        trailer: Trailer,
        tool_list: ToolList,
        subjects: dict[str, ToolList],
    ) -> None:
        self._ranker = ranker
        self._learner = learner
        self._request = request
        self._client = tool_client(request)
        self._trailer = trailer
        self._list = tool_list
        self._subjects = subjects

    async def search(self, query: str) -> ToolResult:
        wanted = Selection(self._request.public_id, query, always_include=list(self._client.always_visible))
        best = await self._best(wanted, is_search=True)
        return search.search_result([self._list.tools[name] for name in best or []])

    async def select(self, body: bytes) -> ToolResult:
        wanted = msgspec.json.decode(body, type=Selection)
        wanted.always_include = pinned = self._real_names(wanted.always_include or [], "always_include")
        best = await self._best(wanted, is_search=False)
        names = list(self._list.tools) if best is None else [*best, *pinned]
        if wanted.order == "name":
            names.sort()
        shape = FORMATS[wanted.format]

        def encoded() -> bytes:
            return exact_json.encode({"tools": [shape(self._list.tools[name]) for name in names]})

        return ToolResult(
            await asyncio.to_thread(encoded) if len(names) > FORMAT_IN_THREAD_TOOLS else encoded()
        )

    async def feedback(self, body: bytes) -> ToolResult:
        if not self._client.learns:
            raise BadRequest("ranking.learn is off, so feedback would teach nothing; set it on the master")
        feedback = msgspec.json.decode(body, type=Feedback)
        tools = self._real_names(feedback.tools, "tools")
        review = await self._review(feedback.query, [], 0)
        for subject, offered in self._subjects.items():
            for tool in filter(offered.tools.__contains__, tools):
                self._trailer.lessons.append(
                    self._learner.lesson(self._request.caller, subject, tool, [review])
                )
        taught = sum(bool(lesson.learned) for lesson in self._trailer.lessons)
        return ToolResult(msgspec.json.encode({"ok": True, "taught": taught}))

    def _real_names(self, names: list[str], parameter: str) -> list[str]:
        real = list(dict.fromkeys(map(self._list.real_name, names)))
        search.require_known(real, self._list, parameter)
        return real

    async def _best(self, wanted: Selection, *, is_search: bool) -> list[str] | None:
        """Returns the best tools besides the pinned ones, or None if the whole catalog is to be sent."""
        pinned, count = set(wanted.always_include or []), wanted.max_tools or self._ranker.options.max_tools
        review = await self._review(wanted.query, wanted.history or [], count + len(pinned))
        fails_open = not (review.ranked or is_search) and wanted.on_no_match == "all"
        best = None if fails_open else [name for name in review.ranked if name not in pinned][:count]
        if self._client.learns:
            self._learner.note(
                self._request.caller, self._subjects, review, shown=best, pinned=pinned, is_search=is_search
            )
        return best

    async def _review(self, query: str, history: list[str], limit: int) -> Review:
        began, learned = time.perf_counter(), None
        if self._client.learns:
            learned, limit = await self._learner.learned_for(list(self._subjects)), max(limit, REVIEWED_RANKS)
        review = await self._ranker.review(self._list, self._subjects, query, history, limit, learned)
        self._trailer.ranking_seconds = time.perf_counter() - began
        return review
