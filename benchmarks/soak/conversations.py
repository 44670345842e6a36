"""Conversations on a node whose models swap, while its saved files and its backends are damaged."""

import json
import os
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from benchmarks.rig import process_of
from benchmarks.soak.cluster import SWAPPING, SWAPPING_MODELS
from tests.support.conversations import Talk, words

MAX_TURNS = 12
FAULT_SHARE = 0.1
SLOT_FAULTS = [None, None, None, "ignores_restores", "disk_full", "cuts_files"]


class ConversationWatch:
    """Its keys send the same words, so each would be given the others' state by an engine left alone."""

    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng
        self._node = cluster.nodes[SWAPPING]
        self._keys = [cluster.add_key(f"talker-{number}") for number in range(3)]
        self._talks = {}
        self.counts = Counter()
        self.violations = []

    @property
    def restores(self):
        return len(self._cluster.fleet.events("slot", node=SWAPPING, action="restore"))

    def look(self):
        rng = self._rng
        if rng.random() < FAULT_SHARE:
            rng.choice([self._damage_file, self._kill_backend, self._change_weights, self._set_fault])()
            self.counts["faults"] += 1
        place = rng.choice("xy"), rng.choices(SWAPPING_MODELS, (5, 1))[0], rng.choice(self._keys)
        if place not in self._talks or len(self._talks[place].messages) > 2 * MAX_TURNS:
            self._talks[place] = Talk(*place, system=words("system", 300), length=rng.choice([50, 1000]))
        talk = self._talks[place]
        with suppress(httpx.TransportError):
            asked = {"messages": talk.messages, "recall": True, "user": talk.key[-8:], "key": talk.key}
            if (reply := rng.choice(self._cluster.masters).chat(talk.model, **asked)).is_success:
                self._judge(talk, json.loads(reply.json()["choices"][0]["message"]["content"]))

    def _judge(self, talk, turn):
        talk.go_on()
        self.counts["turns"] += 1
        if turn["has_other_weights"] or set(turn["users"]) - {talk.key[-8:]}:
            self.violations.append(turn)

    def _damage_file(self):
        if files := list(self._node.folder.glob("router-store/*/prompt-cache/*/*")):
            with suppress(FileNotFoundError):
                self._rng.choice([os.unlink, lambda file: os.truncate(file, 50)])(self._rng.choice(files))

    def _kill_backend(self):
        with suppress(psutil.Error):
            for child in process_of(self._node).children(recursive=True):
                if "--slot-save-path" in child.cmdline():
                    child.kill()

    def _change_weights(self):
        """The fake takes a file with another time for other weights. Its bytes, and so its ID, stay."""
        os.utime(self._cluster.fleet.home / f"{self._rng.choice(SWAPPING_MODELS)}.gguf")

    def _set_fault(self):
        self._node.behave(total_slots=2, slot_fault=self._rng.choice(SLOT_FAULTS))
