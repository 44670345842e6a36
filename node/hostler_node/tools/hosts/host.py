"""The seam between the two programs that can run a model's MCP servers: its backend, or the node."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from hostler_common.errors import DeadlineExceeded
from hostler_node.models.model import Model
from hostler_node.tools.listing import Listing
from hostler_node.wire.results import ToolResult


class ToolHost(Protocol):
    async def listing(self, model: Model) -> Listing: ...

    async def call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[Listing], None]
    ) -> ToolResult:
        """Runs the tool at most once. `check` sees the listing first, and may refuse."""

    def errors(self) -> dict[str, str]:
        """What is wrong, by server or tool."""

    def output(self) -> list[str]: ...

    async def close(self) -> None: ...


def tool_timed_out(name: str, seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"{name} did not answer within limits.tool_timeout ({seconds:g} s)", started=True)


def listing_errors(listing: Listing | None) -> dict[str, str]:
    if listing is None:
        return {}
    return {**listing.errors, "listing": listing.clash} if listing.clash else dict(listing.errors)
