"""Turns an embedder's output into unit vectors, and cosines into scores. It needs numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

MIN_SPREAD = 0.01


def unit(vectors: Vectors) -> Vectors:
    lengths: Vectors = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)


def unit_matrix(vectors: Any, count: int) -> Vectors:
    """Checks what an embedder gave for this many texts."""
    rows = list(vectors)
    if len(rows) != count:
        raise ValueError(f"embed gave {len(rows)} vectors for {count} texts")
    if len({len(row) for row in rows}) != 1:
        raise ValueError("embed gave vectors of inconsistent lengths")
    return unit(np.nan_to_num(np.asarray(rows, dtype=np.float32)))


def deviations(cosines: Vectors) -> Vectors:
    """Returns how far each cosine is from the mean of its row, in standard deviations."""
    spread = np.maximum(cosines.std(axis=-1, keepdims=True), MIN_SPREAD)
    found: Vectors = (cosines - cosines.mean(axis=-1, keepdims=True)) / spread
    return found


def standout(cosines: Vectors, floor: float | None) -> dict[int, float]:
    """Scores each similar tool by how far it stands out from the catalog. No score is negative."""
    similar = np.flatnonzero(cosines > 0 if floor is None else cosines >= floor)
    scores = np.logaddexp(0, deviations(cosines)[similar].astype(float))
    return dict(zip(similar.tolist(), scores.tolist(), strict=True))
