"""One personal server as one owner has it: started when needed, and remembered while it is stopped."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Limits
from hostler_common.errors import (
    BackendFailed,
    Blame,
    Phase,
    QueueFull,
    RequestError,
    SetupNeeded,
    StaleModel,
    Unavailable,
)
from hostler_common.rpc.route_pb2 import Lack, ToolClient
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.definition import EntryError, ServerConfig, Severity, check_values
from hostler_mcp.personal import for_owner, secret_names
from hostler_node.models.model import Model
from hostler_node.system.processes import Launcher
from hostler_node.tools.hosts.base import describe_personal
from hostler_node.tools.hosts.model_tools import COLD_START_PATIENCE
from hostler_node.tools.personal.connection import PersonalConnection
from hostler_node.tools.personal.slots import Slot, Slots

LISTING_SECONDS = 3600  # A stopped server's tools are listed from memory for this long.
REFUSAL_SECONDS = 30  # Credentials that were refused are not tried again for this long.
MAX_REFUSED_TOKENS = 8
RETRY_BACKOFF = Backoff(1, 30)
RETRY_PATIENCE_SECONDS = 1  # A listing waits this long for a server that failed the last time.


@dataclass(frozen=True)
class Runtime:
    """What all the personal servers of a node share."""

    launcher: Launcher
    limits: Limits
    processes: Slots
    sessions: Slots
    tasks: Tasks
    changes: Changes


@dataclass(eq=False)
class _Run:
    connection: PersonalConnection
    slots: Slots
    slot: Slot
    task: asyncio.Task[None]


class PersonalServer:
    """Owns at most one run that takes requests. Each request gives it the owner's credentials first."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        definition: ServerConfig,
        folder: Path,
        on_change: Callable[[], None],
        on_oauth: Callable[[], None],
    ) -> None:
        """`on_oauth` is called if the server turns out to ask for OAuth."""
        self.definition = definition
        self.tools: list[Any] | None = None
        self.capabilities: frozenset[str] = frozenset()
        self._runtime = runtime
        self._model = model
        self._folder = folder
        self._on_change = on_change
        self._on_oauth = on_oauth
        self._secrets = dict.fromkeys(secret_names(definition), "")
        self._token = ""
        self._refused_tokens: deque[str] = deque(maxlen=MAX_REFUSED_TOKENS)
        self._run: _Run | None = None
        self._runs: set[_Run] = set()  # These include those that are replaced or stopping.
        self._listed_at = 0.0
        self._refusal: Lack | None = None
        self._failure = ""
        self._failures = 0
        self._retry_at = 0.0
        self._is_closed = False

    @property
    def connection(self) -> PersonalConnection | None:
        return self._run.connection if self._run and not self._run.slot.is_stopping else None

    @property
    def is_running(self) -> bool:
        return bool(self._runs)

    @property
    def has_refused_token(self) -> bool:
        return self._refusal is not None and bool(self._token)

    @property
    def has_failed(self) -> bool:
        """Whether it has no tools to list, as it did not start."""
        return self.tools is None and bool(self._failure)

    def lack(self) -> Lack | None:
        """Returns what the owner must set up before the server can run."""
        if all(self._secrets.values()):
            return self._refusal
        lack = Lack(server=describe_personal(self.definition))
        lack.server.secrets[:] = [name for name, value in self._secrets.items() if not value]
        return lack

    def why_unusable(self) -> RequestError | None:
        """The error blames the request, so that one owner's failure counts against no replica."""
        if lack := self.lack():
            return SetupNeeded(f"MCP server {self.definition.name} is not set up", lacks=[lack])
        if self._failure:
            message = f"your own MCP server {self.definition.name} did not start"
            return BackendFailed(message, phase=Phase.LOADING, blame=Blame.REQUEST, quote=self._failure)
        return None

    def take_credentials(self, client: ToolClient) -> None:
        """Raises StaleModel if the master did not know that they are needed."""
        url = self.definition.url if self.definition.oauth else ""
        if not all(name in client.secrets for name in self._secrets) or (
            url and url not in client.access_tokens
        ):
            raise self._changed()
        secrets = {name: client.secrets[name] for name in self._secrets}
        token = client.access_tokens[url] if url else ""
        if self._token and token in self._refused_tokens:
            token = self._token  # This request set out before a refresh, which another has brought already.
        if (secrets, token) == (self._secrets, self._token):
            return
        if secrets != self._secrets or bool(token) != bool(self._token):
            self.retire()
            self.tools, self.capabilities = None, frozenset()
        self._secrets, self._token = secrets, token
        self._refusal, self._failure, self._failures, self._retry_at = None, "", 0, 0
        if self._run is not None:
            self._run.connection.use_token(token)
        self._on_change()

    def adopt(self, model: Model, definition: ServerConfig) -> bool:
        """Takes an edit, or returns False if that needs a new server."""
        if definition.oauth != self.definition.oauth or not definition.is_started_like(self.definition):
            return False
        self._model, self.definition = model, definition
        if connection := self.connection:
            connection.definition = replace(connection.definition, prefix=definition.prefix)
        return True

    async def list_tools(self) -> None:
        """Starts the server if its tools are not known, and waits for its first try. Raises QueueFull."""
        is_known = self.tools is not None and (
            self.connection or time.monotonic() < self._listed_at + LISTING_SECONDS
        )
        if is_known or not self._may_start():
            return
        with self._use() as run:
            changes, connection = self._runtime.changes, run.connection
            await changes.wait_until(lambda: not run.slots.is_waiting(run.slot), self._patience)
            if run.slots.is_waiting(run.slot):
                raise self._too_slow(run)
            seconds = RETRY_PATIENCE_SECONDS if self._failure else self._patience
            await changes.wait_until(lambda: connection.is_tried or run.slot.is_stopping, seconds)
        if self._is_closed:
            raise self._changed()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[PersonalConnection]:
        """Yields the running server, which is not stopped meanwhile. Raises RequestError."""
        deadline = time.monotonic() + self._patience
        while self._may_start():
            with self._use() as run:
                await self._runtime.changes.wait_until(partial(_is_settled, run), deadline - time.monotonic())
                if not _is_settled(run):
                    raise self._too_slow(run)
                if not run.slot.is_stopping:
                    yield run.connection
                    return
        raise (not self._is_closed and self.why_unusable()) or self._changed()

    def retire(self) -> None:
        """Has the current run stop once its calls have ended."""
        if (run := self._run) is not None:
            self._run, run.slot.is_replaced = None, True
            run.slots.note_idle(run.slot)

    def close(self) -> None:
        self._is_closed = True
        self.retire()

    async def stop_now(self) -> None:
        self.close()
        for run in list(self._runs):
            run.slot.stop()
        await self._runtime.changes.wait_until(lambda: not self._runs)

    @property
    def _patience(self) -> float:
        return (1 + COLD_START_PATIENCE) * self._runtime.limits.tool_start_timeout

    def _may_start(self) -> bool:
        return (
            not self._is_closed
            and all(self._secrets.values())
            and time.monotonic() >= self._retry_at
            and self._has_valid_secrets()
        )

    def _has_valid_secrets(self) -> bool:
        """A header takes less than an environment does."""
        try:
            if self.connection is None:
                check_values(for_owner(self.definition, self._secrets, "folder"), Severity.ERROR)
        except EntryError:
            self._failure = f"{' or '.join(self._secrets)} must be printable ASCII on one line; set it again"
            return False
        return True

    def _changed(self) -> StaleModel:
        return StaleModel(f"MCP server {self.definition.name} has just changed; send the request again")

    def _too_slow(self, run: _Run) -> Unavailable:
        if run.slots.is_waiting(run.slot):
            return QueueFull(
                "this node runs all the personal servers that it may (limits.max_personal_servers); retry"
            )
        return Unavailable(
            f"your own MCP server {self.definition.name} is still starting; retry", quote=run.connection.cause
        )

    @contextmanager
    def _use(self) -> Iterator[_Run]:
        if self._run is None or self._run.slot.is_stopping:
            self._run = self._start()
        run = self._run
        run.slot.users += 1
        try:
            yield run
        finally:
            run.slot.users -= 1
            run.slot.used_at = time.monotonic()
            run.slots.note_idle(run.slot)

    def _start(self) -> _Run:
        runtime, name, admitted = self._runtime, self.definition.name, asyncio.Event()
        model = replace(self._model, tools=replace(self._model.tools, servers={name: self.definition}))
        connection = PersonalConnection(
            model,
            name,
            runtime.launcher,
            runtime.limits,
            lambda: self._follow(run),
            secrets=self._secrets,
            folder=self._folder,
        )
        connection.use_token(self._token)

        def admit() -> None:
            admitted.set()
            runtime.changes.notify()

        earlier = [each.task for each in self._runs if each.slot.is_stopping]
        task = runtime.tasks.spawn(self._run_after(earlier, admitted, connection))
        slots = runtime.sessions if self.definition.url else runtime.processes
        run = _Run(connection, slots, Slot(admit, task.cancel, time.monotonic()), task)
        self._runs.add(run)
        task.add_done_callback(lambda _: self._note_end(run))
        slots.add(run.slot)
        return run

    async def _run_after(
        self, earlier: list[asyncio.Task[None]], admitted: asyncio.Event, connection: PersonalConnection
    ) -> None:
        await admitted.wait()
        if earlier:  # An earlier process may still be writing to the same folder.
            await asyncio.wait(earlier, timeout=self._runtime.limits.tool_start_timeout)
        earlier.clear()
        await connection.run()

    def _follow(self, run: _Run) -> None:
        connection, is_current = run.connection, run is self._run
        if connection.refused_token and connection.refused_token not in self._refused_tokens:
            self._refused_tokens.append(connection.refused_token)
        if run.slot.is_starting:  # Whoever stopped waiting for the start will be back.
            run.slot.used_at = time.monotonic()
        run.slot.is_starting = connection.is_starting
        if connection.asks_for_oauth:
            self._on_oauth()
            self.close()
        if connection.has_failed_to_start:
            if is_current:
                self._note_failed_start(connection)
            run.slot.stop()
        elif is_current and connection.is_connected and connection.tools is not None:
            self.tools, self.capabilities = connection.tools, connection.capabilities
            self._listed_at, self._refusal, self._failure, self._failures = time.monotonic(), None, "", 0
        if connection.is_outdated and run is self._run:
            self.retire()
        run.slots.note_idle(run.slot)
        self._on_change()

    def _note_failed_start(self, connection: PersonalConnection) -> None:
        if connection.refusal is None:
            self._failures += 1
            self._refusal, self._failure = None, connection.cause or "it ended at once"
            self._retry_at = time.monotonic() + RETRY_BACKOFF.delay(self._failures)
        elif connection.refused_token == self._token:  # Otherwise a newer token has come meanwhile.
            self._refusal, self._failure, self.tools = connection.lack(connection.refusal), "", None
            self._retry_at = time.monotonic() + REFUSAL_SECONDS

    def _note_end(self, run: _Run) -> None:
        run.slot.is_stopping = True
        self._runs.discard(run)
        if run is self._run:
            self._run = None
        run.slots.remove(run.slot)
        self._runtime.changes.notify()


def _is_settled(run: _Run) -> bool:
    return run.slot.is_stopping or run.connection.is_connected
