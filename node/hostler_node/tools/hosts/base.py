"""The seam between the two programs that can run a model's MCP servers: its backend, or the node."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from hostler_common.errors import DeadlineExceeded
from hostler_node.models.model import Model
from hostler_node.tools.tool_list import ToolList
from hostler_node.wire.results import ToolResult


class ToolHost(Protocol):
    async def tool_list(self, model: Model) -> ToolList: ...

    async def call(
        self, model: Model, name: str, arguments: msgspec.Raw, check: Callable[[ToolList], None]
    ) -> ToolResult:
        """Runs the tool at most once. `check` sees the listing first, and may refuse."""

    def errors(self) -> dict[str, str]:
        """What is wrong, by server or tool."""

    def output(self) -> list[str]: ...

    async def close(self) -> None: ...


def tool_timed_out(name: str, seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"{name} did not answer within limits.tool_timeout ({seconds:g} s)", started=True)


def tool_list_errors(tool_list: ToolList | None) -> dict[str, str]:
    if tool_list is None:
        return {}
    return {**tool_list.errors, "listing": tool_list.clash} if tool_list.clash else dict(tool_list.errors)
