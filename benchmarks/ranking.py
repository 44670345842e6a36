"""Ranking quality and cost, beside FastMCP's search transform and bm25s.

    python -m benchmarks.ranking FOLDER

FOLDER holds one folder for each set, with `tools.json`, `dev.jsonl`, and perhaps `log.jsonl` to learn
from and `examples.jsonl`.
"""

import asyncio
import base64
import gc
import logging
import random
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import bm25s
import Stemmer
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool

from benchmarks import examples, learning, meaning
from benchmarks.report import command_line, hardware, print_table
from mcp_tool_router import ToolRouter, describe_tool, load_cases, load_examples, load_tools
from mcp_tool_router._files import load_log
from mcp_tool_router.embedders import cached_embedder, onnx_embedder, sentence_transformers_embedder
from mcp_tool_router.evaluate import recall_at

K = 5
TIMED_QUESTIONS = 150
ROUNDS = 5


def ours(tools, limit=K, **options):
    router = ToolRouter(tools, **options)
    return lambda question: [name for name, _ in router.rank(question, limit=limit)]


def without_numpy(tools):
    with patch.dict(sys.modules, {"mcp_tool_router._array_postings": None}):
        return ours(tools)


def fastmcp_search(tools):
    transform, loop = BM25SearchTransform(max_results=K), asyncio.new_event_loop()
    wrapped = [
        Tool(name=t["name"], description=t.get("description"), parameters=t["inputSchema"]) for t in tools
    ]

    def search(question):
        return [tool.name for tool in loop.run_until_complete(transform._search(wrapped, question))]

    search("index")  # it builds its index at the first search
    return search


def bm25s_search(tools):
    names, texts = zip(*map(describe_tool, tools), strict=True)
    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    index = bm25s.BM25()
    index.index(bm25s.tokenize([text.replace("_", " ") for text in texts], **options), show_progress=False)

    def search(question):
        found, scores = index.retrieve(bm25s.tokenize(question, **options), k=K, show_progress=False)
        return [names[position] for position, score in zip(found[0], scores[0], strict=True) if score > 0]

    return search


def cpu(work, *arguments):
    began = time.process_time()
    result = work(*arguments)
    return (time.process_time() - began) * 1000, result


def quality(sets, rankers):
    rows = []
    for label, build in rankers.items():
        recalls = []
        for tools, cases in sets.values():
            search = build(tools)
            recalls.append(100 * fmean(recall_at(search(case.question), case.expected) for case in cases))
        rows.append([label, *(f"{recall:.1f}" for recall in (*recalls, fmean(recalls)))])
    print_table([f"recall@{K}, %", *sets, "mean"], rows)


def cost(tools, questions):
    """Rankers take turns on each question, and each round starts from a new index with cold caches."""
    rankers = {
        "Hostler, first 5": ours,
        "Hostler, every match": lambda tools: ours(tools, limit=None),
        "Hostler, first 5, without numpy": without_numpy,
        "bm25s": bm25s_search,
        "FastMCP": fastmcp_search,
    }
    builds, asks = {label: [] for label in rankers}, {label: [] for label in rankers}
    rng = random.Random(0)
    for turn in range(ROUNDS):
        searches = {}
        for label, build in rankers.items():
            gc.collect()
            spent, searches[label] = cpu(build, tools)
            builds[label].append(spent)
        for question in questions[turn::ROUNDS]:
            # Whichever follows FastMCP finds the processor's caches emptied.
            for label in rng.sample(list(searches), len(searches)):
                asks[label].append(cpu(searches[label], question)[0])
    slowest, peer = median(asks["FastMCP"]), median(asks["bm25s"])
    print_table(
        [f"{len(tools):,} tools", "index, ms", "question, ms", "of bm25s's", "of FastMCP's"],
        [
            [
                label,
                f"{median(builds[label]):.0f}",
                f"{median(asks[label]):.2f}",
                f"{median(asks[label]) / peer:.2f}",
                f"1/{slowest / median(asks[label]):.0f}",
            ]
            for label in rankers
        ],
    )


