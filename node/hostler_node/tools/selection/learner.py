"""Turns the calls that follow questions into lessons, and holds what masters have published of them."""

import asyncio
import shlex
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from hostler_common.errors import BadRequest
from hostler_common.rpc.route_pb2 import Lesson
from mcp_tool_router import Learned
from mcp_tool_router.credit import Question, RecentQuestions, Repeats, Review


class _Published(NamedTuple):
    revision: int
    learned: Learned


class Learner:
    """A subject is the toolset or model whose file names a tool's server, and is what learning is kept by.

    A lesson goes to the master in its call's trailer, and changes no ranking until the master publishes it.
    """

    def __init__(self) -> None:
        self._published: dict[str, _Published] = {}
        self._merged: dict[tuple[str, ...], Learned] = {}  # for models with several subjects
        self._recent = RecentQuestions()
        self._repeats: dict[str, Repeats] = {}
        self._merging = asyncio.Lock()

    async def learned_for(self, subjects: Sequence[str]) -> Learned:
        taught = tuple(subject for subject in subjects if subject in self._published)
        if len(taught) < 2:
            return self._published[taught[0]].learned if taught else Learned()
        if taught not in self._merged:
            async with self._merging:
                if taught not in self._merged:
                    parts = [self._published[subject].learned for subject in taught]
                    self._merged[taught] = await asyncio.to_thread(_merged, parts)
        return self._merged[taught]

    async def adopt(self, subject: str, revision: int, body: bytes) -> bytes:
        """Takes a line for each part of what is published. Returns them as one, unless they were one."""
        async with self._merging:
            try:
                learned, merged = await asyncio.to_thread(_merge_updates, body.splitlines())
            except ValueError as error:
                remedy = shlex.join(["hostler", "learning", subject, "--reset"])
                raise BadRequest(f"{error}, or run `{remedy}`") from None
            if subject not in self._published or revision >= self._published[subject].revision:
                self._published[subject] = _Published(revision, learned)
                self._merged = {names: each for names, each in self._merged.items() if subject not in names}
                if not body:  # after a reset, the same question may be taught anew
                    self._repeats.pop(subject, None)
        return merged

    def note(
        self,
        caller: str,
        subjects: Iterable[str],
        review: Review,
        *,
        shown: Collection[str] | None,
        pinned: Collection[str],
        is_search: bool,
    ) -> None:
        question = Question(review, shown, pinned, is_search, time.monotonic())
        for subject in subjects:
            self._recent.note((caller, subject), question)

    def lesson_of_call(self, caller: str, subject: str, tool: str) -> Lesson | None:
        answered = self._recent.credit((caller, subject), tool, time.monotonic())
        return self.lesson(caller, subject, tool, [each.review for each in answered]) if answered else None

    def lesson(self, caller: str, subject: str, tool: str, reviews: Sequence[Review]) -> Lesson:
        """Makes the lesson for one call.

        Its ranks are those under the first question, as a repeated search shows that one to have missed.
        """
        learned, repeats = Learned(), self._repeats.setdefault(subject, Repeats())
        for review in reviews:
            if repeats.admit(caller, review.imprint, tool, time.monotonic()):
                learned.add(review.imprint, [tool])
        return Lesson(
            subject=subject,
            learned=learned.to_bytes() if learned.calls else b"",
            rank=_rank(tool, reviews[0].ranked),
            unlearned_rank=_rank(tool, reviews[0].unlearned),
        )


def _rank(tool: str, ranked: Sequence[str]) -> int:
    return ranked.index(tool) + 1 if tool in ranked else 0


def _merged(parts: Iterable[Learned]) -> Learned:
    merged = Learned()
    for part in parts:
        merged.merge(part)
    return merged


def _merge_updates(lines: Sequence[bytes]) -> tuple[Learned, bytes]:
    if len(lines) < 2:
        return Learned.from_bytes(lines[0]) if lines else Learned(), b""
    merged = _merged(map(Learned.from_bytes, lines)).to_bytes()
    return Learned.from_bytes(merged), merged  # rounded as it is stored, so that every node ranks alike
