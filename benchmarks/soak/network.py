"""A network namespace for each node, joined to the soak's own by a link that can fail."""

import os
import subprocess
import sys

SHARED_ADDRESS = "10.77.255.1"  # in the soak's own namespace, and reached from every node's

_MARK = "HOSTLER_SOAK_IS_ISOLATED"


def isolate():
    """Runs this command again with a network and mounts of its own, which end when it does."""
    if _MARK not in os.environ:
        unshare = ["unshare", "--net", "--mount"]
        os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _MARK: "1"})
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    ip("link set lo up")
    ip(f"address add {SHARED_ADDRESS}/32 dev lo")


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Link:
    def __init__(self, name, number):
        self.name = name
        self.master_address, self.node_address = f"10.77.{number}.1", f"10.77.{number}.2"
        self.prefix = ["ip", "netns", "exec", name]
        ip(f"netns add {name}")
        ip(f"link add to-{name} type veth peer name out netns {name}")
        ip(f"address add {self.master_address}/24 dev to-{name}")
        ip(f"-n {name} address add {self.node_address}/24 dev out")
        ip(f"-n {name} link set lo up")
        self.mend()

    def cut(self):
        ip(f"link set to-{self.name} down")
        ip(f"-n {self.name} link set out down")

    def blackhole(self, *, to_node, to_master):
        """Packets go to a hardware address that nobody has, so their sender is told nothing."""
        nowhere = "lladdr 02:00:00:00:00:99 nud permanent"
        if to_node:
            ip(f"neighbour replace {self.node_address} dev to-{self.name} {nowhere}")
        if to_master:
            ip(f"-n {self.name} neighbour replace {self.master_address} dev out {nowhere}")

    def mend(self):
        for side, device in (("", f"to-{self.name}"), (f"-n {self.name}", "out")):
            ip(f"{side} link set {device} up")
            ip(f"{side} neighbour flush dev {device} nud all")
        ip(f"-n {self.name} route replace {SHARED_ADDRESS} via {self.master_address}")
