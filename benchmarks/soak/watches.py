"""What is checked again and again while the soak runs: secrets in output, and the load on each GPU."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil

from benchmarks.rig import process_of
from benchmarks.soak.cluster import DECLARED, DECLARED_SHARE, PRIVATE_WORDS, SHARING
from tests.support.processes import is_alive

LISTINGS = [
    "models",
    "nodes",
    "keys",
    "declarations",
    "requests?failed=true",
    "usage",
    "dashboard/changes",
    f"logs?model={SHARING[0]}",
]


@contextmanager
def repeating(look, seconds):
    done = threading.Event()

    def repeat():
        while not done.wait(seconds):
            look()

    with ThreadPoolExecutor(1) as executor:
        watcher = executor.submit(repeat)
        try:
            yield
        finally:
            done.set()
    watcher.result()  # A watcher that has crashed finds nothing, which must not pass for success.


class SecretWatch:
    def __init__(self, cluster):
        self._cluster = cluster
        self.scanned = 0
        self.leaks = set()

    def scan(self, where, text):
        self.scanned += 1
        secrets = [*self._cluster.secrets, *([] if "/logs" in where else [PRIVATE_WORDS])]
        self.leaks.update(f"{secret} in {where}" for secret in secrets if secret in text)

    def look(self):
        for master in self._cluster.masters:
            for path in ("/metrics", *(f"/router/v1/{listing}" for listing in LISTINGS)):
                with suppress(httpx.TransportError):  # it has been killed
                    self.scan(path, master.get(path.partition("?")[0], **httpx.URL(path).params).text)


class DeviceWatch:
    """By what the nodes report, and by the backends that really run."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.fullest = 0
        self.excesses = set()

    def look(self):
        with suppress(httpx.TransportError):
            for node in self._cluster.master.nodes():
                for device in node["devices"]:
                    self._note(
                        f"{node['node_id']}/{device['index']}, reserved", device["reserved"] / device["total"]
                    )
        for name in "abc":
            with suppress(psutil.Error, KeyError):  # a process has just ended, or has yet to begin
                self._count_backends(name)

    def _count_backends(self, name):
        shares, pids = Counter(), []
        for child in process_of(self._cluster.nodes[name]).children(recursive=True):
            words = child.cmdline()
            # Between its fork and its exec, a backend's own child looks like a second backend.
            if "--port" in words and "--port" not in psutil.Process(child.ppid()).cmdline():
                model = words[words.index("--alias") + 1] if "--alias" in words else "kobold"
                share = (
                    DECLARED_SHARE
                    if model == DECLARED
                    else self._cluster.models[name][model].get("router_gpus", 1)
                )
                shares[child.environ()["CUDA_VISIBLE_DEVICES"]] += share
                pids.append(child.pid)
        if all(map(is_alive, pids)):  # so they all ran at one moment
            for gpu, share in shares.items():
                self._note(f"{name}/{gpu}, running", share)

    def _note(self, device, share):
        self.fullest = max(self.fullest, share)
        if share > 1:
            self.excesses.add(f"{device}: {share:.0%}")
