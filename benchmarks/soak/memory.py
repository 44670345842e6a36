"""Watches the memory of the masters, the nodes, and all that they start."""

import time
from collections import Counter, defaultdict, deque
from contextlib import suppress

import psutil

from benchmarks.clients import megabytes
from benchmarks.rig import process_of

MAX_HELD_RISE_MB = 32  # over a router's size at rest
# A reload that brings a new token runs scrypt, which takes this much more for some tens of milliseconds.
KEY_DERIVATION_MB = 17
MAX_PEAK_RISE_MB = MAX_HELD_RISE_MB + KEY_DERIVATION_MB
MAX_CHILD_MB = 64
HELD_SAMPLES = 3  # Memory counts as held if it is there in this many samples in a row.
MB_PER_MIB = 2**20 / 1e6


def comparable_sizes(cluster, greedy):
    """Returns the size of each master, and of the node that is never killed.

    malloc may or may not return what a burst of requests has freed. So a master is measured while its
    memory budget is full, when that heap is in use either way.
    """
    sizes = []
    for master in cluster.masters:
        with greedy.full_memory_budget(master):
            sizes.append(_held_megabytes(master))
    return [*sizes, _held_megabytes(cluster.nodes["a"])]


def _held_megabytes(router):
    samples = []
    for _ in range(HELD_SAMPLES):
        time.sleep(0.4)
        samples.append(megabytes(process_of(router)))
    return min(samples)


class MemoryWatch:
    """The kernel records each router's peak, so one that falls between two samples is seen too."""

    def __init__(self, routers):
        self._routers = routers
        self._at_rest = {router.name: router.memory()[0] for router in routers}
        self._recent_rises = defaultdict(lambda: deque([0], HELD_SAMPLES))
        self.held_rises, self.peak_rises = Counter(), Counter()  # by router
        self.child_peaks = Counter()  # by program

    def excesses(self):
        limits = {
            "held by": (self.held_rises, MAX_HELD_RISE_MB),
            "peak of": (self.peak_rises, MAX_PEAK_RISE_MB),
            "child": (self.child_peaks, MAX_CHILD_MB),
        }
        return {
            f"{kind} {name}": round(size)
            for kind, (sizes, limit) in limits.items()
            for name, size in sizes.items()
            if size > limit
        }

    def look(self):
        for router in self._routers:
            with suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):  # It has been killed.
                self._sample_router(router)
                self._sample_children(router)

    def _sample_router(self, router):
        now, peak = ((size - self._at_rest[router.name]) * MB_PER_MIB for size in router.memory())
        recent = self._recent_rises[router.name]
        recent.append(now)
        self.held_rises |= {router.name: min(recent)}
        self.peak_rises |= {router.name: peak}

    def _sample_children(self, router):
        for child in process_of(router).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # Between its fork and its exec, a child has no script yet, and shows its parent's size.
                if script := next((word for word in child.cmdline() if word.endswith(".py")), None):
                    self.child_peaks |= {script.rpartition("/")[2]: megabytes(child)}
