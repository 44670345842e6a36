"""Seeded conversations of agents, and a simulated replica that caches their prefixes."""

import asyncio
import random
from collections import OrderedDict
from dataclasses import dataclass
from hashlib import blake2b

WORDS = (
    "hay oat bit run cob dam mud gap ivy fir elm yew oak ash fen bog".split()
)  # Each has four bytes with its space.
CONVERSATIONS_A_REPLICA, TURNS = 6, 12
SLOTS, CACHE_TOKENS, BLOCK_TOKENS = 4, 82_000, 64
READ_RATE, WRITE_RATE = 12_000, 100  # They are in tokens a second.


def text(rng, tokens, words=WORDS):
    return " ".join(rng.choices(words, k=tokens))


@dataclass
class Turn:
    pause: float  # It is the time from the last reply, in which a tool runs.
    messages: list
    reply_tokens: int


def conversations(seed, replicas):
    """Of every 24, six open alike, four are compacted, four drop old turns, and three get a huge result."""
    rng = random.Random(seed)
    systems = [text(rng, rng.randint(3000, 8000)) for _ in range(3)]
    usual_opening = text(rng, 200)
    for number in range(replicas * CONVERSATIONS_A_REPLICA):
        kind, special = number % 24, rng.randint(4, TURNS - 3)
        messages = [
            {"role": "system", "content": systems[0] if kind < 6 else rng.choice(systems)},
            {"role": "user", "content": usual_opening if kind < 6 else text(rng, rng.randint(50, 600))},
        ]
        turns = []
        for turn in range(TURNS):
            pause = rng.expovariate(1 / 1.5) if turn else rng.uniform(0, 8)
            turns.append(Turn(pause, list(messages), rng.randint(20, 120)))
            result = 20_000 if 14 <= kind < 17 and turn == special else rng.randint(100, 1500)
            messages.append({"role": "assistant", "content": text(rng, turns[-1].reply_tokens)})
            messages.append({"role": "user", "content": text(rng, result)})
            if 6 <= kind < 10 and turn == special:
                messages[1:-2] = [{"role": "user", "content": text(rng, 600)}]
            elif 10 <= kind < 14 and turn >= special and turn % 2:
                del messages[2:6]
        yield turns


class SimulatedReplica:
    """Reads one prompt at a time, and keeps the blocks that were used last, as vLLM does."""

    def __init__(self):
        self.tokens_read = 0
        self._slots, self._reading = asyncio.Semaphore(SLOTS), asyncio.Lock()
        self._blocks = OrderedDict()

    async def answer(self, messages, reply_tokens, on_first_token):
        prompt = "".join(f"<{each['role']}>{each['content']}" for each in messages).encode()
        blocks, chain = [], blake2b(digest_size=8)
        for start in range(0, len(prompt), BLOCK_TOKENS * 4):
            chain.update(prompt[start : start + BLOCK_TOKENS * 4])
            blocks.append(chain.digest())
        async with self._slots:
            async with self._reading:
                cached = next((n for n, block in enumerate(blocks) if block not in self._blocks), len(blocks))
                new = max(len(prompt) // 4 - cached * BLOCK_TOKENS, 1)
                self.tokens_read += new
                await asyncio.sleep(new / READ_RATE)
                for block in reversed(blocks):  # A prompt's end is dropped before its start.
                    self._blocks[block] = self._blocks.pop(block, None)
                while len(self._blocks) * BLOCK_TOKENS > CACHE_TOKENS:
                    self._blocks.popitem(last=False)
            await on_first_token()
            await asyncio.sleep(reply_tokens / WRITE_RATE)
