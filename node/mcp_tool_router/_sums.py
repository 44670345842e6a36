"""The sums that learning keeps, and how they are added, faded and capped. No I/O, and no lock."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import dist, hypot
from typing import NamedTuple

from mcp_tool_router._imprint import Imprint

HALF_LIFE_DAYS = 90
FADED_OUT = 0.05
FULL_COUNT = 16  # a count nears this and never passes it, so no repetition outweighs all other callers
MAX_TOOLS_A_WORD = 32
MAX_COUNTS = 100_000
MAX_TOOLS = 5_000
KEPT_AFTER_PRUNING = 0.9  # leaves new words the room to prove themselves
MAX_SIGNATURE_DISTANCE = 0.4  # of its length; one model's int8 and float weights stay well within it
OTHERS = ""  # stands for the tools that a word had no room for


class Centroid(NamedTuple):
    """An immutable mean of vectors, so that a reader can keep one while it is replaced."""

    calls: float
    total: "array[float]"  # of the questions' unit vectors


@dataclass
class Sums:
    day: int = 0  # since 1970; all has been faded up to it
    calls: dict[str, float] = field(default_factory=dict)  # by tool
    words: dict[str, dict[str, float]] = field(default_factory=dict)  # by hash, then by tool
    centroids: dict[str, Centroid] = field(default_factory=dict)  # by tool
    signature: Sequence[float] = ()  # of the model whose vectors the centroids hold

    def __post_init__(self) -> None:
        self._counts = sum(map(len, self.words.values()))
        self.version = object()  # new with each change, and never that of other sums

    @classmethod
    def of_question(cls, imprint: Imprint, tools: Collection[str], day: int) -> "Sums":
        if not imprint.words or not tools:
            return cls(day)
        share = 1 / len(tools)
        calls = dict.fromkeys(tools, share)
        centroid = Centroid(share, array("f", [share * part for part in imprint.vector]))
        centroids = dict.fromkeys(tools, centroid) if imprint.vector else {}
        return cls(day, calls, {word: dict(calls) for word in imprint.words}, centroids, imprint.signature)

    def copy(self) -> "Sums":
        words = {word: dict(counts) for word, counts in self.words.items()}
        return Sums(self.day, dict(self.calls), words, dict(self.centroids), self.signature)

    def has_vectors_of(self, signature: Sequence[float]) -> bool:
        ours = self.signature
        return len(ours) == len(signature) and dist(ours, signature) <= MAX_SIGNATURE_DISTANCE * hypot(*ours)

    def add(self, other: "Sums") -> None:
        """Adds the sums of the same day. Calls and vectors count only as far as their words still did."""
        offered, taken = dict.fromkeys(other.calls, 0.0), dict.fromkeys(other.calls, 0.0)
        for word, theirs in other.words.items():
            ours = self.words.setdefault(word, {})
            self._counts -= len(ours)
            for tool, count in theirs.items():
                before = ours.get(tool, 0.0)
                if tool != OTHERS:
                    offered[tool] += count
                    count *= 1 - before / FULL_COUNT
                    taken[tool] += count
                ours[tool] = before + count
            _keep_strongest(ours)
            self._counts += len(ours)
        novelty = {tool: taken[tool] / count if count else 1.0 for tool, count in offered.items()}
        for tool, calls in other.calls.items():
            self.calls[tool] = self.calls.get(tool, 0.0) + novelty[tool] * calls
        if other.centroids and not self._fits_vectors_of(other):
            self.centroids, self.signature = {}, other.signature  # two models' vectors cannot be compared
        for tool, centroid in other.centroids.items():
            self.centroids[tool] = _plus(self.centroids.get(tool), novelty[tool], centroid)
        self._hold_caps()
        self.version = object()

    def fade_to(self, day: int) -> None:
        """Fades the sums by whole days, so that a question gets the same answer all day."""
        factor, self.day = 0.5 ** (max(day - self.day, 0) / HALF_LIFE_DAYS), day
        if factor == 1:
            return
        for counts in (self.calls, *self.words.values()):
            for tool in counts:
                counts[tool] *= factor
        self.centroids = {tool: _plus(None, factor, centroid) for tool, centroid in self.centroids.items()}
        self._keep([tool for tool, calls in self.calls.items() if calls >= FADED_OUT], FADED_OUT)
        self.version = object()

    def _fits_vectors_of(self, other: "Sums") -> bool:
        lengths = {len(next(iter(sums.centroids.values())).total) for sums in (self, other) if sums.centroids}
        return len(lengths) == 1 and self.has_vectors_of(other.signature)

    def _hold_caps(self) -> None:
        """Drops the weakest entries past the size limits. Among equals, fading makes those the oldest."""
        if len(self.calls) > MAX_TOOLS:
            weakest_first = sorted(self.calls, key=self.calls.__getitem__)
            self._keep(weakest_first[-int(MAX_TOOLS * KEPT_AFTER_PRUNING) :], 0)
        if self._counts > MAX_COUNTS:
            pairs = [(counts, tool) for counts in self.words.values() for tool in counts]
            pairs.sort(key=lambda pair: pair[0][pair[1]])
            for counts, tool in pairs[: -int(MAX_COUNTS * KEPT_AFTER_PRUNING)]:
                del counts[tool]
            self._keep(self.calls, 0)

    def _keep(self, tools: Collection[str], least_count: float) -> None:
        names = {OTHERS, *tools}
        self.calls = {tool: calls for tool, calls in self.calls.items() if tool in names}
        self.centroids = {tool: centroid for tool, centroid in self.centroids.items() if tool in names}
        words, self.words = self.words, {}
        for word, counts in words.items():
            if kept := {tool: n for tool, n in counts.items() if tool in names and n >= least_count}:
                self.words[word] = kept
        self._counts = sum(map(len, self.words.values()))


def _keep_strongest(counts: dict[str, float]) -> None:
    """Drops a word's weakest tools.

    They still count towards its total, or a common word would seem distinctive.
    """
    if len(counts) > MAX_TOOLS_A_WORD:
        weakest_first = sorted((tool for tool in counts if tool != OTHERS), key=counts.__getitem__)
        for tool in weakest_first[:-MAX_TOOLS_A_WORD]:
            counts[OTHERS] = counts.get(OTHERS, 0.0) + counts.pop(tool)


def _plus(base: Centroid | None, weight: float, other: Centroid) -> Centroid:
    if base is None and weight == 1:
        return other
    calls, total = base or (0.0, [0.0] * len(other.total))
    parts = [ours + weight * theirs for ours, theirs in zip(total, other.total, strict=True)]
    return Centroid(calls + weight * other.calls, array("f", parts))
