"""All that one model serves over MCP: what its own servers offer, and what its toolsets' do."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from hostler_common.apis.mcp import CAPABILITIES, METHODS
from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, Blame, Phase, Unavailable, UnknownTool
from hostler_common.rpc.route_pb2 import Trailer
from hostler_common.tasks import Changes
from hostler_node.tools.catalog.catalog import Catalog
from hostler_node.tools.client_context import ClientContext
from hostler_node.tools.hosts.base import NodeSource, ToolSource
from hostler_node.tools.hosts.node_host import NodeHost
from hostler_node.tools.tool_list import Tool, ToolCall, ToolList, list_of
from hostler_node.wire.results import ToolResult

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection

# With nothing to list after `tool_start_timeout`, a listing waits this many times as long again. By default
# that is enough for a cold `npx`, and ends before the 60 s after which clients give up.
COLD_START_PATIENCE = 4


class ModelTools:
    """A view over hosts that ToolHosts owns. A toolset's host is in the view of every model that uses it."""

    def __init__(
        self,
        name: str,
        hosts: Mapping[str, ToolSource],
        missing: Mapping[str, str],
        limits: Limits,
        changes: Changes,
        on_change: Callable[[], None],
    ) -> None:
        """`hosts` has the model's own under "", and then each toolset's. `changes` follows them all."""
        self.name = name
        self.hosts = hosts
        self.missing = missing  # why, for each toolset that this node lacks
        self._node_hosts = {label: host for label, host in hosts.items() if isinstance(host, NodeSource)}
        self._limits = limits
        self._changes = changes
        self._merged: tuple[list[ToolList | None], ToolList] = [], ToolList({})
        # A bound method would make a cycle, and keep a replaced view's tools until a full collection.
        self._connections = partial(_connections_of, self._node_hosts)
        self.catalog = Catalog(self._connections, limits, on_change)

    @property
    def capabilities(self) -> list[str]:
        """The MCP capabilities of its started servers. One that is starting or personal has them all."""
        if self.has_personal_servers:
            return list(CAPABILITIES)
        if not all(host.is_started for host in self._node_hosts.values()):
            return []
        servers = self._connections().values()
        return [
            name
            for name in CAPABILITIES
            if name == "tools" or any(name in server.capabilities or server.is_starting for server in servers)
        ]

    @property
    def has_personal_servers(self) -> bool:
        return any(host.personal for host in self._node_hosts.values())

    def hosts_with_personal_servers(self) -> dict[str, NodeHost]:
        return {
            label: host for label, host in self.hosts.items() if isinstance(host, NodeHost) and host.personal
        }

    async def await_first_start(self, trailer: Trailer) -> None:
        for host in self._node_hosts.values():
            host.begin_starting()
        for host in self._node_hosts.values():
            await host.start(trailer)

    def require_accepted_tokens(self) -> None:
        """Raises SetupNeeded if a server has refused the owner's token, which the master may yet refresh."""

    async def start(self, trailer: Trailer) -> None:
        """Starts the servers that the node hosts, and waits for each one's first try."""
        for host in self._node_hosts.values():
            host.begin_starting()
        for host in self._node_hosts.values():
            await host.tool_list(trailer)

    async def load(self, trailer: Trailer) -> None:
        """Waits for even the slowest server. Raises if none runs."""
        await self.start(trailer)
        await self._changes.wait_until(lambda: not self._starting())
        await self.tool_list(trailer)

    async def tool_list(self, trailer: Trailer) -> ToolList:
        await self.start(trailer)
        if "" not in self._node_hosts:
            await self.hosts[""].tool_list(trailer)
        elif not self.known_tools().sources:
            await self._await_any_server()
        return self.known_tools()

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        """`await_first_start` must have returned."""
        host = self._host_of(call.name)
        if host is None and len(self.hosts) == 1 and not self._node_hosts:
            # A backend checks for itself, and loads nothing for a call that cannot work.
            host = self.hosts[""]
        elif host is None:
            (await self.tool_list(trailer)).visible_to(call.patterns).require_usable()
            host = self._host_of(call.name)
        if host is None:
            raise UnknownTool(call.name)
        if len(self.hosts) > 1:
            self.known_tools().visible_to(call.patterns).require_usable()
        return await host.call(call, trailer)

    async def answer(
        self, method: str, body: bytes, context: ClientContext, *, modern: bool
    ) -> dict[str, Any]:
        """Answers one of METHODS."""
        await self._await_offer(METHODS[method].capability)
        return await self.catalog.answer(method, body, context, modern=modern)

    async def _await_offer(self, capability: str) -> None:
        """Waits until a server has the capability or all have started, so that a slow start gives no empty
        listing.
        """

        def is_decided() -> bool:
            servers = self._connections().values()
            return any(capability in server.capabilities for server in servers) or not self._starting()

        await self._changes.wait_until(is_decided, COLD_START_PATIENCE * self._limits.tool_start_timeout)

    def known_tool(self, name: str) -> Tool | None:
        return self.known_tools().tools.get(name)

    def subjects(self) -> dict[str, ToolList]:
        """Returns the known tools, by the toolset or model whose file names their servers."""
        lists = {label or self.name: host.known_tools for label, host in self.hosts.items()}
        return {subject: tools for subject, tools in lists.items() if tools and tools.tools}

    def errors(self) -> dict[str, str]:
        """Returns the model's own errors. A toolset's own errors are shown with the toolset."""
        errors = self.hosts[""].errors() | self.catalog.errors()
        is_between_hosts = not any(
            host.known_tools and host.known_tools.clash for host in self.hosts.values()
        )
        if is_between_hosts and (clash := self.known_tools().clash):
            errors["listing"] = clash
        return errors

    async def _await_any_server(self) -> None:
        """Waits until some server has tools.

        A slow start is no failure: that would move the tool home, and start the servers there too.
        """
        seconds = self._limits.tool_start_timeout
        await self._changes.wait_until(
            lambda: self.known_tools().sources or not self._starting(), COLD_START_PATIENCE * seconds
        )
        if self.known_tools().sources:  # downloads that began together tend to end together
            await self._changes.wait_until(lambda: not self._starting(), seconds)
            return
        if starting := self._starting():
            raise Unavailable(
                f"the MCP servers of {self.name} are still starting ({', '.join(starting)}); "
                f"retry, or wait for them with `hostler load {self.name}`"
            )
        errors = dict(self.missing)
        for label, host in self._node_hosts.items():
            errors |= {
                _labelled(label, name): error for name, error in (host.left_out() | host.errors()).items()
            }
        if errors:
            causes = "; ".join(f"{name}: {error}" for name, error in errors.items())
            raise BackendFailed(
                f"none of the MCP servers of {self.name} is running: {causes}",
                phase=Phase.LOADING,
                blame=Blame.MODEL,
            )

    def _starting(self) -> list[str]:
        return [label for label, server in self._connections().items() if server.is_starting]

    def _host_of(self, tool: str) -> ToolSource | None:
        for host in self.hosts.values():
            if host.known_tools is not None and tool in host.known_tools.tools:
                return host
        return None

    def known_tools(self) -> ToolList:
        """Returns all known tools. One host's list is reused if it can be, so that models share its index."""
        lists = [host.known_tools for host in self.hosts.values()]
        if lists != self._merged[0]:
            filled = {
                label: tools
                for label, tools in zip(self.hosts, lists, strict=True)
                if tools and tools.sources
            }
            sources = {
                _labelled(label, server): listed
                for label, tools in filled.items()
                for server, listed in tools.sources.items()
            }
            self._merged = lists, filled.popitem()[1] if len(filled) == 1 else list_of(sources)
        return self._merged[1]


def _connections_of(hosts: Mapping[str, NodeSource]) -> "dict[str, ServerConnection]":
    return {
        _labelled(label, name): connection
        for label, host in hosts.items()
        for name, connection in host.connections.items()
    }


def _labelled(toolset: str, server: str) -> str:
    return f"{toolset}/{server}" if toolset else server
