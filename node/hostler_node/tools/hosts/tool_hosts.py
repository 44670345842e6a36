"""Gives each model its tool host, and closes the hosts that edits leave behind."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hostler_common.config import Limits
from hostler_common.errors import StaleModel
from hostler_common.tasks import Changes, Tasks
from hostler_node.models.model import Model
from hostler_node.scheduling.runner import Runner
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.backend_host import BackendHost
from hostler_node.tools.hosts.base import ToolHost
from hostler_node.tools.hosts.node_host import NodeHost


class ToolHosts:
    """Owns one host for each model that has MCP on. A host is never closed while a request uses it."""

    def __init__(
        self, limits: Limits, runner: Runner, launcher: Launcher, on_change: Callable[[], None]
    ) -> None:
        self._limits = limits
        self._runner = runner
        self._launcher = launcher
        self._on_change = on_change
        self._hosts: dict[str, ToolHost] = {}
        self._users: Counter[ToolHost] = Counter()
        self._changes = Changes()
        self._closing = Tasks()

    def get(self, name: str) -> ToolHost | None:
        return self._hosts.get(name)

    @contextmanager
    def use(self, name: str) -> Iterator[ToolHost]:
        host = self._hosts.get(name)
        if host is None:
            raise StaleModel(f"MCP has been turned off for {name} on this node")
        self._users[host] += 1
        try:
            yield host
        finally:
            self._users[host] -= 1
            self._changes.notify()

    def follow(self, models: Mapping[str, Model]) -> None:
        """Takes the node's models after a change."""
        left, self._hosts = self._hosts, {}
        for name, model in models.items():
            if model.tools.enabled:
                is_kept = name in left and left[name].adopt(model)
                self._hosts[name] = left.pop(name) if is_kept else self._new_host(model)
        for host in left.values():
            self._closing.spawn(self._close_when_unused(host))

    async def list_after_each_load(self) -> None:
        """A backend's tools can be read only while it is loaded, and a later listing should load nothing."""
        while True:
            backend = await self._runner.next_loaded()
            if isinstance(host := self._hosts.get(backend.launch.spec.name), BackendHost):
                host.refresh(backend)

    async def close(self) -> None:
        self.follow({})
        await self._closing.join()

    def _new_host(self, model: Model) -> ToolHost:
        if model.engine.servers:
            return BackendHost(model, self._runner, self._limits, self._on_change)
        return NodeHost(model, self._launcher, self._limits, self._on_change)

    async def _close_when_unused(self, host: ToolHost) -> None:
        await self._changes.wait_until(lambda: not self._users[host])
        del self._users[host]
        await host.close()
