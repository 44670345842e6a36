"""Conversations with the fake llama-server, whose replies say what it had cached."""

import json
import random

from tests.support.router import content, tokens


def words(seed, count):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(1000)}" for _ in range(count))


class Talk:
    """One conversation. Each turn adds about 20 words."""

    def __init__(self, name, model="A", key="inference", system="", length=400):
        self.name, self.model, self.key = name, model, key
        self.messages = [{"role": "system", "content": system}] * bool(system)
        self.messages.append({"role": "user", "content": words(name, length)})

    def turn(self, master, *, streams=False, **fields):
        """Returns what the engine had cached, by whom, and how many words it read."""
        asked = {"messages": self.messages, "recall": True, "user": self.key[-8:], "key": self.key, **fields}
        if streams:
            with master.stream(self.model, **asked) as reply:
                text = "".join(tokens(reply.raise_for_status().iter_lines()))
        else:
            text = content(master.chat(self.model, **asked))
        self.go_on()
        return json.loads(text)

    def go_on(self):
        more = words(f"{self.name} {len(self.messages)}", 10)
        self.messages += [{"role": "assistant", "content": "I see."}, {"role": "user", "content": more}]
