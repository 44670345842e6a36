"""Watches the memory of the masters, the nodes, and all that they start."""

from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.clients import megabytes
from benchmarks.rig import process_of

MAX_ROUTER_RISE_MB = 32  # at any moment, over its size at rest
MAX_CHILD_MB = 64


class MemoryWatch:
    def __init__(self, routers):
        self._routers = routers
        self._at_rest = {router.name: megabytes(process_of(router)) for router in routers}
        self.rises = Counter()  # by router
        self.child_peaks = Counter()  # by program

    def excesses(self):
        limits = (self.rises, MAX_ROUTER_RISE_MB), (self.child_peaks, MAX_CHILD_MB)
        return {name: round(size) for sizes, limit in limits for name, size in sizes.items() if size > limit}

    def look(self):
        for router in self._routers:
            with suppress(psutil.NoSuchProcess):
                self._sample(router)

    def _sample(self, router):
        process = process_of(router)
        self.rises |= {router.name: megabytes(process) - self._at_rest[router.name]}
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # Between its fork and its exec, a child has no script yet, and shows its parent's size.
                if script := next((word for word in child.cmdline() if word.endswith(".py")), None):
                    self.child_peaks |= {script.rpartition("/")[2]: megabytes(child)}
