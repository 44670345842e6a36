"""The soak's clients. Each request carries a tag of its own, and its outcome is judged as it ends."""

import json
import math
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import httpx

from benchmarks.soak.cluster import DECLARED, MEANINGS, TOOL_MODELS
from tests.support.router import Router, bearer, tokens

CLIENTS = 8
DEADLINE_SECONDS = 55  # the longest limit of the cluster, and the longest pause of the master
CLEAR_STATUSES = (502, 503, 504)
# The last two clients' key is held to these. They also ask for what it hides.
PATTERNS = {"models": ["twin*", "tools", "agent"], "tools": ["big", "echo"]}
HELD, FORBIDDEN = "held", "forbidden"
CHAT_TOKENS = 2


class Wrong(Exception):
    pass


class ClearError(Exception):
    pass


class Request(NamedTuple):
    rng: random.Random
    master: Router
    key: str  # its name
    model: str
    tag: str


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
    def __init__(self, cluster, secrets, seed):
        self._cluster = cluster
        self._secrets = secrets
        self._seed = seed
        self.keys = {name: cluster.add_key(name) for name in ("team", "early", "late")}
        self.keys[HELD] = cluster.add_key(HELD, **PATTERNS)
        # Whole chats go under a key of their own, as their tokens are known exactly.
        self.metered = "early"
        self.tokens_received, self.tokens_in_doubt = Counter(), Counter()
        self.outcomes = Counter()
        self.violations = []
        self.answered_tools = []
        self.outages = []  # a master, when it was killed, and when it was back
        self.slowest = 0
        self.spared = 0  # right answers that were owed, as no fault could excuse an error
        self._excuses = []  # models, or none for all, and until when they may fail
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
    def blaming(self, *models):
        """Only requests that run during such a block may fail: those to its models, or else all."""
        self._excuses.append(excuse := [models, math.inf])
        yield
        excuse[1] = time.monotonic()

    def _may_fail(self, model, began):
        return any((not culprits or model in culprits) and began < end for culprits, end in self._excuses)

    def _works(self):
        streams, calls = (self._stream, [*MEANINGS, "kobold", DECLARED]), (self._call, TOOL_MODELS)
        others = (self._chat, MEANINGS), (self._ollama_chat, MEANINGS), (self._list, TOOL_MODELS)
        return [streams, streams, calls, calls, *others]

    def _held_works(self):
        with_tools = ["tools", "agent"]
        allowed = (self._stream, ["twin", "twin-2"]), (self._call, with_tools), (self._list, with_tools)
        return [*allowed, (self._hidden_model, ["chat", "dev", DECLARED]), (self._hidden_tool, with_tools)]

    def _client(self, number, done):
        rng = random.Random(f"{self._seed} {number}")
        key, works = (HELD, self._held_works()) if number >= CLIENTS - 2 else ("team", self._works())
        while not done.wait(rng.uniform(0, 0.1)):
            tag, began = f"{number}-{rng.getrandbits(64):x}", time.monotonic()
            (work, models), master = rng.choice(works), rng.choice(self._cluster.masters)
            model = rng.choice(list(models))
            try:
                outcome = work(Request(rng, master, key, model, tag))
            except ClearError as error:
                self._secrets.scan("an error", str(error))
                is_excused = self._may_fail(model, began)
                blame = f"{model} failed for a fault that was not its own: {error}"
                outcome = "clear error" if is_excused else self._violation(work, tag, blame)
            except httpx.TransportError as error:
                excused = any(down is master and began < end for down, _, end in self.outages)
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

    def _chat(self, request):
        rng, master, _, model, tag = request
        script, key = [tag, {"pause": rng.uniform(0, 0.1)}, {"weights": True}], self.metered
        try:
            response = master.chat(model, *script, key=self.keys[key])
        except httpx.TransportError as error:
            with self._lock:
                self.tokens_in_doubt[key] += 0 if isinstance(error, httpx.ConnectError) else CHAT_TOKENS
            raise
        if response.status_code != 200:
            return refusal(response)
        with self._lock:
            self.tokens_received[key] += CHAT_TOKENS
        reply = response.json()
        return expect(
            (reply["model"], reply["choices"][0]["message"]["content"]), (model, tag + MEANINGS[model])
        )

    def _ollama_chat(self, request):
        _, master, key, model, tag = request
        messages = [{"role": "user", "content": json.dumps([tag, {"weights": True}])}]
        response = master.post(
            "/api/chat", {"model": model, "messages": messages}, headers=bearer(self.keys[key])
        )
        lines = list(map(json.loads, response.text.splitlines()))
        if response.status_code in (200, *CLEAR_STATUSES) and lines[-1].get("error"):
            raise ClearError(response.text)
        return expect("".join(line["message"]["content"] for line in lines), tag + MEANINGS[model])

    def _stream(self, request):
        rng, master, key, model, tag = request
        wanted = [f"{tag} {number}" for number in range(rng.randint(1, 10))]
        script = [step for token in wanted for step in (token, {"pause": 0.02})]
        names_weights = model != "kobold"
        with master.stream(
            model, *[{"weights": True}] * names_weights, *script, key=self.keys[key]
        ) as response:
            if response.status_code != 200:
                return refusal(response)
            if rng.random() < 0.1:
                return "hung up"
            received = list(tokens(response.iter_lines()))
        if names_weights:
            is_a_version = model == DECLARED and str(received[0]) in self._cluster.versions
            wanted.insert(0, received[0] if is_a_version else MEANINGS.get(model))
        if received and isinstance(received[-1], dict) and received[-1]["message"]:
            expect(received[:-1], wanted[: len(received) - 1])
            raise ClearError(received[-1]["message"])
        return expect(received, wanted)

    def _call(self, request):
        rng, master, key, model, tag = request
        arguments = {"tag": tag, "seconds": rng.uniform(0, 0.1)}
        affinity = {"affinity": rng.randrange(6)} if rng.random() < 0.5 else {}
        tool = f"{TOOL_MODELS[model]}echo"
        response = master.try_call(model, tool, arguments, id=tag, key=self.keys[key], **affinity)
        reply = response.json()
        expect(reply["id"], tag)
        if response.status_code != 200:
            return refusal(response)
        if reply["result"].get("isError") and reply["result"]["content"][0]["text"]:
            raise ClearError(response.text)  # how llama-server reports a server that died
        self.answered_tools.append(tag)
        return expect(json.loads(reply["result"]["content"][0]["text"]), arguments)

    def _list(self, request):
        _, master, key, model, tag = request
        response = master.mcp(model, "tools/list", id=tag, key=self.keys[key])
        if response.status_code != 200:
            return refusal(response)
        reply = response.json()
        names = [tool["name"] for tool in reply["result"]["tools"]]
        if key == HELD:
            expect(names, PATTERNS["tools"])
        return expect((reply["id"], names[0]), (tag, f"{TOOL_MODELS[model]}big"))

    def _hidden_model(self, request):
        _, master, key, model, _ = request
        chat = master.chat(model, key=self.keys[key], tag=FORBIDDEN)
        call = master.try_call(model, "echo", {"tag": FORBIDDEN}, key=self.keys[key])
        expect((chat.status_code, call.status_code), (404, 404))
        return "refused"

    def _hidden_tool(self, request):
        _, master, key, model, _ = request
        response = master.try_call(model, "whoami", {"tag": FORBIDDEN}, key=self.keys[key])
        if response.status_code != 200:
            return refusal(response)
        expect(response.json()["error"]["message"], "Unknown tool: whoami")
        return "refused"
