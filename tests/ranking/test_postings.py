"""A large catalog is ranked with numpy, and must get exactly what the standard library gives."""

import random
import sys

import pytest

from mcp_tool_router import ToolRouter
from mcp_tool_router._array_postings import ArrayPostings
from mcp_tool_router._postings import MIN_TOOLS_FOR_NUMPY, DictPostings
from tests.support.fleet import tool

WORDS = [
    f"{first}{last}" for first in ("bar", "cot", "dun", "fig") for last in ("ack", "elt", "imp", "ork", "usk")
]
WORDS += [f"rare{letter}{other}" for letter in "bcdfg" for other in "kmp"] + ["find", "next", "2024"]


@pytest.mark.parametrize("has_learned", [False, True])
def test_numpy_changes_no_score_and_no_order(monkeypatch, has_learned):
    rng = random.Random(0)

    def text(count):
        return " ".join(rng.choices(WORDS, [1 / rank**2 for rank in range(1, len(WORDS) + 1)], k=count))

    tools = [tool(f"tool_{number}", text(rng.randint(1, 6))) for number in range(MIN_TOOLS_FOR_NUMPY)]
    questions = [
        ". ".join(" ".join(rng.sample(WORDS, 4)) for _ in range(rng.randint(1, 4))) for _ in range(60)
    ]
    routers = [ToolRouter(tools)]
    monkeypatch.setitem(sys.modules, "mcp_tool_router._array_postings", None)
    routers.append(ToolRouter(tools))
    assert [type(router._scorer._keywords._postings) for router in routers] == [ArrayPostings, DictPostings]
    for number, question in enumerate(questions):
        for router in routers if has_learned else ():
            router.learn(question, [f"tool_{number}"])
        for limit in (1, 5, 40, None):
            fast, plain = (router.rank(question, limit=limit) for router in routers)
            assert fast == plain == routers[1].rank(question)[:limit]
