"""The tables of `benchmarks.ranking` that show what learning gains, and what it costs."""

import random
import time
from statistics import fmean, median

from benchmarks.meaning import small_talk
from benchmarks.report import print_table
from mcp_tool_router import Learned, ToolRouter
from mcp_tool_router.evaluate import recall_at

K = 5
SHOWN = 8
WRONG = 0.1
SEEDS = range(5)
TIMED_QUESTIONS = 200


def for_each_set(folders, file_of, load):
    """Loads each set's file. A set that lacks one takes that of a set with the same catalog."""
    catalogs = {folder: (folder / "tools.json").read_bytes() for folder in folders}
    files = {catalogs[folder]: file for folder in folders if (file := file_of(folder)).exists()}
    return {folder.name: load(files[catalogs[folder]]) for folder in folders if catalogs[folder] in files}


def first(router, question, count):
    return [name for name, _ in router.rank(question, limit=count)]


def replay(router, log, rng, in_use):
    """Starts afresh. A tool is called only if the ranker shows it just then, and one call in ten is wrong."""
    router.learned = Learned()
    for entry in rng.sample(log, len(log)):
        if wanted := in_use.intersection(entry.expected):
            shown = [name for name in first(router, entry.question, SHOWN) if name in in_use]
            wrong = [name for name in shown if name not in wanted]
            right = [name for name in shown if name in wanted]
            called = [rng.choice(wrong) if wrong and rng.random() < WRONG else name for name in right]
            router.learn(entry.question, called)


def recall(router, cases, scored):
    wanted = [(case.question, names) for case in cases if (names := scored.intersection(case.expected))]
    return 100 * fmean(recall_at(first(router, question, K), names) for question, names in wanted)


def quality(sets, logs, embedders):
    rows = []
    for label, embed in embedders.items():
        for name, log in logs.items():
            tools, cases = sets[name]
            router, names = ToolRouter(tools, embed=embed), [tool["name"] for tool in tools]
            before, after, losses, spared = recall(router, cases, set(names)), [], [], []
            for rng in map(random.Random, SEEDS):
                replay(router, log, rng, set(names))
                after.append(recall(router, cases, set(names)))
                spared.append(100 * fmean(not first(router, line, 1) for line in small_talk()))
                never_called = set(rng.sample(names, len(names) // 2))
                replay(router, log, rng, set(names) - never_called)
                learned, router.learned = recall(router, cases, never_called), Learned()
                losses.append(recall(router, cases, never_called) - learned)
            calls = sum(len(entry.expected) for entry in log) / len(tools)
            figures = f"{calls:.1f}", f"{before:.1f}", spread(after), spread(losses), f"{fmean(spared):.1f}"
            rows.append([f"{label}, {name}", *figures])
    header = ["calls a tool", "before", "after", "loss if never called", "small talk as no match, after"]
    print_table([f"recall@{K}, %", *header], rows)


def spread(values):
    return f"{fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def cost(sets, logs, embedders):
    """Two routers take turns on each question. Its vector is cached, so the model's own time is left out."""
    rows = []
    for label, embed in embedders.items():
        for name, log in logs.items():
            tools, cases = sets[name]
            plain, taught = ToolRouter(tools, embed=embed), ToolRouter(tools, embed=embed)
            lessons = [milliseconds(taught.learn, entry.question, entry.expected) for entry in log]
            pairs = []
            for case in cases[:TIMED_QUESTIONS]:
                for router in (plain, taught):
                    first(router, case.question, K)
                pairs.append([milliseconds(first, router, case.question, K) for router in (plain, taught)])
            figures = median(a for a, _ in pairs), median(b - a for a, b in pairs), median(lessons)
            size = len(taught.learned.to_bytes()) / 1000
            rows.append([f"{label}, {name}", *(f"{figure:.2f}" for figure in figures), f"{size:,.0f}"])
    print_table(["CPU", "question, ms", "added by learning, ms", "`learn`, ms", "saved, kB"], rows)


def milliseconds(work, *arguments):
    began = time.process_time()
    work(*arguments)
    return (time.process_time() - began) * 1000
