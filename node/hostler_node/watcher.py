"""Watches the folder of models, and passes each change on to the runner and the tool hosts."""

import asyncio
import logging
import time
from collections.abc import Callable

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.engines.artifacts import Artifacts
from hostler_node.models.folder import ModelFolder, Scan
from hostler_node.scheduling.runner import Runner
from hostler_node.tools.hosts.tool_hosts import ToolHosts

log = logging.getLogger("hostler.node")

SCAN_SECONDS = 1


class Watcher:
    """Owns `scan`, the models that the node serves. The runner and the tool hosts always agree with it."""

    def __init__(
        self,
        config: Config,
        artifacts: Artifacts,
        runner: Runner,
        hosts: ToolHosts,
        on_change: Callable[[], None],
    ) -> None:
        self.scan = Scan()
        self.folder_error = ""
        self._folder = ModelFolder(config)
        self._artifacts = artifacts
        self._runner = runner
        self._hosts = hosts
        self._on_change = on_change
        self._on_disk: Scan | None = None  # the scan before models with unwritable files are set aside
        self._artifact_problems: dict[str, list[Problem]] = {}
        self._scanning = asyncio.Lock()
        self._scanned_at = 0.0

    async def first_scan(self) -> None:
        """Raises ConfigError if the folder cannot be read."""
        self._apply(await asyncio.to_thread(self._read))

    async def run(self) -> None:
        # Polling, because change events do not cross network disks or every kind of bind mount.
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            await self.rescan()

    async def rescan(self) -> None:
        """Returns after a scan that began no earlier than this call."""
        asked_at = time.monotonic()
        async with self._scanning:
            if self._scanned_at > asked_at:
                return
            self._scanned_at = time.monotonic()
            problem = ""
            try:
                self._apply(await asyncio.to_thread(self._read))
            except ConfigError as error:
                problem = str(error)  # the known models stay, as the disk may come back
            if problem != self.folder_error:
                self.folder_error = problem
                log.error("%s", problem or "the folder of models is readable again")
                self._on_change()

    def _read(self) -> Scan:
        found = self._folder.scan()
        self._folder.fingerprints.save()
        if found != self._on_disk or self._artifact_problems:
            self._artifact_problems = self._artifacts.reconcile(found)
            self._on_disk = found
        usable = {name: model for name, model in found.models.items() if name not in self._artifact_problems}
        return Scan(usable, found.broken | self._artifact_problems)

    def _apply(self, scan: Scan) -> None:
        old, self.scan = self.scan, scan
        if scan == old:
            return
        for name in scan.broken:
            if scan.broken[name] != old.broken.get(name):
                log.error("%s", scan.error(name))
        for warning in scan.warnings():
            log.warning("%s", warning)
        self._runner.follow(scan.models)
        self._hosts.follow(scan.models)
        self._on_change()
