"""The master's parts below HTTP, and the tasks that keep them current."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hostler_common.config.reloading import LiveConfig
from hostler_common.tasks import Tasks
from hostler_master.accounts.accounts import Accounts
from hostler_master.declarations.service import Declarations
from hostler_master.fleet.known_nodes import KnownNodes
from hostler_master.fleet.registry import Registry
from hostler_master.fleet.removals import news_of_removals
from hostler_master.fleet.sessions import NodeSessions
from hostler_master.learning.learning import Learning
from hostler_master.oauth.credentials import Credentials
from hostler_master.oauth.sign_on import SignOn
from hostler_master.ranking.model_calls import ModelCalls
from hostler_master.ranking.service import RankingService
from hostler_master.routing.aliases import Aliases
from hostler_master.routing.dispatch import Dispatcher
from hostler_master.routing.ledger_cache import LedgerCache
from hostler_master.routing.picker import ReplicaPicker
from hostler_master.routing.resolver import Resolver
from hostler_master.routing.tool_homes import ToolHomes
from hostler_master.status.cluster_status import ClusterStatus
from hostler_master.status.feed import Feed
from hostler_master.status.history import History
from hostler_master.status.metrics import Metrics
from hostler_master.status.reporter import Reporter
from hostler_master.status.traffic import Traffic
from hostler_master.store.carry_over import carry_over_sqlite
from hostler_master.store.store import Store

if TYPE_CHECKING:
    from hostler_master.fleet.port import NodePort

PRUNE_SECONDS = 2
REMOVAL_SECONDS = 1


class Master:
    """Builds the parts, and owns their background tasks from `start` to `close`. The API calls the parts."""

    def __init__(
        self,
        live: LiveConfig,
        store: Store,
        stopping: asyncio.Event,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.live = live
        self.config = config = live.config
        self.stopping = stopping
        self.registry = Registry(clock, config.timings)
        self.known_nodes = KnownNodes(self.registry, store)
        self.sessions = NodeSessions(config, self.registry)
        self.accounts = Accounts(config, store, clock)
        self.ledger_cache = LedgerCache(store, self.registry)
        self.accounts.keyring.local_id_of = self.ledger_cache.local_id
        self.sign_on = SignOn(config.auth, self.accounts)
        self.credentials = Credentials(self.accounts.vault)
        self.resolver = Resolver(self.registry, self.ledger_cache)
        self.aliases = Aliases(config.models, self.ledger_cache)
        self.homes = ToolHomes(config, store, self.registry, self.ledger_cache)
        self.picker = ReplicaPicker(self.registry, self.resolver, self.homes)
        self.dispatcher = Dispatcher(self.resolver, self.picker, clock)
        self.declarations = Declarations(config, store, self.registry, self.ledger_cache, self.sessions)
        self.learning = Learning(store, config.ranking)
        self.status = ClusterStatus(
            config,
            self.registry,
            self.known_nodes,
            self.ledger_cache,
            self.homes,
            self.aliases,
            self.declarations.cache,
        )
        self.metrics = Metrics()
        self.history = History()
        traffic = Traffic()
        self.reporter = Reporter(self.accounts.usage.buffer, self.metrics, self.history, traffic)
        models = ModelCalls(self.aliases, self.dispatcher, self.reporter.report)
        self.ranking = RankingService(config.ranking, store, self.registry, self.sessions, models)
        self.feed = Feed(self.status, self.declarations.cache, traffic, clock)
        self._store = store
        self._port: NodePort | None = None
        if config.cluster.role == "master":
            from hostler_master.fleet import port  # a standalone router need not load gRPC

            self._port = port.NodePort(live, self.sessions)
        self._tasks = Tasks()
        live.listeners += [
            self.accounts.follow_reload,
            self.sessions.reauthenticate_all,
            self.ranking.tell_nodes,
        ]

    def store_error(self) -> str:
        in_caches = self.declarations.cache.store.error or self.learning.cache.store.error
        return self.ledger_cache.store_error or self.accounts.store_error or in_caches

    async def start(self) -> None:
        await asyncio.to_thread(carry_over_sqlite, self.config, self._store)
        await self.ledger_cache.load()
        await self.accounts.start()
        await self.declarations.start()
        await self.learning.start()
        self.ranking.start()
        if self._port is not None:  # a standalone router misses no node, even if its own ID has changed
            await self.known_nodes.load(
                node for entry in self.ledger_cache.ledger.entries for node in entry.holders
            )
            self._tasks.keep_running(self.known_nodes.run)
            await self._port.start()
        self._tasks.keep_running(self.ledger_cache.run)
        self._tasks.keep_running(self.homes.save_after_outages)
        self._tasks.keep_running(self.sessions.sweep)
        self._tasks.keep_running(self._prune)
        self._tasks.keep_running(self._tell_of_removals)
        self._tasks.keep_running(self.sign_on.run)

    async def close(self) -> None:
        await self._tasks.close()
        await self.sign_on.close()
        await self.declarations.close()
        await self.learning.close()
        self.ledger_cache.close()
        self.known_nodes.close()
        self.homes.affinities.close()
        self.sessions.close()
        if self._port is not None:
            await self._port.stop()
        await self.ranking.close()
        self.reporter.flush()
        await self.accounts.close()
        await asyncio.to_thread(self._store.close)

    async def _tell_of_removals(self) -> None:
        removed = self.accounts.keyring.directory.removed_owners
        while True:
            await asyncio.sleep(REMOVAL_SECONDS)
            for node, message in news_of_removals(self.registry.nodes.values(), removed):
                self.sessions.send(node, message)

    async def _prune(self) -> None:
        while True:
            await asyncio.sleep(PRUNE_SECONDS)
            for node_id in self.registry.drop_long_gone():
                self.metrics.drop_node(node_id)
            self.feed.drop_idle()
            self.homes.rules.review()
