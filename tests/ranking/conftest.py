from pathlib import Path

import pytest

from mcp_tool_router import load_tools

EXAMPLES = Path(__file__).parents[2] / "examples"


def ranked(router, *arguments):
    return [name for name, _ in router.rank(*arguments)]


@pytest.fixture
def catalog():
    return load_tools(EXAMPLES / "tools.json")
