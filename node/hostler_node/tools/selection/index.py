"""One catalog's router, which is built in the background, and built again when its inputs change."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor

from mcp_tool_router import ToolRouter

log = logging.getLogger("hostler.node")

REBUILD_WAIT_SECONDS = 0.2


class Index:
    """Owns one build at a time. The last router answers until the next is ready. It lives on the loop."""

    def __init__(self, workers: Executor, first_wait: float | None) -> None:
        """Questions wait until `first_wait` seconds after the first build began."""
        self.failures = 0  # in a row
        self._workers = workers
        self._first_wait = first_wait
        self._router: ToolRouter | None = None
        self._inputs: object = None  # of the router, or of the build while there is one
        self._building: asyncio.Future[ToolRouter | None] | None = None
        self._awaited_until: float | None = None

    def update(
        self, inputs: object, build: Callable[[], ToolRouter | None], on_built: Callable[[], None]
    ) -> None:
        """Starts a build unless these inputs have one. It gives None if it fails, and is then tried again."""
        if self._building is not None or inputs == self._inputs:
            return
        loop = asyncio.get_running_loop()
        seconds = self._first_wait if self._router is None else REBUILD_WAIT_SECONDS
        self._awaited_until = None if seconds is None else loop.time() + seconds
        self._inputs, self._building = inputs, loop.run_in_executor(self._workers, build)

        def finish(building: asyncio.Future[ToolRouter | None]) -> None:
            self._building = None
            if building.cancelled():
                return
            if error := building.exception():
                log.error("a catalog could not be indexed", exc_info=error)
            if error or (router := building.result()) is None:
                self._inputs, self.failures = None, self.failures + 1
            else:
                self._router, self.failures = router, 0
                on_built()

        self._building.add_done_callback(finish)

    async def router(self) -> ToolRouter | None:
        if (building := self._building) is not None:
            until = self._awaited_until
            seconds = None if until is None else max(until - asyncio.get_running_loop().time(), 0)
            await asyncio.wait([building], timeout=seconds)
        return self._router
