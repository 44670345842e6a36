"""Gives each model and toolset its tool host, and closes the hosts that edits leave behind."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from hostler_common.config.settings import Config
from hostler_common.errors import StaleModel
from hostler_common.rpc.route_pb2 import PersonalServer
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.npx import NpxStarts
from hostler_node.models.model import Model, backend_hosts_tools
from hostler_node.models.scan import missing_toolsets
from hostler_node.scheduling.runner import Runner
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.backend_host import BackendHost
from hostler_node.tools.hosts.base import ToolHost, ToolSource, describe_personal, errors_by_place
from hostler_node.tools.hosts.model_tools import ModelTools
from hostler_node.tools.hosts.node_host import NodeHost
from hostler_node.tools.tool_list import ToolList


class ToolHosts:
    """Owns one host for each file that has MCP on. A host is never closed while a request uses it."""

    def __init__(
        self, config: Config, runner: Runner, launcher: Launcher, on_change: Callable[[], None]
    ) -> None:
        self._config = config
        self._runner = runner
        self._launcher = launcher
        self._npx_starts = NpxStarts()
        self._announce = on_change
        self._hosts: dict[str, ToolHost] = {}
        self._models: Mapping[str, Model] = {}
        self._tools: dict[str, ModelTools] = {}
        self._users: Counter[ToolSource] = Counter()
        self._uses = Changes()
        self.changes = Changes()
        self._closing = Tasks()
        self.listeners: list[Callable[[], None]] = []  # They are called after each change of the files.

    def get(self, name: str) -> ModelTools | None:
        return self._tools.get(name)

    def known_catalogs(self) -> list[tuple[ToolList, dict[str, ToolList]]]:
        """Returns the tools of each model that has listed any, and the same by subject. It starts nothing."""
        return [(tools.known_tools(), found) for tools in self._tools.values() if (found := tools.subjects())]

    def runs_servers(self, name: str) -> bool:
        """Returns whether a model or one of its toolsets has servers running."""
        return any(host.runs_servers for host in self._hosts_of(name))

    def output(self, name: str) -> list[str]:
        """Returns the last lines of a model's shared servers."""
        return [line for host in self._hosts_of(name) for line in host.output()]

    def personal_servers(self, name: str) -> list[PersonalServer]:
        hosts = (host for host in self._hosts_of(name) if isinstance(host, NodeHost))
        return [describe_personal(server) for host in hosts for server in host.personal.values()]

    def has_untried_urls(self, name: str) -> bool:
        return any(isinstance(host, NodeHost) and host.has_untried_urls for host in self._hosts_of(name))

    def is_current(self, host: NodeHost) -> bool:
        return self._hosts.get(host.model.name) is host

    @contextmanager
    def use(self, name: str) -> Iterator[ModelTools]:
        tools = self._tools.get(name)
        if tools is None:
            raise StaleModel(f"MCP has been turned off for {name} on this node")
        for host in tools.hosts.values():
            self._users[host] += 1
        try:
            yield tools
        finally:
            for host in tools.hosts.values():
                self._users[host] -= 1
            self._uses.notify()

    def follow(self, models: Mapping[str, Model]) -> None:
        """Takes the node's models after a change."""
        left, self._hosts = self._hosts, {}
        for name, model in models.items():
            if model.tools.enabled:
                is_kept = name in left and left[name].adopt(model)
                self._hosts[name] = host = left.pop(name) if is_kept else self._new_host(model)
                if self._config.mcp.prestart and isinstance(host, NodeHost):
                    host.begin_starting()
        self._tools = {name: self._tools_of(models[name], models) for name in self._hosts}
        self._models = models
        for host in left.values():
            self._closing.spawn(self._close_when_unused(host))
        for listener in self.listeners:
            listener()

    async def list_after_each_load(self) -> None:
        """Caches a backend's tools after each load, so that a later listing loads nothing."""
        while True:
            backend = await self._runner.next_loaded()
            if isinstance(host := self._hosts.get(backend.launch.spec.name), BackendHost):
                host.refresh(backend)

    async def close(self) -> None:
        self.follow({})
        await self._closing.join()

    def _hosts_of(self, name: str) -> list[ToolHost]:
        tools = self._tools.get(name)
        return [self._hosts[label or name] for label in tools.hosts] if tools else []

    def _tools_of(self, model: Model, models: Mapping[str, Model]) -> ModelTools:
        """Returns a model's tools, which keep their object and its index while the files are unchanged."""
        files = (model.name, *model.tools.toolsets)
        if model.name in self._tools and all(models.get(name) is self._models.get(name) for name in files):
            return self._tools[model.name]
        hosts = {"": self._hosts[model.name]}
        for name in model.tools.toolsets:
            if name in self._hosts and models[name].tools.toolset_digest:
                hosts[name] = self._hosts[name]
        missing = errors_by_place(missing_toolsets(model, models))
        return ModelTools(model.name, hosts, missing, self._config.limits, self.changes, self._announce)

    def _new_host(self, model: Model) -> ToolHost:
        if backend_hosts_tools(model):
            return BackendHost(model, self._runner, self._config.limits, self._on_change)
        return NodeHost(model, self._launcher, self._npx_starts, self._config.limits, self._on_change)

    def _on_change(self) -> None:
        self.changes.notify()
        self._announce()

    async def _close_when_unused(self, host: ToolHost) -> None:
        await self._uses.wait_until(lambda: not self._users[host])
        del self._users[host]
        await host.close()
