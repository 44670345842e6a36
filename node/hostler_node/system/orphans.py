"""Ends, once at start, the processes that no keeper was left to end.

They remain when the keepers were killed together with their node. Only a variable that they have all
inherited can then lead to them.
"""

import asyncio
import os
from contextlib import suppress
from functools import partial

import psutil

from hostler_common.tasks import in_daemon_thread
from hostler_node.system.child import is_running, kill_all

OWNER_VARIABLE = "ROUTER_CHILD_OF"
SEARCH_SECONDS = 5


def owner_tag(family: str) -> str:
    return f"{family}:{os.getpid()}"


async def end_orphans(family: str) -> None:
    pids = await asyncio.to_thread(psutil.pids)
    # The thread is a daemon, because reading the environment of a stuck process can block for ever.
    with suppress(TimeoutError):
        await asyncio.wait_for(in_daemon_thread(partial(_find_and_kill, family, pids)), SEARCH_SECONDS)


def _find_and_kill(family: str, pids: list[int]) -> None:
    """`pids` were listed before this node started any child."""
    for pid in pids:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            its_family, _, owner = process.environ().get(OWNER_VARIABLE, "").partition(":")
            if its_family == family and owner.isdecimal() and not _is_other_live_process(int(owner)):
                kill_all([process, *process.children(recursive=True)])


def _is_other_live_process(pid: int) -> bool:
    try:
        return pid != os.getpid() and is_running(psutil.Process(pid))
    except psutil.Error:
        return False
