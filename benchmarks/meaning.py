"""The tables of `benchmarks.ranking` that show what counts as no match, and what meaning costs a node."""

import time
from itertools import product
from pathlib import Path
from statistics import fmean, median

from benchmarks.report import print_table
from benchmarks.rig import new_fleet
from mcp_tool_router import ToolRouter, load_cases
from tests.support.processes import until

# Both files were written and labelled by a model.
SMALL_TALK = Path(__file__).parent / "questions/small_talk.txt"
OTHER_LANGUAGES = Path(__file__).parent / "questions/other_languages.jsonl"  # for the tools of toole
SENT = 8
STARTS = 3
NODE_QUESTIONS = 600


def small_talk():
    return SMALL_TALK.read_text("utf-8").splitlines()


def no_match(sets, embedders):
    rows = []
    for label, embed in embedders.items():
        shares = {"answerable": [], "small talk": []}
        for tools, cases in sets.values():
            router = ToolRouter(tools, embed=embed)
            for kind, questions in zip(
                shares, ([case.question for case in cases], small_talk()), strict=True
            ):
                shares[kind].append(100 * fmean(not router.rank(question, limit=1) for question in questions))
        for kind, found in shares.items():
            rows.append([f"{label}, {kind}", *(f"{share:.1f}" for share in (*found, fmean(found)))])
    print_table(["no match, %", *sets, "mean"], rows)


def other_languages(sets, embedders):
    if "toole" not in sets:
        return
    rows, cases = [], load_cases(OTHER_LANGUAGES)
    for label, embed in embedders.items():
        router = ToolRouter(sets["toole"][0], max_tools=SENT, embed=embed)
        sent = [[tool["name"] for tool in router.select(case.question)] for case in cases]
        hits = [len(names) for case, names in zip(cases, sent, strict=True) if case.expected[0] in names]
        rows.append([label, len(hits), sum(count <= SENT for count in hits)])
    print_table([f"{len(cases)} questions in other languages", "right tool sent", f"among only {SENT}"], rows)


def node_cost(sets):
    """A real node, with the model already downloaded, which ranks and learns."""
    by_size, rows = sorted(sets.values(), key=lambda pair: len(pair[0])), []
    embedders = {"keywords": {}, "ONNX MiniLM": {"embedder": "onnx"}}
    for (label, ranking), (tools, cases) in product(embedders.items(), (by_size[0], by_size[-1])):
        with new_fleet() as fleet:
            master, model = fleet.master(ranking={"learn": True}), fleet.with_tools(fleet.server(tools=tools))
            node = fleet.router("a", "node", {"M": model}, ranking=ranking)
            starts = [start(master, node, cases[0].question) for _ in range(STARTS)]
            for case in cases[:NODE_QUESTIONS]:
                master.search("M", case.question)
                master.call("M", case.expected[0])
            seconds = (f"{median(column):.1f}" for column in zip(*starts, strict=True))
            rows.append([f"{label}, {len(tools):,} tools", *seconds, f"{node.memory()[1]:.0f}"])
    print_table(["a node", "ready, s", "first answer, s", "peak memory, MB"], rows)


def start(master, node, question):
    """The seconds until the node says that it ranks as it was set to, and until it has."""
    node.stop()
    until(lambda: not master.nodes(state="up"))
    began = time.perf_counter()
    node.launch()
    until(lambda: any("loads" not in row["ranking"] for row in master.nodes(state="up")))
    ready = time.perf_counter() - began
    assert not master.nodes()[0]["ranking_error"]
    master.search("M", question)
    return ready, time.perf_counter() - began
