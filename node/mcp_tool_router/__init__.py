"""Ranks a catalog of tools against a question, so that an LLM is sent only the few that matter.

>>> router = ToolRouter(tools, max_tools=8)
>>> relevant = router.select("how much stock is in warehouse B?")

Keyword ranking needs the standard library alone.
"""

from typing import TYPE_CHECKING, Any

from mcp_tool_router._examples_file import load_examples
from mcp_tool_router._files import Case, load_cases, load_tools
from mcp_tool_router._learned import Learned
from mcp_tool_router._router import ToolRouter
from mcp_tool_router._tools import describe_tool
from mcp_tool_router._words import match_strength, tokenize
from mcp_tool_router.embedders import Embedder
from mcp_tool_router.evaluate import Report, evaluate

if TYPE_CHECKING:
    from mcp_tool_router.transform import RouterSearchTransform as RouterSearchTransform

__version__ = "0.2.0"

# RouterSearchTransform is left out, so that `import *` works without FastMCP.
__all__ = [
    "Case",
    "Embedder",
    "Learned",
    "Report",
    "ToolRouter",
    "__version__",
    "describe_tool",
    "evaluate",
    "load_cases",
    "load_examples",
    "load_tools",
    "match_strength",
    "tokenize",
]


def __getattr__(name: str) -> Any:
    if name != "RouterSearchTransform":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mcp_tool_router.transform import RouterSearchTransform

    return RouterSearchTransform
