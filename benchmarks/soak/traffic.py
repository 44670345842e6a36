"""The soak's clients. Each request carries a tag of its own, and its outcome is judged as it ends."""

import json
import math
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

import httpx

from benchmarks.soak.cluster import MEANINGS, TOOL_MODELS
from tests.support.router import tokens

CLIENTS = 8
DEADLINE_SECONDS = 55  # the longest limit of the cluster, and the longest pause of the master
CLEAR_STATUSES = (502, 503, 504)


class Wrong(Exception):
    pass


class ClearError(Exception):
    pass


def expect(actual, wanted):
    if actual != wanted:
        raise Wrong(f"got {actual!r}, not {wanted!r}")
    return "right"


def refusal(response):
    response.read()
    if response.status_code not in CLEAR_STATUSES or not response.json()["error"]["message"]:
        raise Wrong(f"{response.status_code} {response.text}")
    raise ClearError(response.text)


class Traffic:
    def __init__(self, master, seed):
        self._master = master
        self._seed = seed
        self.outcomes = Counter()
        self.violations = []
        self.answered_tools = []
        self.outages = []  # when the master was killed, and when it was back
        self.slowest = 0
        self.spared = 0  # right answers that were owed, as no fault could excuse an error
        self._excuses = []  # a model, or None for all, and until when it may fail
        self._lock = threading.Lock()

    @contextmanager
    def running(self):
        done = threading.Event()
        threads = [threading.Thread(target=self._client, args=(number, done)) for number in range(CLIENTS)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()

    @contextmanager
    def blaming(self, model=None):
        """Only requests that run during such a block may fail: those to its model, or else all."""
        self._excuses.append(excuse := [model, math.inf])
        yield
        excuse[1] = time.monotonic()

    def _may_fail(self, model, began):
        return any(culprit in (model, None) and began < end for culprit, end in self._excuses)

    def _client(self, number, done):
        rng = random.Random(f"{self._seed} {number}")
        models = {
            self._chat: MEANINGS,
            self._stream: [*MEANINGS, "kobold"],
            self._call: TOOL_MODELS,
            self._list: TOOL_MODELS,
        }
        while not done.wait(rng.uniform(0, 0.1)):
            tag, began = f"{number}-{rng.getrandbits(64):x}", time.monotonic()
            work = rng.choice([self._chat, self._stream, self._stream, self._call, self._call, self._list])
            model = rng.choice(list(models[work]))
            try:
                outcome = work(rng, model, tag)
            except ClearError as error:
                is_excused = self._may_fail(model, began)
                blame = f"{model} failed for a fault that was not its own: {error}"
                outcome = "clear error" if is_excused else self._violation(work, tag, blame)
            except httpx.TransportError as error:
                excused = any(start < time.monotonic() and began < end for start, end in self.outages)
                outcome = "master was down" if excused else self._violation(work, tag, repr(error))
            except (Wrong, ValueError, LookupError) as error:
                outcome = self._violation(work, tag, repr(error))
            seconds = time.monotonic() - began
            if seconds > DEADLINE_SECONDS:
                outcome = self._violation(work, tag, f"took {seconds:.0f} s")
            with self._lock:
                self.outcomes[outcome] += 1
                self.spared += outcome == "right" and not self._may_fail(model, began)
                self.slowest = max(self.slowest, seconds)

    def _violation(self, work, tag, text):
        self.violations.append(f"{time.strftime('%X')} {work.__name__[1:]} {tag}: {text[:300]}")
        return "wrong"

    def _chat(self, rng, model, tag):
        response = self._master.chat(model, tag, {"pause": rng.uniform(0, 0.1)}, {"weights": True})
        if response.status_code != 200:
            return refusal(response)
        reply = response.json()
        return expect(
            (reply["model"], reply["choices"][0]["message"]["content"]), (model, tag + MEANINGS[model])
        )

    def _stream(self, rng, model, tag):
        wanted = [f"{tag} {number}" for number in range(rng.randint(1, 10))]
        script = [step for token in wanted for step in (token, {"pause": 0.02})]
        if model in MEANINGS:
            script, wanted = [{"weights": True}, *script], [MEANINGS[model], *wanted]
        with self._master.stream(model, *script) as response:
            if response.status_code != 200:
                return refusal(response)
            if rng.random() < 0.1:
                return "hung up"
            received = list(tokens(response.iter_lines()))
        if received and isinstance(received[-1], dict) and received[-1]["message"]:
            expect(received[:-1], wanted[: len(received) - 1])
            raise ClearError(received[-1]["message"])
        return expect(received, wanted)

    def _call(self, rng, model, tag):
        prefix = TOOL_MODELS[model]
        arguments = {"tag": tag, "seconds": rng.uniform(0, 0.1)}
        affinity = {"affinity": rng.randrange(6)} if rng.random() < 0.5 else {}
        response = self._master.try_call(model, f"{prefix}echo", arguments, id=tag, **affinity)
        reply = response.json()
        expect(reply["id"], tag)
        if response.status_code != 200:
            return refusal(response)
        if reply["result"].get("isError") and reply["result"]["content"][0]["text"]:
            raise ClearError(response.text)  # how llama-server reports a server that died
        self.answered_tools.append(tag)
        return expect(json.loads(reply["result"]["content"][0]["text"]), arguments)

    def _list(self, rng, model, tag):
        prefix = TOOL_MODELS[model]
        response = self._master.mcp(model, "tools/list", id=tag)
        if response.status_code != 200:
            return refusal(response)
        reply = response.json()
        return expect((reply["id"], reply["result"]["tools"][0]["name"]), (tag, f"{prefix}big"))
