"""Measures how often a router keeps the right tools, and how much payload it saves."""

import difflib
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from math import log2
from statistics import fmean
from typing import Any

from mcp_tool_router._files import Case, load_cases, load_tools
from mcp_tool_router._router import ToolRouter
from mcp_tool_router._tools import built_in_name, read_tool

__all__ = ["Case", "Report", "evaluate", "load_cases", "load_tools", "payload_size"]


@dataclass(frozen=True)
class Report:
    cases: int
    hits: int  # questions that were sent every expected tool, by failing open or not
    total_tools: int
    mean_selected: float
    payload_all: int
    mean_payload_selected: float
    misses: Sequence[tuple[Case, tuple[str, ...]]]
    no_match: int
    fail_open_hits: int = 0
    k: int = 0
    recall_at_k: float = 0.0  # the mean share of expected tools among the first k; no match scores 0
    ndcg: float = 0.0

    @property
    def recall(self) -> float:
        return self.hits / self.cases if self.cases else 0.0

    @property
    def payload_reduction(self) -> float:
        return 1 - self.mean_payload_selected / self.payload_all if self.payload_all else 0.0

    def format(self, show_misses: int = 10) -> str:
        tokens = f"~{self.mean_payload_selected / 4:,.0f} of ~{self.payload_all / 4:,.0f} tokens"
        earned = (self.hits - self.fail_open_hits) / max(self.cases, 1)
        rows = {
            "cases": str(self.cases),
            "recall": f"{self.recall:.1%} ({self.hits}/{self.cases} kept every expected tool)",
            "failing open": f"{self.fail_open_hits} of the hits sent everything; {earned:.1%} without them",
            f"recall@{self.k}": f"{self.recall_at_k:.1%}",
            f"nDCG@{self.k}": f"{self.ndcg:.3f}",
            "tools per query": f"{self.mean_selected:.1f} of {self.total_tools}",
            "schema payload": f"{tokens} ({self.payload_reduction:.1%} smaller)",
            "no match": str(self.no_match),
        }
        lines = [f"{name + ':':<17}{value}" for name, value in rows.items()]
        shown = self.misses[: max(show_misses, 0)]
        lines += [f"miss: {case.question[:200]!r} dropped {', '.join(dropped)}" for case, dropped in shown]
        if len(self.misses) > len(shown):
            lines.append(f"... and {len(self.misses) - len(shown)} more misses")
        return "\n".join(lines)


def payload_size(tool: Any) -> int:
    """Returns the length of a tool's JSON. A token is about four characters."""
    return len(json.dumps(tool, default=_plain, ensure_ascii=False))


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return dict(value) if hasattr(value, "keys") else getattr(value, "__dict__", str(value))


def recall_at(ranked: Sequence[str], expected: Collection[str]) -> float:
    return len(set(ranked) & set(expected)) / len(set(expected))


def _ndcg(ranked: Sequence[str], expected: Collection[str], k: int) -> float:
    gained = sum(1 / log2(place + 2) for place, name in enumerate(ranked) if name in expected)
    return gained / sum(1 / log2(place + 2) for place in range(min(len(set(expected)), k)))


def evaluate(
    router: ToolRouter, cases: Iterable[Case], *, progress: Callable[[int, int], None] | None = None
) -> Report:
    """`progress` is told how many cases are done, and how many there are."""
    cases = list(cases)
    names = {id(tool): read_tool(tool).name for tool in router.tools}
    sizes = {id(tool): payload_size(tool) for tool in router.tools}  # built-in tools may share a name
    built_in = set(filter(None, map(built_in_name, router.tools)))
    _check_cases(cases, set(names.values()))
    misses, rows = [], []
    no_match = fail_open_hits = 0
    for done, case in enumerate(cases, 1):
        ranked = [name for name, _ in router.rank(case.question, limit=router.max_tools)]
        selected = list(map(id, router.select(case.question)))
        kept = set(map(names.__getitem__, selected))
        if dropped := tuple(name for name in case.expected if name not in kept):
            misses.append((case, dropped))
        if not ranked:
            no_match += 1
            fail_open_hits += not dropped and not (built_in | router.always_include).issuperset(case.expected)
        ranked = [name for name in case.expected if name in built_in and name not in ranked] + ranked
        payload = sum(map(sizes.__getitem__, selected))
        rows.append(
            (
                len(selected),
                payload,
                recall_at(ranked, case.expected),
                _ndcg(ranked[: router.max_tools], case.expected, router.max_tools),
            )
        )
        if progress is not None:
            progress(done, len(cases))
    mean_selected, mean_payload, recall_at_k, ndcg = map(fmean, zip(*rows, strict=True))
    return Report(
        cases=len(cases),
        hits=len(cases) - len(misses),
        total_tools=len(sizes),
        mean_selected=mean_selected,
        payload_all=sum(sizes.values()),
        mean_payload_selected=mean_payload,
        misses=misses,
        no_match=no_match,
        fail_open_hits=fail_open_hits,
        k=router.max_tools,
        recall_at_k=recall_at_k,
        ndcg=ndcg,
    )


def _check_cases(cases: Sequence[Case], known: Collection[str]) -> None:
    if not cases:
        raise ValueError("there are no cases to evaluate")
    for number, case in enumerate(cases, 1):
        origin = case.origin or f"case {number}"
        if not case.expected:
            raise ValueError(f"{origin}: expects no tool; name one")
        for name in case.expected:
            if name not in known:
                folded = {other.lower(): other for other in sorted(known)}
                nearest = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0)
                hint = f"; the nearest is {folded[nearest[0]]!r}" if nearest else ""
                raise ValueError(f"{origin}: unknown tool {name!r} is not in the catalog{hint}")
