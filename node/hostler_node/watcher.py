"""Watches the folder of models, and passes each change on to the runner and the tool hosts."""

import asyncio
import logging
import time
from collections.abc import Callable

from hostler_common.config import Config
from hostler_common.errors import ConfigError, Problem
from hostler_node.engines.artifacts import Artifacts
from hostler_node.models.folder import ModelFolder, Scan
from hostler_node.models.model import Model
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
        self._scanning = asyncio.Lock()
        self._scanned_at = 0.0

    async def first_scan(self) -> None:
        """Raises ConfigError if the folder cannot be read."""
        self._apply(await asyncio.to_thread(self._read, {}))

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
                self._apply(await asyncio.to_thread(self._read, self._in_use()))
            except ConfigError as error:
                problem = str(error)  # the known models stay, as the disk may come back
            if problem != self.folder_error:
                self.folder_error = problem
                log.error("%s", problem or "the folder of models is readable again")
                self._on_change()

    def _in_use(self) -> dict[str, Model]:
        """The models that have a backend or tool servers running, which a fault of the disk must not end."""
        return {
            name: model
            for name, model in self.scan.models.items()
            if model.engine in self._runner.scheduler.residents or self._hosts.runs_servers(name)
        }

    def _read(self, in_use: dict[str, Model]) -> Scan:
        found = self._folder.scan().with_problems({}, in_use)
        self._folder.fingerprints.save()
        found = found.with_problems(self._artifacts.reconcile(found), in_use)
        self._runner.memory.sizing.prepare(found.models)
        self._runner.memory.sizing.save()
        return found

    def _apply(self, scan: Scan) -> None:
        old, self.scan = self.scan, scan
        if scan == old:
            return
        for name in (*scan.broken, *scan.kept):
            if scan.error(name) != old.error(name):
                log.error("%s", scan.error(name))
        for warning in scan.warnings():
            log.warning("%s", warning)
        for name, model in scan.models.items():
            for problem in model.warnings if old.models.get(name) is not model else ():
                log.warning("%s", problem)
            known = old.findings(name) if name in old.models else []
            for finding in scan.findings(name):
                if finding not in known:
                    log.warning("%s", Problem(str(model.file), finding.key, finding.message))
        self._runner.follow(scan.models)
        self._hosts.follow(scan.models)
        self._on_change()
