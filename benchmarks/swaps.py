"""The wait for a first token where models take turns, beside llama-server's own router and Ollama.

    python -m benchmarks.swaps LLAMA_SERVER MODEL.gguf --ollama PATH/TO/ollama

Each router has three copies of the model, and room for one. They run one after another, on every core.
"""

import asyncio
import os
import random
import shutil
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import NamedTuple

import uvloop

from benchmarks import clients, peers
from benchmarks.agent_workload import text
from benchmarks.report import against, command_line, hardware, mean_and_p95, print_table
from benchmarks.rig import new_fleet
from tests.support.ollama import Ollama
from tests.support.processes import free_port

MODELS, SLOTS, CONTEXT, THREADS = "abc", 4, 16384, os.cpu_count()
WORDS = "horse stable saddle field river morning rider bridge village road".split()  # Each is one token.
AGENTS, AGENT_TURNS, MEAN_PAUSE = 6, 12, 12
CHATML = "{{range .Messages}}<|im_start|>{{.Role}}\n{{.Content}}<|im_end|>\n{{end}}<|im_start|>assistant\n"
HOSTLER = "Hostler"


class Router(NamedTuple):
    url: str
    keys: list


class Conversation:
    def __init__(self, rng, model, key, system_tokens):
        self._rng, self._model, self._key = rng, model, key
        self._messages = [{"role": "system", "content": text(rng, system_tokens, WORDS)}]

    def begin_like(self, other):
        self._messages[0] = other._messages[0]

    async def turn(self, http, tokens):
        """Returns the seconds to the first token, and llama-server's timings if the reply has them."""
        said = f"{text(self._rng, tokens, WORDS)}. Go on with that list."
        self._messages.append({"role": "user", "content": said})
        body = {"model": self._model, "messages": self._messages, "max_tokens": 12, "temperature": 0}
        seconds, reply, last = await clients.first_token(http, body, self._key)
        self._messages.append({"role": "assistant", "content": reply})
        return seconds, last.get("timings")


def copies(weights, folder):
    """Each differs in its last byte, as Ollama would take equal files for one model."""
    for number, name in enumerate(MODELS):
        with Path(shutil.copy(weights, folder / f"{name}.gguf")).open("r+b") as file:
            file.seek(-4, os.SEEK_END)  # It is the lowest byte of a float, or one weight.
            file.write(bytes([number]))
    return {name: folder / f"{name}.gguf" for name in MODELS}


@contextmanager
def hostler(options):
    with new_fleet() as fleet:
        same = {"context": CONTEXT, "parallel": SLOTS, "gpus": 1, "args": ["-t", str(THREADS)]}
        files = copies(options.model, fleet.home).items()
        models = {f"{name}.model.yaml": {"weights": str(file), **same} for name, file in files}
        master, _ = fleet.cluster(models, llama={"binary_path": str(options.server)})
        yield Router(master.url, [master.add_key(f"agent-{number}") for number in range(8)])


@contextmanager
def llama_router(options):
    settings = {"ctx-size": CONTEXT, "parallel": SLOTS, "kv-unified": "true", "threads": THREADS}
    port = free_port()
    with (
        new_fleet() as fleet,
        peers.llama_router(options.server, port, copies(options.model, fleet.home), settings, fleet.home),
    ):
        yield Router(f"http://127.0.0.1:{port}", ["none"] * 8)


@contextmanager
def ollama(options):
    with new_fleet() as fleet:
        server = Ollama(fleet, options.ollama, OLLAMA_MAX_LOADED_MODELS="1", OLLAMA_NUM_PARALLEL=str(SLOTS))
        for name, file in copies(options.model, fleet.home).items():
            lines = "PARAMETER num_ctx 5120", f'TEMPLATE """{CHATML}"""'  # Each slot has this context.
            server.create(name, file, *lines, threads=THREADS)
        yield Router(server.url, ["none"] * 8)


async def turn_after_a_swap(http, keys, rng):
    long, waits = Conversation(rng, "a", keys[0], 3950), []
    await long.turn(http, 10)
    for _ in range(5):
        await Conversation(rng, "b", keys[1], 10).turn(http, 10)
        waits.append((await long.turn(http, 10))[0])
    return median(waits)


async def old_tokens_read_again(http, keys, rng):
    """Pairs of conversations have one key and one system prompt."""
    talks = [Conversation(random.Random(rng.random()), "a", keys[n // 2], 600) for n in range(8)]
    for first, second in zip(talks[::2], talks[1::2], strict=True):
        second.begin_like(first)
    held, old, again = {}, 0, 0
    for _ in range(11):
        for talk in rng.sample(talks, len(talks)):
            _, timings = await talk.turn(http, 40)
            old, again = old + held.get(talk, 0), again + max(held.get(talk, 0) - timings["cache_n"], 0)
            held[talk] = timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"]
        await Conversation(rng, "b", keys[7], 10).turn(http, 10)
    return old, again


async def day_of_agents(http, keys, rng):
    """Each agent has its own key and system prompt. A turn follows a pause, and brings a tool's result."""

    async def agent(own, model, key):
        talk, waits = Conversation(own, model, key, own.randint(800, 2000)), []
        for turn in range(AGENT_TURNS):
            await asyncio.sleep(own.expovariate(1 / MEAN_PAUSE) if turn else own.uniform(0, 5 * MEAN_PAUSE))
            waits.append((await talk.turn(http, own.randint(20, 200)))[0])
        return waits

    agents = [agent(random.Random(rng.random()), *each) for each in zip(cycle(MODELS), keys[:AGENTS])]
    return mean_and_p95([wait for waits in await asyncio.gather(*agents) for wait in waits])


def measure(work, start, options):
    async def run(router):
        async with clients.session(router.url, closes=True) as http:
            return await work(http, router.keys, random.Random(options.seed))

    with start(options) as router:
        return uvloop.run(run(router))


def main():
    parser = command_line(__doc__)
    parser.add_argument("server", type=lambda path: Path(path).absolute())
    parser.add_argument("model", type=Path)
    parser.add_argument("--ollama", default=shutil.which("ollama"))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--only", nargs="+", choices=["turn", "slots", "day"], default=["turn", "slots", "day"]
    )
    options = parser.parse_args()
    print(hardware())
    routers = {HOSTLER: hostler, "llama-server's router": llama_router}
    routers |= {"Ollama": ollama} if options.ollama else {}
    if "turn" in options.only:
        waits = {name: measure(turn_after_a_swap, start, options) for name, start in routers.items()}
        rows = [
            [name, f"{wait:.2f}", against(waits[HOSTLER] / wait, 0.1) * (name != HOSTLER)]
            for name, wait in waits.items()
        ]
        print_table(["the turn after a swap, 4,000 tokens", "first token, s", "Hostler's ratio"], rows)
    if "slots" in options.only:
        old, again = measure(old_tokens_read_again, hostler, options)
        row = [HOSTLER, f"{old:,}", f"{again:,}", against(again / old, 0.05)]
        print_table(["eight conversations, ten swaps", "old tokens", "read again", "share"], [row])
    if "day" in options.only:
        days = {name: measure(day_of_agents, start, options) for name, start in routers.items()}
        rows = [
            [name, *(f"{wait:.2f}" for wait in day)]
            + [
                against(ours / theirs, 0.5) * (name != HOSTLER)
                for ours, theirs in zip(days[HOSTLER], day, strict=True)
            ]
            for name, day in days.items()
        ]
        print_table(["a day of agents", "mean, s", "p95, s", "Hostler's ratio, mean", "p95"], rows)


if __name__ == "__main__":
    main()
