"""The seam between the two programs that can run a model's MCP servers: its backend, or the node."""

from collections.abc import Iterable
from typing import Protocol

from hostler_common.errors import DeadlineExceeded, Phase
from hostler_common.rpc.route_pb2 import Trailer
from hostler_mcp.definition import Finding, Severity
from hostler_node.models.model import Model
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire.results import ToolResult


class ToolHost(Protocol):
    """Serves the tools of one file's servers. It notes in `trailer` what a request waited for, and ran."""

    async def tool_list(self, trailer: Trailer) -> ToolList: ...

    @property
    def known_tools(self) -> ToolList | None:
        """The last list, if there is one to be had without a wait."""

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        """Checks the call against the tool list, then runs it at most once."""

    def adopt(self, model: Model) -> bool:
        """Carries on with a new revision of its model, or returns False if that needs a new host."""

    @property
    def runs_servers(self) -> bool:
        """Whether it has started servers of its own, whose state would end with it."""

    def errors(self) -> dict[str, str]:
        """Returns what is wrong, by server or tool."""

    def output(self) -> list[str]: ...

    async def close(self) -> None: ...


def tool_timed_out(name: str, seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"{name} did not answer within limits.tool_timeout ({seconds:g} s)", phase=Phase.RUNNING
    )


def tool_list_errors(tool_list: ToolList | None) -> dict[str, str]:
    if tool_list is None:
        return {}
    return {**tool_list.errors, "listing": tool_list.clash} if tool_list.clash else dict(tool_list.errors)


def errors_by_place(findings: Iterable[Finding]) -> dict[str, str]:
    """Maps findings to their places. A warning goes under its key, so it never hides a server's error."""
    errors = {}
    for finding in findings:
        if finding.severity is Severity.WARNING:
            errors[finding.key or "file"] = finding.message
        else:
            errors[finding.server] = f"{finding.key}: {finding.message}"
    return errors
