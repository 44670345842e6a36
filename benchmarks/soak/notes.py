"""Saves notes with a server that keeps them on its node's disk, and checks every read that succeeds."""

import json
from contextlib import suppress
from itertools import count

import httpx

from benchmarks.soak.cluster import NOTES

AFFINITY_KEYS = ("", "ann", "bob", "cy")  # The first is the toolset's own home.


class NoteWatch:
    def __init__(self, cluster, rng):
        self._cluster = cluster
        self._rng = rng
        self._numbers = count()
        self._saved = {key: set() for key in AFFINITY_KEYS}
        self.reads = 0
        self.missing = set()

    def look(self):
        key, note = self._rng.choice(AFFINITY_KEYS), f"note{next(self._numbers)}"
        if self._call(key, "save_note", note=note) is not None:
            self._saved[key].add(note)
        if (found := self._call(key, "read_notes")) is not None:
            self.reads += 1
            self.missing |= self._saved[key] - set(found)

    def _call(self, key, tool, **arguments):
        """Returns the notes, or None if the call failed."""
        with suppress(httpx.TransportError):
            affinity = {"affinity": key} if key else {}
            reply = self._rng.choice(self._cluster.masters).try_call(NOTES, tool, arguments, **affinity)
            if reply.is_success:
                return json.loads(reply.json()["result"]["content"][0]["text"])
        return None
