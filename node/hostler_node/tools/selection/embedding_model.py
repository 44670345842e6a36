"""Keeps a node's embedder ready: a model in its own process, or one that the cluster serves."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from itertools import count

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Config
from hostler_common.errors import RequestError, StaleModel
from hostler_common.tasks import Changes, in_daemon_thread, race
from hostler_node.tools.selection.cluster_embedder import ClusterEmbedder
from hostler_node.wire.master_calls import MasterCalls
from mcp_tool_router import Embedder
from mcp_tool_router.embedders import DEFAULT_ONNX_MODEL, named_embedder, stored_embedder

VECTORS_FILE = "tool-vectors.db"
LOAD_BACKOFF = Backoff(5, 600)
PROBE_BACKOFF = Backoff(0.25, 10)


class EmbeddingModel:
    """Owns the embedder while `run` runs. Vectors can be compared as long as it is the same object."""

    def __init__(
        self, config: Config, masters: MasterCalls, changes: Changes, on_change: Callable[[], None]
    ) -> None:
        """`changes` follows the masters."""
        self.embed: Embedder | None = None  # It is None while the model is loading or away.
        self.closed = threading.Event()
        self.is_remote = False
        self.error = ""
        self._options = config.ranking
        self._file = config.cluster.store_dir / VECTORS_FILE
        self._masters = masters
        self._changes = changes
        self._on_change = on_change
        self._has_tools = config.mcp.enabled
        self._name = self._cluster_model or self._local_model

    @property
    def status(self) -> str:
        if self.embed is not None:
            return f"keywords and meaning ({self._name})"
        return f"keywords, while {self._name} loads" if self._name and not self.error else "keywords"

    async def run(self) -> None:
        while True:
            await self._use(self._cluster_model)

    @property
    def _cluster_model(self) -> str:
        """The master's choice wins, as what is learned under one model is of no use under another."""
        chosen = self._masters.ranking.embedding_model or self._options.cluster_model
        return chosen if self._has_tools else ""

    @property
    def _local_model(self) -> str:
        is_local = self._options.matches_by_meaning and not self._options.cluster_model
        return (self._options.embedding_model or DEFAULT_ONNX_MODEL) if is_local else ""

    async def _use(self, cluster_model: str) -> None:
        self._name, self.is_remote = cluster_model or self._local_model, bool(cluster_model)
        self._set(None, "")
        await race(
            self._follow_cluster_model() if cluster_model else self._load_local_model(),
            self._changes.wait_until(lambda: self._cluster_model != cluster_model),
        )

    async def _load_local_model(self) -> None:
        """Tries until it works, as the hub or the disk may be away for a while. It never returns."""
        kind = self._options.embedder if "embedder" in self._options.model_fields_set else None
        for failures in count(1) if self._name else ():
            try:
                # A slow download must not hold up the exit.
                loaded = await in_daemon_thread(partial(named_embedder, kind, self._name))
            except Exception as error:
                self._set(None, str(error))
                await asyncio.sleep(LOAD_BACKOFF.delay(failures))
            else:
                self._set(await asyncio.to_thread(stored_embedder, loaded, self._file), "")
                break
        await asyncio.Future()

    async def _follow_cluster_model(self) -> None:
        """Returns when the model has changed. It is asked nothing while all is well, so its TTL holds."""
        remote = ClusterEmbedder(self._masters, self._name, self.closed)
        stored = await asyncio.to_thread(stored_embedder, remote, self._file)
        failures = 0
        while True:
            await self._changes.wait_until(lambda: self._masters.is_joined)
            try:
                await remote.probe()
            except StaleModel:
                return await asyncio.sleep(PROBE_BACKOFF.delay(1))
            except RequestError as error:
                self._set(None, f"ranking.embedding_model: {error}")
            else:
                failures = 0
                remote.has_failed.clear()
                self._set(stored, "")
                await remote.has_failed.wait()
                self._set(None, "")
            failures += 1
            await asyncio.sleep(PROBE_BACKOFF.delay(failures))

    def _set(self, embed: Embedder | None, cause: str) -> None:
        self.embed, self.error = embed, cause and f"ranking by keywords alone: {cause}"
        self._on_change()
