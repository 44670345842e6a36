"""Cosine similarity between questions and tools. It needs numpy, so only an embedder imports it."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from math import log, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mcp_tool_router._tools import ToolText
from mcp_tool_router._words import split_words
from mcp_tool_router.embedders import Embedder, cached_embedder

Vectors = NDArray[np.float32]

CACHED_QUESTIONS = 256
NAME_WEIGHT = 0.5
MIN_SPREAD = 0.01
SIGNATURE_TEXT = "Where is my parcel, and what will the weather be tomorrow?"
SIGNATURE_LENGTH = 64
TRANSLATED_TEXT = "我的包裹在哪里 明天天气怎么样"
TRANSLATION_COSINE = 0.5  # the two texts have 0.17 under English MiniLM, and 0.88 under the multilingual one
CHANCE_SPREAD = 0.084  # the deviation of the cosines of unrelated texts, under MiniLM
HIGHEST_BAR = 0.34
KEYWORD_SUPPORT = 0.22

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def _unit(vectors: Vectors) -> Vectors:
    lengths: Vectors = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)


class MeaningIndex:
    def __init__(self, texts: Sequence[ToolText], embed: Embedder) -> None:
        self._texts = texts
        self._embed = embed
        self._embed_question = cached_embedder(embed, CACHED_QUESTIONS, questions=True)
        self._tools: Vectors | None = None
        self._lock = threading.Lock()

    @cached_property
    def signature(self) -> tuple[float, ...]:
        """The start of a fixed text's vector. An embedder is only a function, and has no name to go by."""
        return tuple(self.vectors([SIGNATURE_TEXT])[0, :SIGNATURE_LENGTH].tolist())

    def vectors(self, questions: Sequence[str]) -> Vectors:
        return _matrix(self._embed_question(questions, query=True), len(questions))

    def similarities(self, questions: Sequence[str]) -> tuple[Vectors, Vectors]:
        """Returns the questions' vectors, and a matrix of their cosines, by question and then by tool."""
        tools = self._tool_vectors()
        vectors = self.vectors(questions)
        if vectors.shape[1] != tools.shape[1]:
            raise ValueError(
                f"embed gave inconsistent lengths: {vectors.shape[1]} and {tools.shape[1]} dimensions"
            )
        # A matrix product may round equal tools differently, which would break their tie.
        cosines: Vectors = np.einsum("qd,td->qt", vectors, tools)
        return vectors, cosines

    def is_weak(self, question: str, cosines: Vectors, keywords: Sequence[Mapping[int, float]]) -> bool:
        """Returns whether no tool fits the question, or a sentence of it, better than one would by chance."""
        best, tools = float(cosines.max()), cosines.shape[1]
        if best >= HIGHEST_BAR:
            return False
        weight = KEYWORD_SUPPORT / log(tools + 1)
        for row, scores in zip(cosines.tolist(), keywords, strict=True):
            best = max([best, *(row[tool] + weight * score for tool, score in scores.items())])
        if best >= HIGHEST_BAR:
            return False
        # The best of n chance cosines grows as this root does, so a small catalog has a lower bar.
        if best < CHANCE_SPREAD * sqrt(2 * log(tools)):
            return True
        # An English model finds other languages a little like everything.
        return any(map(str.isalpha, _NOT_ASCII.findall(question))) and not self._is_multilingual

    @cached_property
    def _is_multilingual(self) -> bool:
        english, translated = self.vectors([SIGNATURE_TEXT, TRANSLATED_TEXT])
        return bool(english @ translated >= TRANSLATION_COSINE)

    def _tool_vectors(self) -> Vectors:
        with self._lock:
            if self._tools is None:
                names = [" ".join(split_words(text.name)) or text.name for text in self._texts]
                described = [
                    f"{name}: {text.description or text.parameter_descriptions or text.parameter_names}"
                    for name, text in zip(names, self._texts, strict=True)
                ]
                vectors = _matrix(self._embed([*described, *names], query=False), 2 * len(names))
                self._tools = _unit(vectors[: len(names)] + np.float32(NAME_WEIGHT) * vectors[len(names) :])
            return self._tools


def standout(cosines: Vectors, floor: float | None) -> dict[int, float]:
    """Returns how far each similar tool stands out from the catalog, in standard deviations."""
    deviations = (cosines - cosines.mean()) / max(float(cosines.std()), MIN_SPREAD)
    similar = np.flatnonzero(cosines > 0 if floor is None else cosines >= floor)
    return dict(
        zip(similar.tolist(), np.logaddexp(0, deviations[similar].astype(float)).tolist(), strict=True)
    )


def _matrix(vectors: Any, count: int) -> Vectors:
    rows = list(vectors)
    if len(rows) != count:
        raise ValueError(f"embed gave {len(rows)} vectors for {count} texts")
    if len({len(row) for row in rows}) != 1:
        raise ValueError("embed gave vectors of inconsistent lengths")
    return _unit(np.nan_to_num(np.asarray(rows, dtype=np.float32)))
