"""How like a question is to those that have led to each tool. It needs numpy."""

from collections.abc import Mapping

import numpy as np

from mcp_tool_router._keywords import Scores
from mcp_tool_router._meaning import MIN_SPREAD, Vectors
from mcp_tool_router._sums import Centroid

UNSEEN_CALLS = 5  # a tool is trusted as if it had also had this many unrelated questions
CATALOG_CALLS = 20  # until about this many calls, the catalog says what an unrelated cosine is
GAINERS = 64


class PastQuestions:
    """One router's matrix of the learned centroids. Its owner keeps other threads out."""

    def __init__(self, positions: Mapping[str, int]) -> None:
        self._positions = positions
        self._version: object = None
        self._held: dict[str, Centroid] = {}
        self._calls = np.zeros(len(positions), np.float32)
        self._totals: Vectors = np.zeros((len(positions), 0), np.float32)

    def follow(self, centroids: Mapping[str, Centroid], version: object, dimensions: int) -> None:
        """Rewrites only the rows that have changed, so that learning between questions stays cheap."""
        if version is self._version:
            return
        if not self._held.keys() <= centroids.keys() or self._totals.shape[1] != dimensions:
            self._held, self._calls[:] = {}, 0
            self._totals = np.zeros((len(self._positions), dimensions), np.float32)
        for tool, centroid in centroids.items():
            is_new = self._held.get(tool) is not centroid and tool in self._positions
            if is_new and len(centroid.total) == dimensions:
                self._held[tool], row = centroid, self._positions[tool]
                self._calls[row], self._totals[row] = centroid
        self._version = version

    def gains(self, vector: Vectors, cosines: Vectors) -> Scores:
        """In the unit of `standout`: deviations of the question's `cosines` with the catalog."""
        likeness = np.einsum("td,d->t", self._totals, vector)
        usual = (likeness.sum() + CATALOG_CALLS * cosines.mean()) / (self._calls.sum() + CATALOG_CALLS)
        excess = (likeness - self._calls * usual) / (self._calls + UNSEEN_CALLS)
        gainers = np.argpartition(-excess, min(GAINERS, len(excess) - 1))[:GAINERS]
        spread = max(float(cosines.std()), MIN_SPREAD)
        return {tool: float(excess[tool]) / spread for tool in gainers.tolist() if excess[tool] > 0}
