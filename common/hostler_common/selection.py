"""The body of `POST /router/v1/tools/select`, which the master checks and a node answers."""

from typing import Annotated, Literal

import msgspec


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
