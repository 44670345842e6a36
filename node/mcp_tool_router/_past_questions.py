"""How like a question is to those that have led to each tool. It needs numpy."""

from collections.abc import Mapping

import numpy as np

from mcp_tool_router._postings import Scores
from mcp_tool_router._sums import Centroid
from mcp_tool_router._vectors import MIN_SPREAD, Vectors

UNSEEN_CALLS = 5  # a tool is trusted as if it had also had this many unrelated questions
CATALOG_CALLS = 20  # until about this many calls, the catalog says what an unrelated cosine is
GAINERS = 64


class PastQuestions:
    """One router's matrix of the learned centroids. Its owner keeps other threads out."""

    def __init__(self, positions: Mapping[str, int]) -> None:
        self._positions = positions
        self._version: object = None
        self._start_afresh(0)

    def follow(self, centroids: Mapping[str, Centroid], version: object, dimensions: int) -> None:
        """Rewrites only the rows that have changed, so that learning between questions stays cheap."""
        if version is self._version:
            return
        if not self._held.keys() <= centroids.keys() or self._totals.shape[1] != dimensions:
            self._start_afresh(dimensions)
        for tool, centroid in centroids.items():
            is_changed = self._held.get(tool) is not centroid and tool in self._positions
            if is_changed and len(centroid.total) == dimensions:
                row = self._rows.setdefault(tool, len(self._rows))
                self._held[tool], self._tools[row] = centroid, self._positions[tool]
                self._calls[row], self._totals[row] = centroid
        self._version = version

    def gains(self, vector: Vectors, cosines: Vectors) -> Scores:
        """Returns each tool's gain from similar past questions, in the unit of `standout`."""
        if not (used := len(self._rows)):
            return {}
        calls, likeness = self._calls[:used], np.einsum("td,d->t", self._totals[:used], vector)
        usual = (likeness.sum() + CATALOG_CALLS * cosines.mean()) / (calls.sum() + CATALOG_CALLS)
        excess = (likeness - calls * usual) / (calls + UNSEEN_CALLS) / max(float(cosines.std()), MIN_SPREAD)
        best = np.argpartition(-excess, min(GAINERS, used - 1))[:GAINERS]
        best = best[excess[best] > 0]
        return dict(zip(self._tools[best].tolist(), excess[best].tolist(), strict=True))

    def _start_afresh(self, dimensions: int) -> None:
        self._held: dict[str, Centroid] = {}
        self._rows: dict[str, int] = {}  # called tools come first, so a question skips the rest
        self._tools = np.zeros(len(self._positions), np.intp)
        self._calls = np.zeros(len(self._positions), np.float32)
        self._totals: Vectors = np.zeros((len(self._positions), dimensions), np.float32)
