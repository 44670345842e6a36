"""The requests that rank tools, which the master checks and a node answers."""

from typing import Annotated, Literal

import msgspec

SEARCH_TOOL = "search_tools"
MAX_FEEDBACK_TOOLS = 32
MAX_LEARNED_BYTES = 128 * 1024 * 1024  # of one toolset or model, on its way to a node or back


class Selection(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    query: str
    history: Annotated[list[str], msgspec.Meta(max_length=10_000)] | None = None
    max_tools: Annotated[int, msgspec.Meta(ge=1)] | None = None
    always_include: Annotated[list[str], msgspec.Meta(max_length=10_000)] | None = None
    format: Literal["mcp", "openai", "anthropic", "gemini"] = "mcp"
    on_no_match: Literal["all", "pinned"] = "all"
    # By name, the same tools always give the same bytes, which a prompt cache needs.
    order: Literal["name", "rank"] = "name"


class Feedback(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    query: Annotated[str, msgspec.Meta(min_length=1)]
    tools: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_FEEDBACK_TOOLS)]
