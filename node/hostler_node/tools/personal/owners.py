"""Gives each owner their own view of a model's tools, and ends what is idle or no longer wanted."""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hostler_common.config.settings import Config
from hostler_common.errors import KeyRevoked
from hostler_common.rpc.route_pb2 import ToolClient
from hostler_common.tasks import Tasks
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.model_tools import ModelTools
from hostler_node.tools.hosts.node_host import NodeHost
from hostler_node.tools.hosts.tool_hosts import ToolHosts
from hostler_node.tools.personal import folders
from hostler_node.tools.personal.slots import Slots

if TYPE_CHECKING:
    from hostler_node.tools.personal.host import PersonalHost
    from hostler_node.tools.personal.view import PersonalTools

MAX_SESSIONS = 1000  # These are with HTTP servers, which take no process.
MAX_REMEMBERED = 1000  # Past this many owners, those with nothing running are forgotten.
SWEEP_SECONDS = 1
DELETE_SECONDS = 3600


@dataclass(eq=False)
class _Owner:
    hosts: dict[NodeHost, "PersonalHost"] = field(default_factory=dict)
    views: dict[str, "PersonalTools"] = field(default_factory=dict)  # by model
    requests: int = 0


class Owners:
    """Owns every personal server on this node, until `close`."""

    def __init__(self, config: Config, launcher: Launcher, hosts: ToolHosts) -> None:
        self._config = config
        self._launcher = launcher
        self._hosts = hosts
        self._owners: dict[str, _Owner] = {}  # The one that was used last is last.
        self._removed: set[str] = set()
        self._processes = Slots(lambda: config.limits.max_personal_servers, time.monotonic)
        self._sessions = Slots(lambda: MAX_SESSIONS, time.monotonic)
        self._tasks = Tasks()
        hosts.listeners.append(self._follow_files)

    @contextmanager
    def tools_of(self, shared: ModelTools, client: ToolClient) -> Iterator["PersonalTools"]:
        """Yields the view of a model that has personal servers. Its shared hosts must have started."""
        if client.owner in self._removed or not re.fullmatch(r"\w+", client.owner):
            raise KeyRevoked("this person or key has been removed")
        known = self._owners.pop(client.owner, None)
        owner = self._owners[client.owner] = known or _Owner()
        owner.requests += 1
        try:
            view = self._view(client.owner, owner, shared)
            for host in view.own.values():
                host.take_credentials(client)
            yield view
        finally:
            owner.requests -= 1

    def remove(self, owners: Iterable[str]) -> None:
        """Stops their servers at once, and sets their folders aside."""
        if new := set(owners) - self._removed:
            self._removed |= new
            hosts = [
                host for each in new & self._owners.keys() for host in self._owners.pop(each).hosts.values()
            ]
            self._tasks.spawn(self._stop_and_set_aside(hosts, new))

    async def stop_idle(self) -> None:
        limits = self._config.limits
        while True:
            await asyncio.sleep(min(SWEEP_SECONDS, limits.personal_idle_timeout / 4))
            for slots in (self._processes, self._sessions):
                slots.stop_idle(limits.personal_idle_timeout)
            for name in list(self._owners)[:-MAX_REMEMBERED]:
                owner = self._owners[name]
                if not (owner.requests or any(host.is_running for host in owner.hosts.values())):
                    del self._owners[name]

    async def delete_old_folders(self) -> None:
        while True:
            await asyncio.to_thread(folders.delete_old, self._config.people_dir)
            await asyncio.sleep(DELETE_SECONDS)

    async def close(self) -> None:
        await asyncio.gather(
            *(host.stop_now() for owner in self._owners.values() for host in owner.hosts.values())
        )
        await self._tasks.close()

    def _view(self, name: str, owner: _Owner, shared: ModelTools) -> "PersonalTools":
        view, with_personal = owner.views.get(shared.name), shared.hosts_with_personal_servers()
        if view is not None and view.shared is shared and view.own.keys() == with_personal.keys():
            return view
        # These need the MCP SDK, which the shared hosts have loaded by now.
        from hostler_node.tools.personal.host import PersonalHost
        from hostler_node.tools.personal.server import Runtime
        from hostler_node.tools.personal.view import PersonalTools

        limits, changes = self._config.limits, self._hosts.changes
        runtime = Runtime(self._launcher, limits, self._processes, self._sessions, self._tasks, changes)
        for host in with_personal.values():
            if host not in owner.hosts:
                owner.hosts[host] = PersonalHost(runtime, host, self._config.people_dir, name)
        own = {label: owner.hosts[host] for label, host in with_personal.items()}
        view = owner.views[shared.name] = PersonalTools(shared, own, limits, changes)
        return view

    def _follow_files(self) -> None:
        for owner in self._owners.values():
            owner.views = {
                name: each for name, each in owner.views.items() if each.shared is self._hosts.get(name)
            }
            for shared, host in list(owner.hosts.items()):
                if self._hosts.is_current(shared):
                    host.follow_file()
                else:
                    owner.hosts.pop(shared).close()

    async def _stop_and_set_aside(self, hosts: list["PersonalHost"], owners: set[str]) -> None:
        await asyncio.gather(*(host.stop_now() for host in hosts))
        await asyncio.to_thread(folders.set_aside, self._config.people_dir, owners)