def growth(tools, questions):
    """The two catalogs take turns, as the rankers do above."""

    def held(catalog):
        tracemalloc.start()
        search = ours(catalog)
        megabytes = tracemalloc.get_traced_memory()[0] / 1e6
        tracemalloc.stop()
        return search, megabytes

    larger = [{**tool, "name": f"{tool['name']}_v{copy}"} for copy in range(10) for tool in tools]
    builds = [[cpu(ours, catalog)[0] for catalog in (tools, larger)] for _ in range(ROUNDS)]
    searches, memory = zip(held(tools), held(larger), strict=True)
    asks = [[cpu(search, question)[0] for search in searches] for question in questions]
    small, large = (
        (median(row[size] for row in builds), median(row[size] for row in asks), memory[size])
        for size in (0, 1)
    )
    print_table(
        ["Hostler", f"{len(tools):,} tools", f"{len(larger):,} tools", "ratio"],
        [
            [label, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"]
            for label, a, b in zip(("index, ms", "question, ms", "memory, MB"), small, large, strict=True)
        ],
    )


def long_questions(tools, questions):
    search, rng = ours(tools), random.Random(0)
    usual = median(cpu(search, question)[0] for question in questions)
    makers = {
        "100 kB of questions": lambda: " ".join(rng.choices(questions, k=3000))[:100_000],
        "100 kB of made-up words": lambda: " ".join(
            "".join(rng.choices("aeiostrnlc", k=9)) for _ in range(10_000)
        ),
        "a 100 kB base64 image": lambda: (
            f"{rng.choice(questions)} {base64.b64encode(rng.randbytes(75_000)).decode()}"
        ),
    }
    rows = [
        [label, f"{median(cpu(search, make())[0] for _ in range(5)) / usual:.1f}"]
        for label, make in makers.items()
    ]
    print_table(["question", "times a usual one"], rows)


def embedder(model):
    """Its label, and an embedder that embeds each text once, whichever table asks for it."""
    embed = onnx_embedder() if model == "onnx" else sentence_transformers_embedder(model)
    label = "ONNX MiniLM" if model == "onnx" else model.rpartition("/")[2]
    return label, cached_embedder(cached_embedder(embed), questions=True)


def main():
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--models",
        nargs="*",
        default=["onnx"],
        help="`onnx` for int8 MiniLM, or sentence-transformers models; none for keywords only",
    )
    parser.add_argument("--only", choices=["quality", "learning", "examples", "cost"])
    parser.add_argument("--examples", type=Path, help="a folder of other examples, laid out as FOLDER is")
    options = parser.parse_args()
    folders = sorted(file.parent for file in options.folder.glob("*/tools.json"))
    if not folders:
        parser.error(f"{options.folder} holds no folder with a tools.json")
    sets = {
        folder.name: (load_tools(folder / "tools.json"), load_cases(folder / "dev.jsonl"))
        for folder in folders
    }
    logging.disable(logging.WARNING)  # FastMCP warns of every odd tool name
    print(hardware())
    embedders = dict(map(embedder, options.models))
    logs = learning.for_each_set(folders, lambda folder: folder / "log.jsonl", load_log)
    source = options.examples or options.folder
    written = learning.for_each_set(
        folders, lambda folder: source / folder.name / "examples.jsonl", load_examples
    )
    if options.only in (None, "cost"):
        tools, cases = max(sets.values(), key=lambda pair: len(pair[0]))
        questions = [
            case.question for case in random.Random(0).sample(cases, min(len(cases), TIMED_QUESTIONS))
        ]
        gc.freeze()  # or collections would charge each ranker for walking the other sets
        for measure in (cost, growth, long_questions):
            measure(tools, questions)
        if "onnx" in options.models:
            meaning.node_cost(sets)
    if options.only in (None, "quality"):
        rankers = {"FastMCP": fastmcp_search, "bm25s": bm25s_search, "Hostler, keywords": ours}
        for name, embed in embedders.items():
            rankers[f"Hostler, {name}"] = partial(ours, embed=embed)
            rankers[f"Hostler, {name}, RRF"] = partial(ours, embed=embed, fusion="rrf")
        quality(sets, rankers)
        meaning.no_match(sets, {"keywords": None, **embedders})
        meaning.other_languages(sets, {"keywords": None, **embedders})
    if options.only in (None, "learning") and logs:
        for measure in (learning.quality, learning.cost):
            measure(sets, logs, {"keywords": None, **embedders})
    if options.only in (None, "examples") and written:
        rankers = {"keywords": None, **embedders}
        examples.quality(sets, written, rankers)
        examples.with_learning(sets, written, logs, rankers)
        examples.cost(sets, written, rankers)


if __name__ == "__main__":
    main()
