"""A node's parts, joined: keeps the catalog current and answers its masters' requests."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

import msgspec

from hostler_common import route_pb2
from hostler_common.api_paths import RELAYED_PATHS
from hostler_common.config import Config
from hostler_common.errors import BackendFailed, BadRequest, ConfigError, Problem, Refusal, StaleModel
from hostler_common.link import Link
from hostler_common.logs import log_request
from hostler_common.multiplexer import Stream
from hostler_common.operations import OPERATION_NAMES, TOOL_OPERATIONS
from hostler_common.tasks import Tasks
from hostler_node.engines.artifacts import Artifacts
from hostler_node.inference.relay import relay
from hostler_node.models.folder import ModelFolder, Scan
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Runner
from hostler_node.snapshot import describe_node
from hostler_node.system.processes import Launcher
from hostler_node.tools.toolbox import Toolbox
from hostler_node.wire.exchange import Exchange

log = logging.getLogger("hostler.node")

SCAN_SECONDS = 1
TICK_SECONDS = 0.2


class Node:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.instance = secrets.token_hex(8)
        self.listeners: set[asyncio.Event] = set()  # each is set when the snapshot may have changed
        self.stopping = False
        self._folder = ModelFolder(config)
        self._artifacts = Artifacts(config)
        self._launcher = Launcher(config)
        self.runner = Runner(config, self._launcher, self._artifacts, self.announce)
        self._toolbox = Toolbox(config, self.runner, self._launcher, self.announce)
        self._scan = Scan()
        self._on_disk: Scan | None = None  # the scan before models with unwritable files are set aside
        self._artifact_problems: dict[str, list[Problem]] = {}
        self._folder_error = ""
        self._scanning = asyncio.Lock()
        self._scanned_at = 0.0
        self._upkeep = Tasks()
        self._requests = Tasks()

    async def start(self) -> None:
        """Raises ConfigError if the folder of models cannot be read."""
        await self._launcher.reap_orphans()
        self._adopt(await asyncio.to_thread(self._read_models))
        self._toolbox.ranker.start(self.announce)
        self._upkeep.spawn(self._watch_models())
        self._upkeep.spawn(self._tick())
        if name := self.config.models.startup_model:
            self._upkeep.spawn(self._load_at_start(name))

    def begin_stopping(self) -> None:
        self.stopping = True
        self.announce()

    async def close(self) -> None:
        await self._upkeep.close()
        await self._requests.close()
        await asyncio.gather(self.runner.close(), self._toolbox.close())

    def announce(self) -> None:
        for listener in self.listeners:
            listener.set()

    def snapshot(self) -> route_pb2.Snapshot:
        snapshot = describe_node(self.config, self._scan, self.runner, self._toolbox)
        snapshot.stopping = self.stopping
        snapshot.error = self._folder_error
        return snapshot

    def accept(self, link: Link, stream: Stream) -> None:
        if stream.cancelled:
            return
        exchange = Exchange(link, stream)
        task = self._requests.spawn(self._answer(exchange))

        def on_change() -> None:
            if stream.cancelled:
                task.cancel()
            else:
                exchange.changed.fire()

        stream.on_change = on_change

    async def _answer(self, exchange: Exchange) -> None:
        request, began = exchange.request, time.monotonic()
        try:
            await self._perform(exchange)
        except Refusal as error:
            exchange.fail(error)
        except Exception:
            exchange.fail(BackendFailed("the node failed; its log has the cause", started=True))
            raise
        finally:
            exchange.stream.on_change = None
            log_request(
                log,
                request.path or OPERATION_NAMES.get(request.operation, "unknown"),
                request_id=request.request_id,
                model=request.local_id,
                status=499 if exchange.stream.cancelled else exchange.status,
                ms=round((time.monotonic() - began) * 1000),
            )

    async def _perform(self, exchange: Exchange) -> None:
        request, limits = exchange.request, self.config.limits
        operation = request.operation
        body = await exchange.read_body(
            limits.inference_bytes if operation == route_pb2.INFER else limits.control_bytes
        )
        if operation == route_pb2.INFER and request.path in RELAYED_PATHS:
            await relay(exchange, self._model_for(request), body, self.runner, limits.inference_bytes)
        elif operation in TOOL_OPERATIONS:
            await self._toolbox.answer(exchange, self._model_for(request), body)
        elif operation == route_pb2.LOAD:
            await self._load(self._model_for(request))
            await exchange.send_json(b"{}")
        elif operation == route_pb2.UNLOAD:
            loaded = [model for model in self.runner.runs if request.local_id in ("", model.name)]
            await asyncio.gather(*map(self.runner.unload, loaded))
            await exchange.send_json(b"{}")
        elif operation == route_pb2.READ_LOG:
            await exchange.send_json(msgspec.json.encode(self._output(request.local_id)))
        elif operation == route_pb2.RESCAN:
            await self._rescan()
            if request.local_id in self._scan.broken:
                raise BackendFailed(self._scan.error(request.local_id))
            await exchange.send_json(b"{}")
        else:
            raise BadRequest("this node does not know the operation; run the same version as the master")

    def _model_for(self, request: route_pb2.Request) -> Model:
        model = self._scan.models.get(request.local_id)
        if model is None or model.identity != request.identity:
            raise StaleModel(f"{request.public_id} has just changed on its node; send the request again")
        return model

    async def _load(self, model: Model) -> None:
        if model.settings.has_weights:
            async with self.runner.hold(model):
                pass
        elif host := self._toolbox.host(model.name):
            await host.tool_list(model)

    async def _load_at_start(self, name: str) -> None:
        if name not in self._scan.models:
            log.error("models.startup_model: %s is not among this node's usable models", name)
            return
        with suppress(Refusal):  # the runner logs the cause, and the other models go on
            await self._load(self._scan.models[name])

    def _output(self, name: str) -> list[str]:
        backend, host = self.runner.last_backend.get(name), self._toolbox.host(name)
        lines = [line for server in (backend.servers if backend else []) for line in server.output.lines]
        return lines + (host.output() if host else [])

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.runner.scheduler.tick()

    async def _watch_models(self) -> None:
        # Polling, because change events do not cross network disks or every kind of bind mount.
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            await self._rescan()

    async def _rescan(self) -> None:
        asked_at = time.monotonic()
        async with self._scanning:
            if self._scanned_at > asked_at:
                return
            self._scanned_at = time.monotonic()
            problem = ""
            try:
                self._adopt(await asyncio.to_thread(self._read_models))
            except ConfigError as error:
                problem = str(error)  # the known models stay, as the disk may come back
            if problem != self._folder_error:
                self._folder_error = problem
                log.error("%s", problem or "the folder of models is readable again")
                self.announce()

    def _read_models(self) -> Scan:
        found = self._folder.scan()
        self._folder.fingerprints.save()
        if found != self._on_disk or self._artifact_problems:
            self._artifact_problems = self._artifacts.reconcile(found)
            self._on_disk = found
        usable = {name: model for name, model in found.models.items() if name not in self._artifact_problems}
        return Scan(usable, found.broken | self._artifact_problems)

    def _adopt(self, scan: Scan) -> None:
        old, self._scan = self._scan, scan
        if scan == old:
            return
        for name, model in old.models.items():
            if scan.models.get(name) is not model:
                self.runner.scheduler.retire(model)
                self.runner.last_error.pop(name, None)
        for name in scan.broken:
            if scan.broken[name] != old.broken.get(name):
                log.error("%s", scan.error(name))
        for warning in scan.warnings():
            log.warning("%s", warning)
        self._toolbox.follow(scan.models.values())
        self.announce()
