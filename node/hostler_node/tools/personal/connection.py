"""Supervises one owner's own process or session of an MCP server."""

import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from hostler_common.config.settings import Limits
from hostler_common.errors import Phase, RequestError, SetupNeeded
from hostler_common.rpc.route_pb2 import Lack
from hostler_common.tasks import Changes, Tasks
from hostler_mcp.errors import HttpFailure, ServerError
from hostler_mcp.npx import NpxStarts
from hostler_mcp.personal import for_owner
from hostler_mcp.session import McpSession
from hostler_node.models.model import Model
from hostler_node.sandbox.person_folder import files_in
from hostler_node.sandbox.sandbox import Confinement
from hostler_node.system.processes import Launcher
from hostler_node.tools.client.connection import ServerConnection
from hostler_node.tools.hosts.base import describe_personal

MAX_SCOPES = 50
LAST_ANSWERS_SECONDS = 5


class PersonalConnection(ServerConnection):
    """All that its server says is its owner's, so `error` says nothing, and `cause` is only for them."""

    refresh_seconds = 300

    def __init__(
        self,
        model: Model,
        name: str,
        launcher: Launcher,
        limits: Limits,
        on_change: Callable[[], None],
        *,
        secrets: Mapping[str, str],
        folder: Path,
    ) -> None:
        # It has a package cache of its own, so its install need not wait for anyone's.
        super().__init__(model, name, launcher, NpxStarts(), limits, on_change)
        self._written = self.definition
        self._folder = folder
        self.definition = for_owner(self._written, secrets, str(files_in(folder)))
        self._base_redactor = self.output.redactor = model.redactor.including(*secrets.values())
        self.cause = ""
        self.has_failed_to_start = False
        self.refusal: HttpFailure | None = None  # It is why the server would open no session.
        self.refused_token = ""  # It is the last one that the server has refused.
        self._has_connected = False
        self._unanswered = 0
        self._answers = Changes()

    def use_token(self, token: str) -> None:
        """Takes a refreshed token. The session goes on, with whatever the server keeps in it."""
        if token != self._access_token:
            self.output.redactor = self._base_redactor.including(token, self._access_token)
            self._access_token = token

    def lack(self, refusal: HttpFailure) -> Lack:
        wanted = re.search(r'(?<![\w-])scope="([ !#-\[\]-~]{1,2000})"', refusal.challenge)
        scopes = wanted[1].split()[:MAX_SCOPES] if wanted and refusal.status == 403 else []
        server = describe_personal(self._written)
        return Lack(server=server, was_refused=True, scopes=scopes, refused_token=self.refused_token)

    async def _connect(self) -> None:
        self._has_connected, token = False, self._access_token
        try:
            await super()._connect()
        except HttpFailure as error:
            if not self._has_connected and self._is_for_owner_to_fix(error):
                self.refusal, self.refused_token = error, token
            raise

    def _is_for_owner_to_fix(self, error: ServerError) -> bool:
        if not (isinstance(error, HttpFailure) and error.asks_for_credentials):
            return False
        return self._written.oauth is not None or bool(describe_personal(self._written).secrets)

    def _on_connected(self, session: McpSession, tasks: Tasks) -> None:
        super()._on_connected(session, tasks)
        self._has_connected = True

    def _report(self, error: str, *, is_starting: bool = False, hint: str = "") -> None:
        self.cause = self.redactor.text(error)[:500] + hint
        self.has_failed_to_start = not (self._has_connected or is_starting)
        state = "is slow to start" if is_starting else "has failed"
        super()._report(error and f"it {state} for one owner, who alone is told why", is_starting=is_starting)

    def _warn(self, text: str) -> None:
        if self.refusal is None:
            super()._warn(text)

    def _refusal(self, error: ServerError) -> RequestError:
        if isinstance(error, HttpFailure) and self._is_for_owner_to_fix(error):
            return SetupNeeded(f"{self._label} has refused its owner's credentials", lacks=[self.lack(error)])
        refusal = super()._refusal(error)
        if refusal.phase is not Phase.RUNNING:
            refusal.quote = self.cause
        return refusal

    @property
    def _may_quote_requests(self) -> bool:
        return True

    @asynccontextmanager
    async def _session_of(self, owner: str, session: McpSession) -> AsyncIterator[McpSession]:
        token = self._access_token
        self._unanswered += 1
        try:
            yield session
        except HttpFailure as error:
            if error.status == 401:
                self.refused_token = token
                self._on_change()
            raise
        finally:
            self._unanswered -= 1
            self._answers.notify()

    async def _before_close(self, session: McpSession) -> None:
        """Other calls are about to be refused too. Only with that answer can they be sent again."""
        if session.is_dead and self.definition.url:
            await self._answers.wait_until(lambda: not self._unanswered, LAST_ANSWERS_SECONDS)

    def _confine(self, temporary: Path) -> Confinement:
        # Without the secrets, or an owner could set one to a path, and be given that.
        definition = for_owner(self._written, {}, str(files_in(self._folder)))
        return self._launcher.sandbox.for_personal_server(definition, temporary, self._folder)
