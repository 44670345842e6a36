"""Embeds with a model that the cluster serves, by way of a master."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import msgspec

from hostler_common.errors import (
    BackendFailed,
    DeadlineExceeded,
    RequestError,
    StaleModel,
    Unavailable,
)
from hostler_common.rpc.route_pb2 import Embed, Request
from hostler_common.tasks import in_thread_if_large
from hostler_node.wire.master_calls import MasterCalls, is_about_the_text, require_success
from mcp_tool_router.embedders import SIGNATURE_TEXT, is_same_model, with_prompts

QUESTION_SECONDS = 2
BATCH = 16  # A question may have to wait behind one.
MAX_CHARACTERS = 8000
SHORT_CHARACTERS = 200
_CHECK_CLOSED_SECONDS = 0.2


class _Embeddings(msgspec.Struct):
    embeddings: list[list[float]]


class ClusterEmbedder:
    """An embedder for one version of a model. Other threads call it, and its requests run on the loop."""

    def __init__(self, masters: MasterCalls, model: str, closed: threading.Event) -> None:
        self.has_failed = asyncio.Event()  # Its owner clears it, once `probe` succeeds.
        self._masters = masters
        self._model = model
        self._closed = closed
        self._loop = asyncio.get_running_loop()
        self._signature: list[float] = []
        self._version: tuple[str, int] | None = None

    def __call__(self, texts: Sequence[str], *, query: bool) -> list[Any]:
        vectors: list[Any] = []
        for start in range(0, len(texts), BATCH):
            embedding = self._embed(texts[start : start + BATCH], query)
            future = asyncio.run_coroutine_threadsafe(embedding, self._loop)
            while not wait([future], _CHECK_CLOSED_SECONDS).done:
                if self._closed.is_set():
                    future.cancel()
                    raise Unavailable("the node is stopping")
            vectors += future.result()
        return vectors

    async def probe(self) -> None:
        """Returns once the model answers, which loads it if it has room. Raises RequestError.

        StaleModel says that the model is another now, whose vectors need a new embedder.
        """
        [vector] = await self._ask([SIGNATURE_TEXT], query=False)
        # Nothing else shows that an external server has been given another model.
        self._signature = self._signature or vector
        if not is_same_model(self._signature, vector):
            raise StaleModel(f"{self._model} has changed")

    async def _embed(self, texts: Sequence[str], query: bool) -> list[list[float]]:
        try:
            async with asyncio.timeout(QUESTION_SECONDS if query else None):
                return await self._ask_until_it_fits(texts, query)
        except TimeoutError:
            self.has_failed.set()
            raise DeadlineExceeded(f"{self._model} did not answer within {QUESTION_SECONDS} s") from None
        except RequestError as error:
            if not is_about_the_text(error):
                self.has_failed.set()
            raise

    async def _ask_until_it_fits(self, texts: Sequence[str], query: bool) -> list[list[float]]:
        """Some engines refuse a long text, and one tool must not cost a whole catalog its meaning."""
        limit = min(max(map(len, texts)), MAX_CHARACTERS)
        while True:
            try:
                return await self._ask([text[:limit] for text in texts], query=query)
            except RequestError as error:
                if not is_about_the_text(error) or limit <= SHORT_CHARACTERS:
                    raise
                limit //= 2

    async def _ask(self, texts: Sequence[str], *, query: bool) -> list[list[float]]:
        # An engine refuses an empty text, and JSON a lone surrogate.
        plain = [text.encode(errors="replace").decode().strip() or "-" for text in texts]
        body = msgspec.json.encode({"model": self._model, "input": with_prompts(self._model, plain, query)})
        request = Request(public_id=self._model, embed=Embed(is_question=query))
        reply, data = await self._masters.call(request, body)
        require_success(reply, self._model)
        vectors = await in_thread_if_large(lambda: self._vectors_in(data, len(texts)), len(data))
        version = reply.model_version, len(vectors[0])
        self._version = self._version or version
        if version != self._version:
            raise StaleModel(f"{self._model} has changed")
        return vectors

    def _vectors_in(self, data: bytes, count: int) -> list[list[float]]:
        try:
            vectors = msgspec.json.decode(data, type=_Embeddings).embeddings
        except ValueError:
            vectors = []
        if len(vectors) != count or len(set(map(len, vectors))) != 1 or not vectors[0]:
            raise BackendFailed(f"{self._model} did not answer with one vector for each text")
        return vectors
