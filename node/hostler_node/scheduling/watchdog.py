"""Notices a loaded backend that has work and answers nothing.

A silent backend is asked for its health. One that is busy with a long prompt answers that, and is left alone.
"""

import asyncio
from collections.abc import Callable

from hostler_common.config.settings import Limits
from hostler_common.tasks import Tasks
from hostler_node.engines.base import Backend
from hostler_node.models.model import BackendSpec
from hostler_node.scheduling.residents import Resident
from hostler_node.system.silence import TICK_SECONDS

PROBE_SECONDS = 1  # of silence, before the first probe and between probes


async def watch(
    backend: Backend, resident: Resident[BackendSpec], limits: Limits, on_change: Callable[[str], None]
) -> str:
    """Gives `on_change` the cause when the backend hangs, and "" when it wakes. Returns if it never does."""
    hangs_at = PROBE_SECONDS + limits.probe_timeout
    tasks = Tasks()
    is_hung, last_used = False, resident.last_used
    try:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            has_work, last_used = resident.leases > 0 or resident.last_used != last_used, resident.last_used
            for endpoint in backend.endpoints:
                # Probes overlap, because a busy llama-server can leave one unanswered and answer the next.
                if (silence := endpoint.silence.tick(has_work=has_work)) and silence % PROBE_SECONDS == 0:
                    tasks.spawn(endpoint.probe(limits.probe_timeout))
            seconds = max(endpoint.silence.seconds for endpoint in backend.endpoints)
            if is_hung and seconds >= max(limits.hang_timeout, hangs_at):
                return f"{backend.program} answered nothing for {seconds:.0f} s"
            if is_hung != (seconds >= hangs_at):
                is_hung = not is_hung
                on_change(_cause(backend, limits) if is_hung else "")
    finally:
        await tasks.close()


def _cause(backend: Backend, limits: Limits) -> str:
    fate = "its requests fail" if backend.is_external else "it is restarted"
    return (
        f"{backend.program} has stopped answering, even its health check; unless it wakes, "
        f"{fate} after limits.hang_timeout ({limits.hang_timeout:g} s)"
    )
