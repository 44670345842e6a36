"""Watches the folder of models and the declarations, and passes each change on to those who run them."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from hostler_common.config import router_files
from hostler_common.config.settings import Config
from hostler_common.errors import ConfigError, Problem
from hostler_common.spec.hub import Pin
from hostler_common.tasks import wait_for_event
from hostler_node.downloads.cache import Cache, key_of, keys_in
from hostler_node.downloads.downloads import Downloads
from hostler_node.engines.artifacts import Artifacts
from hostler_node.models.model import BackendSpec, EngineModel, Model
from hostler_node.models.scan import Scan
from hostler_node.readers.declared import Declared, DeclaredModels
from hostler_node.readers.folder import ModelFolder
from hostler_node.sandbox.sandbox import Sandbox
from hostler_node.scheduling.runner import Runner
from hostler_node.scheduling.sizing import Sizing
from hostler_node.tools.hosts.tool_hosts import ToolHosts

log = logging.getLogger("hostler.node")


class Watcher:
    """Owns `scan`, the models that the node serves. The runner, tool hosts and downloads follow it."""

    def __init__(
        self,
        config: Config,
        artifacts: Artifacts,
        sizing: Sizing,
        runner: Runner,
        hosts: ToolHosts,
        sandbox: Sandbox,
        on_change: Callable[[], None],
    ) -> None:
        self.scan = Scan()
        self.folder_error = ""
        self.declared: Mapping[str, Declared] = {}  # for the next scan; replaced, and never changed
        self.scanned_for: Mapping[str, Declared] = {}
        self.listeners = [on_change]
        self._config = config
        self._folder = ModelFolder(config)
        self._declared_models = DeclaredModels(config, self._folder.fingerprints, self._folder.hashes)
        self._cache = Cache(config)
        self._due = asyncio.Event()
        self._scanned = asyncio.Event()
        self.downloads = Downloads(config, self._cache, self._folder.pins, self._due.set, on_change)
        self._artifacts = artifacts
        self._sizing = sizing
        self._runner = runner
        self._hosts = hosts
        self._sandbox = sandbox
        self._scanning = asyncio.Lock()
        self._scanned_at = 0.0

    async def first_scan(self) -> None:
        """Scans the models for the first time. Raises ConfigError if the folder cannot be read."""
        await asyncio.to_thread(self._make_default_folder)
        self._sandbox.model_files = await asyncio.to_thread(router_files.recorded_model_files, self._config)
        await self._scan()

    async def run(self) -> None:
        # Polling, because change events do not cross network disks or every kind of bind mount.
        while True:
            await wait_for_event(self._due, self._config.timings.folder_scan)
            self._due.clear()
            await self.rescan()

    async def hash_files(self) -> None:
        await self._folder.hashes.run(self._scanned, self._due.set)

    async def rescan(self) -> None:
        """Returns after a scan that began no earlier than this call."""
        asked_at = time.monotonic()
        async with self._scanning:
            if self._scanned_at > asked_at:
                return
            self._scanned_at = time.monotonic()
            problem = ""
            try:
                await self._scan()
            except ConfigError as error:
                problem = str(error)  # the known models stay, as the disk may come back
            if problem != self.folder_error:
                self.folder_error = problem
                log.error("%s", problem or "the folder of models is readable again")
                self._notify()

    async def _scan(self) -> None:
        declared, running = self.declared, list(self._runner.residents)
        known_files = self._sandbox.model_files
        self._apply(await asyncio.to_thread(self._read, declared, self._in_use(), running))
        self.scanned_for = declared
        self._scanned.set()
        if self._sandbox.model_files != known_files:
            await asyncio.to_thread(router_files.record, self._config, self._sandbox.model_files)

    def _make_default_folder(self) -> None:
        if self._config.models.makes_its_folder:
            with suppress(OSError):  # the scan reports it
                self._config.models.config_dir.mkdir(exist_ok=True)

    def _in_use(self) -> dict[str, Model]:
        """Returns the models with a running backend or tool server, which a disk fault must not end."""
        loaded = {
            name for name, model in self.scan.engine_models.items() if model.backend in self._runner.residents
        }
        return {
            name: model
            for name, model in self.scan.models.items()
            if name in loaded or self._hosts.runs_servers(name)
        }

    def _read(
        self, declared: Mapping[str, Declared], in_use: dict[str, Model], running: list[BackendSpec]
    ) -> Scan:
        found = self._folder.scan()
        pins = self._folder.pins.save(may_forget=not found.broken)
        self._declared_models.add_to(found, declared)
        self._serve_meanwhile(found, declared, in_use)
        found = found.with_problems({}, in_use)
        self._folder.fingerprints.save()
        self._folder.headers.save()
        # A disk that is away must not cost hours of hashing.
        self._folder.hashes.save(may_forget=not (found.broken or found.kept))
        pins += [each.pin for versions in declared.values() for each in versions if each and each.pin]
        specs = [*running, *(model.backend for model in found.engine_models.values())]
        self._cache.claim({*map(key_of, pins), *keys_in(text for spec in specs for text in spec.mentions())})
        found = found.with_problems(self._artifacts.reconcile(found), in_use)
        self._sizing.prepare(found.engine_models)
        self._sizing.save()
        return found

    def _serve_meanwhile(
        self, found: Scan, declared: Mapping[str, Declared], in_use: dict[str, Model]
    ) -> None:
        """Keeps serving a model's earlier revision until its new weights are whole."""
        for name in (found.downloads.keys() & self.scan.models.keys()) - found.models.keys():
            earlier, want = self.scan.models[name], found.downloads[name]
            mentions = earlier.backend.mentions() if isinstance(earlier, EngineModel) else []
            has_lost_its_files = isinstance(want, Pin) and key_of(want) in keys_in(mentions)
            is_own_file = name not in declared or name in found.clashes
            if (is_own_file and not has_lost_its_files) or (has_lost_its_files and name in in_use):
                found.models[name] = earlier

    def _notify(self) -> None:
        for listener in self.listeners:
            listener()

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
            for problem in (
                model.warnings
                if name not in old.models or old.models[name].warnings != model.warnings
                else ()
            ):
                log.warning("%s", problem)
            known = old.findings(name) if name in old.models else []
            for finding in scan.findings(name):
                if finding not in known:
                    log.warning("%s", Problem(str(model.file), finding.key, finding.message))
        self._sandbox.model_files = _model_files(scan, self._sandbox.model_files)
        self._runner.follow(scan.engine_models)
        self._hosts.follow(scan.models)
        self.downloads.follow(scan.downloads.values())
        self._notify()


def _model_files(scan: Scan, earlier: router_files.ModelFiles) -> router_files.ModelFiles:
    """Collects the files that models name.

    A file that is broken cannot say which env files it names, so none is released until it is fixed.
    """

    def normalized(files: Iterable[str | Path | None]) -> frozenset[Path]:
        return frozenset(Path(os.path.normpath(file)) for file in files if file)

    models, kept = scan.models.values(), earlier.env_files if scan.broken else frozenset()
    return router_files.ModelFiles(
        weights=normalized(
            file
            for model in scan.engine_models.values()
            for file in (*model.backend.files(), model.card.template_file)
        ),
        env_files=kept | normalized(file for model in models for file in model.env_files),
    )
