"""The wait for a first token where two vLLM models take turns on a GPU, with and without sleep.

    python -m benchmarks.sleep VLLM FOLDER

FOLDER holds a model's safetensors. Without sleep the engine starts again, as it does behind other routers.
"""

import os
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import uvloop

from benchmarks import clients
from benchmarks.report import command_line, hardware, print_table
from benchmarks.rig import new_fleet
from hostler_common.sizes import GB

MODELS = "ab"
QUESTION = {"messages": [{"role": "user", "content": "Name ten rivers."}], "max_tokens": 24, "temperature": 0}


class Swaps(NamedTuple):
    waits: list
    changed_replies: int
    evicted_gpu_bytes: int
    ram_bytes: int


async def take_turns(url, turns):
    """Returns each turn's seconds to the first token, and its reply."""
    async with clients.session(url, closes=True) as http:
        return [
            (await clients.first_token(http, {"model": name, **QUESTION}))[:2]
            for name in islice(cycle(MODELS), turns)
        ]


def measure(options, *, sleeps):
    env = {"PATH": f"{options.vllm.parent}{os.pathsep}${{PATH}}"}
    model = {"engine": "vllm", "weights": str(options.folder), "context": 8192, "gpus": 1, "env": env}
    models = {f"{name}.model.yaml": model | {"sleep": sleeps} for name in MODELS}
    free_ram = psutil.virtual_memory().available
    with new_fleet() as fleet:
        master, _ = fleet.cluster(models, backend={"gpus": [0]}, limits={"load_timeout": 900})
        count = len(MODELS) + (options.wakes if sleeps else options.restarts)
        waits, replies = zip(*uvloop.run(take_turns(master.url, count)), strict=True)
        loaded, device = master.row(loaded=True)["local_id"], master.devices()[0]
        print(f"{device['name']}, sleep: {sleeps}; every wait:", *(f"{wait:.2f}" for wait in waits))
        return Swaps(
            waits[len(MODELS) :],
            sum(reply != earlier for earlier, reply in zip(replies, replies[len(MODELS) :], strict=False)),
            sum(each["used"] or 0 for each in device["models"] if each["local_id"] != loaded),
            free_ram - psutil.virtual_memory().available,
        )


def main():
    parser = command_line(__doc__)
    parser.add_argument("vllm", type=lambda path: Path(path).absolute())
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--wakes", type=int, default=20)
    parser.add_argument("--restarts", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    asleep, stopped = measure(options, sleeps=True), measure(options, sleeps=False)
    rows = [
        [
            name,
            f"{median(swaps.waits):.2f}",
            f"{max(swaps.waits):.2f}",
            f"{median(swaps.waits) / median(stopped.waits):.3g}",
            f"{swaps.changed_replies} of {len(swaps.waits)}",
            f"{swaps.evicted_gpu_bytes / GB:.1f}",
            f"{swaps.ram_bytes / GB:.1f}",
        ]
        for name, swaps in (("stops", stopped), ("sleeps", asleep))
    ]
    header = ["an evicted vLLM", "first token, median s", "longest", "ratio", "replies that changed"]
    print_table([*header, "its GPU memory, GB", "RAM of the two, GB"], rows)


if __name__ == "__main__":
    main()
