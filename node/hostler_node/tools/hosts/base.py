"""The seam between the two programs that can run a model's MCP servers: its backend, or the node."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from hostler_common.errors import DeadlineExceeded, Phase
from hostler_common.rpc.route_pb2 import OAuthServer, PersonalServer, Trailer
from hostler_mcp.definition import Finding, ServerConfig, Severity
from hostler_mcp.personal import secret_names
from hostler_node.models.model import Model
from hostler_node.tools.tool_list import ToolCall, ToolList
from hostler_node.wire.results import ToolResult

if TYPE_CHECKING:
    from hostler_node.tools.client.connection import ServerConnection


class ToolSource(Protocol):
    """Serves the tools of one file's servers. It notes in `trailer` what a request waited for, and ran."""

    async def tool_list(self, trailer: Trailer) -> ToolList: ...

    @property
    def known_tools(self) -> ToolList | None:
        """The last list, if there is one to be had without a wait."""

    async def call(self, call: ToolCall, trailer: Trailer) -> ToolResult:
        """Checks the call against the tool list, then runs it at most once."""

    def errors(self) -> dict[str, str]:
        """Returns what is wrong, by server or tool."""


@runtime_checkable
class NodeSource(ToolSource, Protocol):
    """A source whose servers the node runs itself."""

    @property
    def connections(self) -> "Mapping[str, ServerConnection]": ...

    @property
    def personal(self) -> Mapping[str, ServerConfig]:
        """The file's servers that run once for each owner."""

    @property
    def is_started(self) -> bool: ...

    def begin_starting(self) -> None: ...

    async def start(self, trailer: Trailer) -> None: ...

    def left_out(self) -> dict[str, str]: ...


class ToolHost(ToolSource, Protocol):
    """A source that belongs to its file, and follows its edits."""

    def adopt(self, model: Model) -> bool:
        """Carries on with a new revision of its model, or returns False if that needs a new host."""

    @property
    def runs_servers(self) -> bool:
        """Whether it has started servers of its own, whose state would end with it."""

    def output(self) -> list[str]: ...

    async def close(self) -> None: ...


def describe_personal(server: ServerConfig) -> PersonalServer:
    oauth = OAuthServer(url=server.url, **server.oauth._asdict()) if server.oauth else None
    return PersonalServer(name=server.name, secrets=secret_names(server), oauth=oauth)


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
