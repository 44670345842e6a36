"""How a fake program and its test talk: a file of events, and gates that the test opens."""

import json
import os
import time
from pathlib import Path


class Stage:
    def __init__(self, home):
        self.home = Path(home)
        # A confined child cannot reach new files in `home` itself, which also holds the routers' configs.
        self.shared = self.home / "shared"
        # Children start in their node's folder of models.
        self.node = Path.cwd().parent.name

    def record(self, event, **facts):
        line = json.dumps({"event": event, "node": self.node, "pid": os.getpid(), **facts}) + "\n"
        descriptor = os.open(self.home / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, line.encode())
        os.close(descriptor)

    def starts(self, model):
        events = map(json.loads, (self.home / "events.jsonl").read_text().splitlines())
        return sum(event["event"] == "start" and event["model"] == model for event in events)

    def wait(self, gate, given_up=lambda: False):
        """True once the gate is open, and False if the caller gives up first."""
        while not (self.home / "gates" / gate).exists():
            if given_up():
                return False
            time.sleep(0.02)
        return True

    def flood(self, line, seconds, pipe):
        """Writes a line again and again, as fast as it is read."""
        self.record("flooding")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pipe.write(line * (65536 // len(line)))
            pipe.flush()

    @property
    def behaviour(self):
        file = self.shared / f"{self.node}.behaviour.json"
        return json.loads(file.read_text()) if file.exists() else {}
