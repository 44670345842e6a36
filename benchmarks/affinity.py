"""Time to first token on later turns of a conversation, with two real llama-servers.

    python -m benchmarks.affinity LLAMA_SERVER MODEL.gguf

For round-robin, each node serves the model under a name of its own, and the client takes them in turn.
"""

import json
import random
import time
from itertools import cycle
from pathlib import Path
from statistics import fmean, median

from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import new_fleet

CONVERSATIONS = 3  # odd, so that strict turns really move each conversation
TURNS = 5
WORDS = ("horse", "stable", "saddle", "field", "river", "morning", "rider", "bridge", "village", "road")


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def ask(master, model, messages):
    """The seconds to the first token, the prompt tokens that were not cached, and the answer."""
    began, first, answer = time.perf_counter(), None, ""
    with master.stream(model, messages=messages, max_tokens=8, temperature=0) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                first = first or time.perf_counter() - began
                answer += event["choices"][0]["delta"].get("content") or ""
    return first, event["timings"]["prompt_n"], answer


def converse(options, names, seed):
    rng, turns, models = random.Random(seed), [], cycle(names)
    with new_fleet() as fleet:
        master = fleet.master()
        settings = {"model_param": str(options.model.absolute()), "contextsize": 16384, "threads": 2}
        for node, name in zip("ab", names, strict=True):
            fleet.node(node, {name: settings}, llama={"binary_path": str(options.server.absolute())})
            master.admin("load", model=name, node_id=node).raise_for_status()
        talks = [[{"role": "system", "content": text(rng, 500)}] for _ in range(CONVERSATIONS)]
        for turn in range(TURNS):
            for messages in talks:
                messages.append({"role": "user", "content": text(rng, 80)})
                seconds, computed, answer = ask(master, next(models), messages)
                messages.append({"role": "assistant", "content": answer})
                turns += [(seconds, computed)] * (turn > 0)
    return turns


def main():
    parser = command_line(__doc__)
    parser.add_argument("server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(hardware())
    policies = {"affinity": ("chat", "chat"), "round-robin": ("on-a", "on-b")}
    turns = {policy: [] for policy in policies}
    for seed in range(options.rounds):
        for policy, names in policies.items():
            turns[policy] += converse(options, names, seed)
    rows = []
    for policy, measured in turns.items():
        seconds, computed = zip(*measured, strict=True)
        times = (f"{summary(seconds) * 1000:,.0f}" for summary in (median, fmean, max))
        rows.append([policy, *times, f"{fmean(computed):.0f}"])
    print_table([f"turns 2 to {TURNS}", "median, ms", "mean, ms", "worst, ms", "uncached tokens"], rows)


if __name__ == "__main__":
    main()
