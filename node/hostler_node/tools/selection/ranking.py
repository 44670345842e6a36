"""A node's parts for ranking, and the tasks that keep them current."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hostler_common.config.settings import Config
from hostler_common.tasks import Changes, Tasks
from hostler_node.tools.selection.embedding_model import EmbeddingModel
from hostler_node.tools.selection.examples import ToolExamples
from hostler_node.tools.selection.ranker import Ranker
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire.master_calls import MasterCalls

log = logging.getLogger("hostler.node")

GATHER_SECONDS = 0.1  # A catalog's servers tend to start together.
MAX_ERROR = 500

# Each model's known tools, and the same by the toolset or model whose file names their servers.
Catalogs = Callable[[], Sequence[tuple[ToolList, Mapping[str, ToolList]]]]


class NodeRanking:
    """Builds the parts, and owns their tasks from `start` to `close`."""

    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        """`on_change` must set `wake`, as must any change of the node's tools or its config."""
        self.wake = asyncio.Event()
        self._announce = on_change
        self._changes = Changes()
        self.masters = MasterCalls(self._on_change)
        self._model = EmbeddingModel(config, self.masters, self._changes, self._on_change)
        self._examples = ToolExamples(config.ranking, self.masters, self._changes, self._on_change)
        self.ranker = Ranker(config.ranking, self._model, self._examples, self._on_change)
        self._logged = ""
        self._tasks = Tasks()

    @property
    def status(self) -> str:
        return self._model.status + (
            f", with examples by {self._examples.model}" if self._examples.model else ""
        )

    @property
    def error(self) -> str:
        errors = (self._model.error or self.ranker.error, self._examples.error)
        return "; ".join(error[:MAX_ERROR] for error in errors if error)

    def start(self, catalogs: Catalogs) -> None:
        self._tasks.keep_running(self._model.run)
        self._tasks.keep_running(self._examples.keep_reading)
        self._tasks.keep_running(self._examples.keep_writing)
        self._tasks.keep_running(partial(self._follow, catalogs))

    async def close(self) -> None:
        self.ranker.close()
        await self._tasks.close()

    async def _follow(self, catalogs: Catalogs) -> None:
        while True:
            await self.wake.wait()
            await asyncio.sleep(GATHER_SECONDS)
            self.wake.clear()
            self._prepare(catalogs)

    def _prepare(self, catalogs: Catalogs) -> None:
        known = catalogs() if self._model.embed or self._examples.model else []
        lists = {name: tools for _, subjects in known for name, tools in subjects.items()}
        self._examples.follow(lists if self._examples.model else {})
        for tool_list, subjects in known:
            self.ranker.prepare(tool_list, subjects)

    def _on_change(self) -> None:
        if (error := self.error) != self._logged:
            self._logged = error
            if error:
                log.warning("%s", error)
        self._changes.notify()
        self._announce()
