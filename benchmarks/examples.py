"""The tables of `benchmarks.ranking` that show what example requests gain, and what they cost."""

import random
from functools import partial
from statistics import fmean, median

from benchmarks import learning
from benchmarks.meaning import small_talk
from benchmarks.report import print_table
from mcp_tool_router import ToolRouter

SPOILED_SHARE = 0.2
TIMED_QUESTIONS = 200


def appended(tools, examples, rng):
    return [
        {**tool, "description": " ".join([tool.get("description") or "", *examples.get(tool["name"], ())])}
        for tool in tools
    ], None


def spoiled(mix, tools, examples, rng):
    """One tool in five is given `mix` of its own examples and those of another of these tools."""
    chosen = rng.sample(sorted(examples), int(len(examples) * SPOILED_SHARE))
    others = chosen[1:] + chosen[:1]
    changed = {name: mix(examples[name], examples[other]) for name, other in zip(chosen, others, strict=True)}
    return tools, examples | changed


def shuffled(tools, examples, rng):
    return tools, dict(zip(examples, rng.sample(list(examples.values()), len(examples)), strict=True))


# Each gives a catalog and its examples. Those that choose at random are run with every seed.
FIXED = {
    "no examples": lambda tools, examples, rng: (tools, None),
    "appended to the description": appended,
    "examples": lambda tools, examples, rng: (tools, examples),
}
RANDOM = {
    "a fifth have another's too": partial(spoiled, lambda own, other: own + other),
    "a fifth have another's instead": partial(spoiled, lambda own, other: other),
    "a fifth have none": partial(spoiled, lambda own, other: ()),
    "all have another's instead": shuffled,
}


def quality(sets, examples, embedders):
    rows = []
    for label, embed in embedders.items():
        for variant, change in (FIXED | RANDOM).items():
            recalls = []
            for name in examples:
                tools, cases = sets[name]
                seeds = learning.SEEDS if variant in RANDOM else [0]
                changed = (change(tools, examples[name], random.Random(seed)) for seed in seeds)
                routers = (ToolRouter(catalog, embed=embed, examples=given) for catalog, given in changed)
                names = {tool["name"] for tool in tools}
                recalls.append(fmean(learning.recall(router, cases, names) for router in routers))
            rows.append([f"{label}, {variant}", *(f"{each:.1f}" for each in (*recalls, fmean(recalls)))])
    print_table([f"recall@{learning.K}, %", *examples, "mean"], rows)


def with_learning(sets, examples, logs, embedders):
    rows, chosen = [], [name for name in examples if name in logs]
    for label, embed in embedders.items() if chosen else ():
        recalls = []
        for name in chosen:
            tools, cases = sets[name]
            router, after = ToolRouter(tools, embed=embed, examples=examples[name]), []
            names = {tool["name"] for tool in tools}
            for rng in map(random.Random, learning.SEEDS):
                learning.replay(router, logs[name], rng, names)
                after.append(learning.recall(router, cases, names))
            recalls.append(after)
        rows.append([label, *map(learning.spread, recalls), f"{fmean(map(fmean, recalls)):.1f}"])
    print_table([f"recall@{learning.K} with examples and learning, %", *chosen, "mean"], rows)


def cost(sets, examples, embedders):
    """Two routers take turns on each question. Its vector is cached, so the model's own time is left out."""
    rows = []
    for label, embed in embedders.items():
        for name in examples:
            tools, cases = sets[name]
            routers = [ToolRouter(tools, embed=embed, examples=given) for given in (None, examples[name])]
            questions = [case.question for case in cases]
            unmatched = [
                [100 * fmean(not router.rank(each, limit=1) for each in asked) for router in routers]
                for asked in (questions, small_talk())
            ]
            times = [
                [learning.milliseconds(learning.first, router, question, learning.K) for router in routers]
                for question in questions[:TIMED_QUESTIONS]
            ]
            plain, helped = map(median, zip(*times, strict=True))
            shares = (f"{before:.1f} → {after:.1f}" for before, after in unmatched)
            rows.append([f"{label}, {name}", f"{plain:.2f} → {helped:.2f}", f"{helped / plain:.2f}", *shares])
    header = ["question, ms", "ratio", "answerable as no match, %", "small talk as no match, %"]
    print_table(["without examples → with", *header], rows)
