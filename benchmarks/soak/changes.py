"""What an admin does to a running cluster, and faults of the store. None of it may fail any request."""

import signal
import time

from benchmarks.soak.cluster import SHARING
from hostler_common.config.credentials import new_key
from tests.support.processes import until
from tests.support.router import KEYS

HUB_FAULTS = ["cut", "stall", "corrupt", "ignore_range", "too_long", 503]


class Changes:
    def __init__(self, cluster, traffic, secrets, rng):
        self._cluster = cluster
        self._traffic = traffic
        self._secrets = secrets
        self._rng = rng

    def kinds(self):
        return [
            *(self.roll_out, self.reload, self.replace_keys),
            *(self.crash_store, self.freeze_store, self.quote_secrets),
        ]

    def begin_rollout(self):
        """For the faults of hosts to strike. One download stops half way for a while."""
        cluster = self._cluster
        cluster.publish()
        cluster.hub.faults.extend(self._rng.sample(HUB_FAULTS, 2))
        gate, seconds = cluster.hub.hold(), self._rng.uniform(1, 6)
        cluster.fleet.later(lambda: gate.wait(seconds) or gate.set())
        cluster.declare(self._rng.choice(cluster.masters), replicas := self._rng.randint(0, 1))
        return replicas

    def roll_out(self):
        replicas = self.begin_rollout()
        until(lambda: self._cluster.has_rolled_out(replicas), 120)

    def reload(self):
        """Each gets a new spare token, and another limit."""
        self._cluster.secrets.append(spare := new_key("cluster"))
        for router in self._cluster.routers:
            limits = {"max_queue_mb": self._rng.randint(100, 200)}
            router.edit(cluster={"token": [KEYS["cluster"], spare]}, limits=limits)
        first, second = self._rng.sample(self._cluster.masters, 2)
        outcome = first.admin("reload").raise_for_status().json()
        assert outcome["ok"] and "cluster.token" in outcome["changed"], outcome
        second.send_signal(signal.SIGHUP)

    def replace_keys(self):
        """A client's key is rotated, and a visitor's is made and revoked."""
        cluster, name = self._cluster, self._rng.choice(list(self._traffic.keys))
        secret = cluster.master.admin(f"keys/{name}/rotate").raise_for_status().json()["key"]
        cluster.secrets.append(secret)
        until(lambda: all(master.get("/v1/models", secret).is_success for master in cluster.masters))
        self._traffic.keys[name] = secret
        visitor = cluster.add_key("visitor")
        self._rng.choice(cluster.masters).revoke("visitor").raise_for_status()
        until(lambda: all(master.get("/v1/models", visitor).status_code == 401 for master in cluster.masters))

    def crash_store(self):
        self._cluster.store.stop()
        time.sleep(self._rng.uniform(1, 8))
        self._cluster.store.start()
        self._await_store()

    def freeze_store(self):
        """Long enough, at times, for a master to give up on a write that then takes effect."""
        with self._cluster.store.frozen():
            time.sleep(self._rng.uniform(2, 12))
        self._await_store()

    def quote_secrets(self):
        """These two tools put their server's token in their errors."""
        for model in SHARING:
            for tool in ("fail", "refuse"):
                self._secrets.scan(f"the reply of {tool}", self._cluster.master.try_call(model, tool).text)

    def _await_store(self):
        for master in self._cluster.masters:
            until(lambda master=master: master.get("/router/v1/usage").is_success, 60)
            until(lambda master=master: not master.get("/router/v1/nodes").json()["store_error"], 60)
