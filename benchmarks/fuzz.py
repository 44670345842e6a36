"""Fuzzes one of Hostler's own parsers, guided by coverage. Exits with 1 at a fault, and saves its input.

    python -m benchmarks.fuzz {gguf,envelope,rewriter,translator,agent_translator,infill,config} --minutes 10

Needs the `fuzz` extra. To keep a find, add it to tests/fuzz/test_finds.py.
"""

import json
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from benchmarks.report import command_line

with atheris.instrument_imports(["hostler_common", "hostler_master", "hostler_node", "mcp_tool_router"]):
    from tests.fuzz import targets
    from tests.fuzz.seeds import SEEDS

MEMORY_MB = 512
SECONDS_AN_INPUT = 10
ODD_VALUES = [
    *(None, True, 0, -1, 0.5, 2**31, 2**64, -(2**63), 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "\0", "\ud83d", "é", "²", "${", "${A}", "~x", "[", "x" * 300, "1" * 5000, "hf:", "http://["),
    *([], {}, [None], [[]], [""], {"": ""}, {"a": None}),
]


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _containers(inner)


def _with_odd_value(line, rng):
    """Random bytes seldom leave JSON valid, so this changes one of its values or keys."""
    start = line.index(b"{")
    document = json.loads(line[start:])
    filled = [each for each in _containers(document) if each]
    holder, donor = rng.choice(filled), rng.choice(filled)
    place, other = (
        rng.choice(list(each) if isinstance(each, dict) else range(len(each))) for each in (holder, donor)
    )
    value = json.loads(json.dumps(rng.choice([*ODD_VALUES, *[donor[other]] * 10])))
    if isinstance(holder, dict) and rng.random() < 0.25:
        moved = holder.pop(place)
        holder[rng.choice([str(other), str(value)])] = moved
    else:
        holder[place] = value
    return line[:start] + json.dumps(document).encode()


def mutate(data, max_size, seed):
    rng, lines = random.Random(seed), data[1:].split(b"\n")
    if rng.random() < 0.5:
        with suppress(ValueError, IndexError, RecursionError):
            number = rng.randrange(len(lines))
            lines[number] = _with_odd_value(lines[number], rng)
            return (data[:1] + b"\n".join(lines))[:max_size]
    return atheris.Mutate(data, max_size)


def main():
    parser = command_line(__doc__)
    parser.add_argument("target", choices=targets.TARGETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--corpus", type=Path, help="a folder that keeps the inputs between runs")
    options = parser.parse_args()
    corpus = options.corpus or Path(tempfile.mkdtemp(prefix="hostler-corpus-"))
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (variant, data) in enumerate(SEEDS[options.target]):
        (corpus / f"seed-{number}").write_bytes(bytes([variant]) + data)
    limits = {
        "max_total_time": round(options.minutes * 60),
        "rss_limit_mb": MEMORY_MB,
        "timeout": SECONDS_AN_INPUT,
    }
    flags = [f"-{name}={value}" for name, value in limits.items()]
    arguments = [sys.argv[0], *flags, "-max_len=16384", f"-artifact_prefix={corpus}-", str(corpus)]
    atheris.Setup(arguments, lambda data: targets.run(options.target, data), custom_mutator=mutate)
    atheris.Fuzz()


main()
