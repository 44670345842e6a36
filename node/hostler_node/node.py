"""A node's parts, and the tasks that keep them current."""

import asyncio
import logging
import secrets
from contextlib import suppress
from functools import partial

from hostler_common.config.credentials import token_proof
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import RequestError
from hostler_common.rpc import route_pb2
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.redaction import Redactor
from hostler_node.declarations.reconciler import Reconciler
from hostler_node.devices.survey import Devices
from hostler_node.engines.artifacts import Artifacts
from hostler_node.engines.hardware import find_devices_in_time
from hostler_node.handler import Handler
from hostler_node.prompt_cache.files import ConversationFiles
from hostler_node.sandbox.sandbox import CANNOT_CONFINE, refuses_servers
from hostler_node.scheduling.externals import Externals
from hostler_node.scheduling.runner import Runner
from hostler_node.scheduling.sizing import Sizing
from hostler_node.snapshot import describe_downloads, describe_load, describe_models, within_limit
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.personal.owners import Owners
from hostler_node.tools.selection.ranking import NodeRanking
from hostler_node.watcher import Watcher
from hostler_node.wire.prompt_log import PromptLog

log = logging.getLogger("hostler.node")


class Node:
    """Builds the parts, and owns their background tasks from `start` to `close`. Uplinks call it."""

    def __init__(self, live: LiveConfig, devices: Devices) -> None:
        self.live = live
        self.config = config = live.config
        self.instance = secrets.token_hex(8)
        self.listeners: set[asyncio.Event] = set()  # each is set when the snapshot may have changed
        self.stopping = False
        artifacts, sizing = Artifacts(config), Sizing(devices)
        self._launcher = Launcher(config)
        self._ranking = NodeRanking(config, self._announce)
        self.listeners.add(self._ranking.wake)
        self.masters = self._ranking.masters
        self._conversations = ConversationFiles(config)
        self.prompt_log = PromptLog()
        self._runner = Runner(devices, sizing, self._launcher, artifacts, self._conversations, self._announce)
        self._hosts = ToolHosts(config, self._runner, self._launcher, self._announce)
        self._owners = Owners(config, self._launcher, self._hosts)
        self._watcher = Watcher(
            config, artifacts, sizing, self._runner, self._hosts, self._launcher.sandbox, self._announce
        )
        self._declarations = Reconciler(config, self._watcher, self._runner, self._announce)
        self._handler = Handler(
            live,
            self._watcher,
            self._declarations,
            self._runner,
            self._hosts,
            self._owners,
            self._ranking.ranker,
            self.prompt_log,
        )
        self._tasks = Tasks()
        self.accept = self._handler.accept
        self.apply = self._declarations.apply
        self.remove_owners = self._owners.remove
        live.listeners.append(self._follow_reload)

    @classmethod
    async def create(cls, live: LiveConfig) -> "Node":
        """Finds the devices, and builds the parts in a thread, as some of them read their saved state."""
        return await asyncio.to_thread(cls, live, await find_devices_in_time(live.config))

    async def start(self) -> None:
        """Scans the models, and starts the services. Raises ConfigError if the folder is unreadable."""
        if refuses_servers(self.config):
            log.warning("engines run unconfined, and no tool server starts: %s", CANNOT_CONFINE)
        await self._launcher.end_orphans()
        await self._runner.open()
        await self._declarations.restore()
        await self._watcher.first_scan()
        self._ranking.start(self._hosts.known_catalogs)
        self._tasks.keep_running(self._watcher.run)
        self._tasks.keep_running(self._watcher.hash_files)
        self._tasks.keep_running(self._launcher.monitor.run)
        self._tasks.keep_running(self._conversations.keep_sweeping)
        self._tasks.keep_running(self._declarations.run)
        self._tasks.keep_running(partial(Externals(self._runner).run, self.config.timings.external_probe))
        self._tasks.keep_running(self._hosts.list_after_each_load)
        self._tasks.keep_running(self._owners.stop_idle)
        self._tasks.keep_running(self._owners.delete_old_folders)
        if name := self.config.models.startup_model:
            self._tasks.spawn(self._load_at_start(name))

    def begin_stopping(self) -> None:
        self.stopping = True
        self._announce()

    async def close(self) -> None:
        await self._tasks.close()
        await self._declarations.close()
        await self._watcher.downloads.close()
        await self._handler.close()
        await self._ranking.close()
        await asyncio.gather(self._runner.close(), self._owners.close(), self._hosts.close())
        await self._conversations.close()

    def snapshot(self) -> route_pb2.Snapshot:
        snapshot = route_pb2.Snapshot(
            models=describe_models(
                self._watcher.scan, self.config, self._runner, self._hosts, self._declarations
            ),
            gpus=self.config.backend.gpus,
            stopping=self.stopping,
            ranking=self._ranking.status,
            ranking_error=self._ranking.error,
            examples_model=self.config.ranking.examples_model,
            learns=self.config.ranking.learn,
            error=self._watcher.folder_error,
            token_proofs=[token_proof(token, self.instance) for token in self.config.cluster.token],
            has_gpu=self._runner.has_gpu,
            labels=self.config.cluster.labels,
            from_master=self.config.models.from_master,
            observed_states=self._declarations.observed_states(),
            downloads=[download for download, _ in describe_downloads(self._watcher, self._declarations)],
        )
        return within_limit(snapshot)

    def heartbeat(self) -> route_pb2.Heartbeat:
        heartbeat = describe_load(self._runner, self._handler.running)
        for download, progress in describe_downloads(self._watcher, self._declarations):
            heartbeat.downloads[download.local_id].CopyFrom(progress)
        return heartbeat

    def _follow_reload(self) -> None:
        Redactor.hide_everywhere(self.config.credentials)
        self._announce()

    def _announce(self) -> None:
        for listener in self.listeners:
            listener.set()

    async def _load_at_start(self, name: str) -> None:
        scanned = Changes()
        self._watcher.listeners.append(scanned.notify)
        await scanned.wait_until(
            lambda: name in self._watcher.scan.models or name not in self._watcher.scan.downloads
        )
        if (model := self._watcher.scan.models.get(name)) is None:
            log.error("models.startup_model: %s is not among this node's usable models", name)
            return
        with suppress(RequestError):  # the runner logs the cause, and the other models go on
            await self._handler.load(model, route_pb2.Trailer())
