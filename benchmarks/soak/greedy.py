"""A key that tries to shut the others out. Its work waits at a gate, so turns are counted and not timed."""

import json
import secrets
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager

from benchmarks.soak.cluster import CONTEXT, CROWDED, MAX_QUEUE, QUEUED_MODELS
from tests.support import wire
from tests.support.processes import until
from tests.support.router import bearer, chat_body, rpc_request

ANSWER_SECONDS = 15  # for a request that has nothing to wait for
LARGE_CALL = {"name": "wait", "arguments": {"gate": "never", "padding": "x" * 100_000}}


class Greedy:
    """Each method notes in `violations` if the other key waits for more than one turn, or is refused."""

    def __init__(self, cluster, rng):
        self._cluster = cluster
        self._fleet = cluster.fleet
        self._rng = rng
        self._key = cluster.add_key("greedy", priority="low")
        self._other = cluster.add_key("other")
        self.violations = []
        self.served_beside = 0

    def kinds(self):
        return [
            self.block_a_swap,
            self.send_many_prompts,
            self.hold_memory,
            self.fill_queue,
            self.fill_context,
        ]

    def block_a_swap(self):
        with self._gate() as gate:
            self._greedy_chat("m", gate, stream=True, max_tokens=100_000)
            self._fleet.wait_for("request", tag=gate["gate"])
            self._greedy_chat("n")
            # Once its own further requests wait, the swap's patience has run out.
            until(lambda: self._greedy_chat("m") and self._queued("m"))
            self._expect_served("beside a swap", [self._others_chat("m")])

    def send_many_prompts(self):
        with self._gate() as gate:
            tag, others_tag = gate["gate"], secrets.token_hex(8)
            body = {"model": "one-slot", "prompt": ["a"] * 500, "script": [gate, "a"], "tag": tag}
            batch = self._fleet.later(self._master().post, "/v1/completions", body, headers=bearer(self._key))
            until(lambda: self._queued("one-slot") == 499)
            chat = self._others_chat("one-slot", tag=others_tag)
            until(lambda: self._queued("one-slot") == 500)
        self._expect_served("behind 500 prompts", [chat])
        batch.result()
        order = [event["tag"] for event in self._fleet.events("request") if event["tag"] in (tag, others_tag)]
        if others_tag not in order[:2]:
            self.violations.append("a chat waited for more than one of 500 prompts")

    def hold_memory(self):
        master = self._master()
        with self.full_memory_budget(master):
            admin = self._fleet.later(master.admin, "resume", node_id=CROWDED)
            chat = self._fleet.later(master.chat, "m", key=self._other)
            call = self._fleet.later(master.try_call, "slow", "echo", LARGE_CALL, key=self._other)
            self._expect_served("beside a full memory budget", [admin, chat, call])

    @contextmanager
    def full_memory_budget(self, master):
        key = self._cluster.add_key("hoarder", allow="inference,tools")
        data = json.dumps(rpc_request("tools/call", LARGE_CALL)[0]).encode()
        with ExitStack() as sockets:

            def is_refused_after_more():
                for missing in (0, 1) * 5:  # Half are slow calls, and half are uploads that never finish.
                    head = wire.head("/router/mcp?model=slow", key, f"Content-Length: {len(data) + missing}")
                    sockets.enter_context(wire.connect(master)).sendall(head + data)
                return "memory_budget_mb" in master.try_call("slow", "echo", LARGE_CALL, key=key).text

            until(is_refused_after_more)
            yield
            self._master().revoke("hoarder").raise_for_status()
            until(
                lambda: any(
                    row["status"] == 401 for row in master.listed("requests", key="hoarder", limit=20)
                )
            )

    def fill_queue(self):
        with self._gate() as gate:
            self._greedy_chat("m", gate)
            self._fleet.wait_for("request", tag=gate["gate"])
            for model in QUEUED_MODELS * 3:
                self._greedy_chat(model)
            until(lambda: self._queued(*QUEUED_MODELS) == len(QUEUED_MODELS) * 3)
            chats = [self._others_chat("n") for _ in range(6)]
            until(lambda: self._queued("n") == 6 or any(chat.done() for chat in chats))
            assert self._queued("n", *QUEUED_MODELS) <= MAX_QUEUE
        self._expect_served("in a full queue", chats, 30)

    def fill_context(self):
        padding, overflows = "word " * (CONTEXT // 2), len(self._fleet.events("context_is_full"))
        with self._gate() as gate:
            self._greedy_chat("m", gate, padding=padding)
            self._fleet.wait_for("request", tag=gate["gate"])
            chat = self._others_chat("m", padding=padding)
            until(lambda: self._queued("m") or chat.done())
        self._expect_served("behind a long prompt", [chat])
        if len(self._fleet.events("context_is_full")) > overflows:
            self.violations.append("two long prompts were sent into one context")

    @contextmanager
    def _gate(self):
        until(lambda: self._cluster.master.nodes(node_id=CROWDED, active=0, queued=0), 60)
        name = secrets.token_hex(8)
        try:
            yield {"gate": name}
        finally:
            self._fleet.open(name)

    def _master(self):
        return self._rng.choice(self._cluster.masters)

    def _greedy_chat(self, model, gate=None, **fields):
        body = chat_body(model, *filter(None, [gate]), "a", tag=gate and gate["gate"], **fields)
        return self._fleet.later(self._master().post, "/v1/chat/completions", body, headers=bearer(self._key))

    def _others_chat(self, model, **fields):
        return self._fleet.later(self._master().chat, model, key=self._other, **fields)

    def _queued(self, *models):
        return sum(row["queued"] for row in self._cluster.master.rows() if row["public_id"] in models)

    def _expect_served(self, where, requests, seconds=ANSWER_SECONDS):
        done, waiting = wait(requests, seconds)
        refused = [request.result().text for request in done if not request.result().is_success]
        self.violations += [f"another key was refused {where}: {text[:300]}" for text in refused]
        self.violations += [f"another key was kept waiting {where}" for _ in waiting]
        self.served_beside += len(done) - len(refused)
