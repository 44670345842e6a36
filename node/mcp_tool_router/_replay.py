"""`eval --log`: teaches a router a log of calls, and sets the reports from before and after side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mcp_tool_router._examples import some_of
from mcp_tool_router._files import Case
from mcp_tool_router._router import ToolRouter
from mcp_tool_router._tools import read_tool
from mcp_tool_router._words import split_words
from mcp_tool_router.evaluate import Report


class Replayed(NamedTuple):
    queries: int  # that led to a call
    calls: int
    unknown_tools: list[str]  # a log is often older than the catalog
    skipped_calls: int  # of those tools
    cases_in_log: int  # these flatter the result


def replay(
    router: ToolRouter,
    log: Sequence[Case],
    cases: Sequence[Case],
    progress: Callable[[int, int], None] | None,
) -> Replayed:
    """Ranks a log of calls while learning from it.

    Every call teaches, whatever its rank here, as the log says that it was made.
    """
    known = {read_tool(tool).name for tool in router.tools}
    called = [name for entry in log for name in entry.expected]
    unknown = [name for name in called if name not in known]
    if len(unknown) == len(called):
        raise ValueError(f"{log[0].origin}: no tool of this log is in the catalog; {unknown[0]!r} is one")
    for done, entry in enumerate(log, 1):
        if names := [name for name in entry.expected if name in known]:
            router.learn(entry.question, names)
        if progress is not None:
            progress(done, len(log))
    asked = {tuple(split_words(entry.question)) for entry in log}
    repeated = sum(tuple(split_words(case.question)) in asked for case in cases)
    queries = sum(not known.isdisjoint(entry.expected) for entry in log)
    return Replayed(queries, len(called) - len(unknown), sorted(set(unknown)), len(unknown), repeated)


def compared(before: Report, after: Report, replayed: Replayed) -> str:
    lines = [f"Learned from {replayed.calls} calls, after {replayed.queries} queries."]
    if unknown := replayed.unknown_tools:
        lines.append(
            f"Skipped {replayed.skipped_calls} calls of tools that the catalog lacks: {some_of(unknown)}"
        )
    if replayed.cases_in_log:
        lines.append(f"{replayed.cases_in_log} of the cases are in the log too, which flatters the result.")
    figures: dict[str, Callable[[Report], str]] = {
        "recall": lambda report: f"{report.recall:.1%}",
        f"recall@{after.k}": lambda report: f"{report.recall_at_k:.1%}",
        f"nDCG@{after.k}": lambda report: f"{report.ndcg:.3f}",
        "tools per query": lambda report: f"{report.mean_selected:.1f}",
        "no match": lambda report: str(report.no_match),
    }
    lines += ["", f"{'':<17}{'before':>7}{'after':>8}"]
    lines += [f"{name + ':':<17}{figure(before):>7}{figure(after):>8}" for name, figure in figures.items()]
    return "\n".join(lines)
