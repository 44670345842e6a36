"""Notices when a running child can reach a file that has become protected, as an `envFile` named later.

Landlock's rules cannot be tightened from outside, so such a child's owner must restart it.
"""

import asyncio
from collections.abc import Sequence

from hostler_common.tasks import Changes
from hostler_node.sandbox.policy import Limit
from hostler_node.sandbox.sandbox import Confinement, Sandbox

RESTART_REASON = "can reach a file that is now protected, so it restarts once its running requests end"


class SandboxMonitor:
    """Owns the latest reading of what is protected. The node runs it, and each child's owner waits on it."""

    def __init__(self, sandbox: Sandbox, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._sandbox = sandbox
        self._limits: frozenset[Limit] = frozenset()
        self._changes = Changes()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._poll_seconds)
            if (limits := await asyncio.to_thread(self._read_limits)) != self._limits:
                self._limits = limits
                self._changes.notify()

    async def until_outdated(self, confinements: Sequence[Confinement]) -> None:
        """Returns once any of them allows more than a limit that has been added since it was made."""
        while True:
            checked = self._limits
            if await asyncio.to_thread(self._is_outdated, confinements, checked):
                return
            await self._await_change_from(checked)

    async def _await_change_from(self, limits: frozenset[Limit]) -> None:
        await self._changes.wait_until(lambda: self._limits is not limits)

    def _is_outdated(self, confinements: Sequence[Confinement], limits: frozenset[Limit]) -> bool:
        # The reading may be older than the child, and hold a limit that has been lifted since.
        return any(each.exceeds(limits) and each.exceeds(self._read_limits()) for each in confinements)

    def _read_limits(self) -> frozenset[Limit]:
        try:
            return self._sandbox.limits()
        except OSError:  # as when descriptors have run out
            return self._limits
