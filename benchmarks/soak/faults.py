"""Faults of hosts and links, which may fail any request. Each is undone before its method returns."""

import math
import signal
import time
from contextlib import suppress

import psutil

from benchmarks.rig import process_of
from benchmarks.soak.cluster import NOTES


class Faults:
    def __init__(self, cluster, traffic, rng):
        self._cluster = cluster
        self._traffic = traffic
        self._rng = rng

    def kinds(self):
        """Those that may strike at any time. Node a is never restarted, so that its memory tells."""
        return [
            *(self.kill_backend, self.kill_tool_server, self.kill_node, self.stop_node),
            *(self.pause_child, self.pause_node, self.pause_master, self.cut_link, self.blackhole_link),
            *(self.edit_threads, self.edit_identity, self.break_file, self.restart_tool_home),
        ]

    def kill_backend(self):
        self._signal_child(("llama.py", "kobold.py"), signal.SIGKILL)

    def kill_tool_server(self):
        self._signal_child(("mcp_server.py",), signal.SIGKILL)

    def kill_node(self, number=signal.SIGKILL, name=None):
        node = self._cluster.nodes[name or self._rng.choice("bc")]
        node.stop(number)
        self._linger(3)
        node.start()

    def stop_node(self):
        self.kill_node(signal.SIGTERM)

    def restart_tool_home(self):
        homes = [row["node_id"] for row in self._cluster.master.rows(public_id=NOTES, tool_home=True)]
        self.kill_node(self._rng.choice([signal.SIGTERM, signal.SIGKILL]), next(iter(homes), None))

    def kill_master(self):
        master = self._rng.choice(self._cluster.masters)
        outage = [master, time.monotonic(), math.inf]
        self._traffic.outages.append(outage)
        master.stop(signal.SIGKILL)
        self._linger(3)
        master.start()
        outage[-1] = time.monotonic()

    def pause_child(self):
        child = self._signal_child((".py",), signal.SIGSTOP)
        self._linger(12)
        with suppress(psutil.NoSuchProcess, AttributeError):
            child.resume()

    def pause_node(self, router=None):
        router = router or self._cluster.nodes[self._rng.choice("abc")]
        router.send_signal(signal.SIGSTOP)
        self._linger(12)
        router.send_signal(signal.SIGCONT)

    def pause_master(self):
        self.pause_node(self._rng.choice(self._cluster.masters))

    def cut_link(self):
        link = self._cluster.links[self._rng.choice("abc")]
        link.cut()
        self._linger(15)
        link.mend()

    def blackhole_link(self):
        link = self._cluster.links[self._rng.choice("abc")]
        to_node, to_master = self._rng.choice([(True, True), (True, False), (False, True)])
        link.blackhole(to_node=to_node, to_master=to_master)
        self._linger(15)
        link.mend()

    def edit_threads(self):
        self._edit(threads=self._rng.randint(1, 64))

    def edit_identity(self):
        self._edit(contextsize=self._rng.choice([1024, 2048]))

    def break_file(self):
        self._edit(contextsize="half written")

    def _edit(self, **changes):
        name = self._rng.choice("abc")
        model, settings = self._rng.choice(list(self._cluster.models[name].items()))
        self._cluster.nodes[name].write_model(model, settings | changes)
        time.sleep(1.5)  # long enough for the node to notice
        self._linger(3)
        self._cluster.nodes[name].write_model(model, settings)

    def _signal_child(self, scripts, number):
        node, pick = self._cluster.nodes[self._rng.choice("abc")], self._rng.random()
        with suppress(psutil.NoSuchProcess, IndexError):
            family = process_of(node).children(recursive=True)
            children = [one for one in family if any(word.endswith(scripts) for word in one.cmdline())]
            child = children[int(pick * len(children))]
            child.send_signal(number)
            return child

    def _linger(self, most):
        time.sleep(self._rng.uniform(0.2, most))
