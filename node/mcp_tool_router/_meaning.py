"""Cosine similarity between questions and tools. It needs numpy, so only an embedder imports it."""

import re
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from mcp_tool_router._calibration import REFERENCE_TOOLS, Calibration
from mcp_tool_router._example_vectors import with_examples, word_links
from mcp_tool_router._postings import Scores, Terms
from mcp_tool_router._tools import ToolText
from mcp_tool_router._vectors import Vectors, unit, unit_matrix
from mcp_tool_router._words import split_words
from mcp_tool_router.embedders import SIGNATURE_TEXT, Embedder, cached_embedder

CACHED_QUESTIONS = 256
NAME_WEIGHT = 0.5
SIGNATURE_LENGTH = 64
TRANSLATED_TEXT = "我的包裹在哪里 明天天气怎么样"
# From here on, cosines are on MiniLM's scale.
TRANSLATION_COSINE = 0.4  # the two texts have 0.17 under English MiniLM, and 0.88 under the multilingual one
CHANCE_SPREAD = 0.084  # the deviation of the cosines of unrelated texts
HIGHEST_BAR = 0.34
KEYWORD_SUPPORT = 0.22
EXAMPLES_LIKENESS = 0.3  # Examples bring a tool this much nearer to any request, small talk too.

_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class _Catalog(NamedTuple):
    tools: Vectors
    links: Mapping[str, Scores]  # by stem
    calibration: Calibration
    trust: float  # in the examples, from 0 to 1


class MeaningIndex:
    """Owns a catalog's vectors, which it makes when they are first needed. Safe to share between threads."""

    def __init__(
        self,
        texts: Sequence[ToolText],
        examples: Sequence[Sequence[str]],
        words: Mapping[str, str],
        embed: Embedder,
    ) -> None:
        """`examples` has each tool's. `words` has a word for each stem that is to be linked to tools."""
        self._texts = texts
        self._examples = examples
        self._words = words
        self._bar_scale = 1 + EXAMPLES_LIKENESS * sum(map(bool, examples)) / len(texts)
        self._embed = embed
        self._embed_question = cached_embedder(embed, CACHED_QUESTIONS, questions=True)
        self._embedded: _Catalog | None = None
        self._lock = threading.Lock()

    @cached_property
    def signature(self) -> tuple[float, ...]:
        """The start of a fixed text's vector. An embedder is only a function, and has no name to go by."""
        return tuple(self.vectors([SIGNATURE_TEXT])[0, :SIGNATURE_LENGTH].tolist())

    def catalog(self) -> _Catalog:
        with self._lock:
            if self._embedded is None:
                self._embedded = self._embed_catalog()
            return self._embedded

    def vectors(self, questions: Sequence[str]) -> Vectors:
        return unit_matrix(self._embed_question(questions, query=True), len(questions))

    def similarities(self, questions: Sequence[str]) -> tuple[Vectors, Vectors]:
        """Returns the questions' vectors, and a matrix of their cosines, by question and then by tool."""
        tools = self.catalog().tools
        vectors = self.vectors(questions)
        if vectors.shape[1] != tools.shape[1]:
            raise ValueError(
                f"embed gave inconsistent lengths: {vectors.shape[1]} and {tools.shape[1]} dimensions"
            )
        # A matrix product may round equal tools differently, which would break their tie.
        cosines: Vectors = np.einsum("qd,td->qt", vectors, tools)
        return vectors, cosines

    def linked(self, terms: Terms) -> Scores:
        """Scores the tools that single words of a question are near."""
        links, scores = self.catalog().links, dict[int, float]()
        for term, weight in dict(terms).items() if links else ():
            for tool, excess in links.get(term, {}).items():
                scores[tool] = scores.get(tool, 0.0) + weight * excess
        return scores

    def is_weak(self, question: str, vectors: Vectors, cosines: Vectors, keywords: Sequence[Scores]) -> bool:
        """Returns whether no tool fits the question, or a sentence of it, better than one would by chance."""
        cosines = self.catalog().calibration.apply(vectors, cosines)
        best, tools = float(cosines.max()), cosines.shape[1]
        if best / self._bar_scale >= HIGHEST_BAR:
            return False
        weight = KEYWORD_SUPPORT / log(tools + 1)
        for row, scores in zip(cosines.tolist(), keywords, strict=True):
            best = max([best, *(row[tool] + weight * score for tool, score in scores.items())])
        if (best := best / self._bar_scale) >= HIGHEST_BAR:
            return False
        # The best of n chance cosines grows as this root does, so a small catalog has a lower bar.
        if best < CHANCE_SPREAD * sqrt(2 * log(tools)):
            return True
        # An English model finds other languages a little like everything.
        return any(map(str.isalpha, _NOT_ASCII.findall(question))) and not self._is_multilingual

    @cached_property
    def _is_multilingual(self) -> bool:
        english, translated = np.split(self.vectors([SIGNATURE_TEXT, TRANSLATED_TEXT]), 2)
        cosine = self.catalog().calibration.apply(english, english @ translated.T)
        return bool(cosine.item() >= TRANSLATION_COSINE)

    def _embed_catalog(self) -> _Catalog:
        names = [*(" ".join(split_words(text.name)) or text.name for text in self._texts), *REFERENCE_TOOLS]
        descriptions = chain(
            (text.description or text.parameter_descriptions or text.parameter_names for text in self._texts),
            REFERENCE_TOOLS.values(),
        )
        described = [f"{name}: {description}" for name, description in zip(names, descriptions, strict=True)]
        groups = [described, names, list(chain.from_iterable(self._examples)), list(self._words.values())]
        texts = list(chain.from_iterable(groups))
        of_described, of_names, of_examples, of_words = np.split(
            unit_matrix(self._embed(texts, query=False), len(texts)), np.cumsum(list(map(len, groups[:-1])))
        )
        tools, references = np.split(
            unit(of_described + np.float32(NAME_WEIGHT) * of_names), [len(self._texts)]
        )
        calibration, trust = Calibration(references), 0.0
        if len(of_examples):
            tools, trust = with_examples(
                tools, of_examples, list(map(len, self._examples)), calibration.scale
            )
        links = dict(zip(self._words, word_links(of_words, tools), strict=True))
        return _Catalog(tools, {term: near for term, near in links.items() if near}, calibration, trust)
