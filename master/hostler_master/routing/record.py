"""The one record of each request. The log, the metrics, usage and the history read nothing else.

It never holds a prompt, an argument or a result. No I/O.
"""

import re
from dataclasses import dataclass, field

from hostler_common.apis.token_meter import Tokens
from hostler_common.config.credentials import without_keys
from hostler_common.errors import RequestError
from hostler_common.rpc.route_pb2 import Reply, Trailer

CLIENT_LEFT = 499  # the status that nginx logs for a hang-up
MAX_TOOL_NAME = 200
MAX_MESSAGE = 500
MAX_PHASE_SECONDS = 365 * 24 * 3600

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(slots=True)
class Attempt:
    """One try on one node. Its waits, its ranking and its tool stay empty unless the node tells them."""

    node: str
    error: str = ""  # the code of the failure, if this try had one before its reply began
    message: str = ""
    seconds: float = 0
    queue_seconds: float = 0
    load_seconds: float = 0
    ranking_seconds: float | None = None
    tool: str = ""
    was_sent: bool = False  # The node has had all of the request.
    spent: Tokens | None = None  # what it cost, if the node has said

    def add_waits(self, report: Reply | Trailer) -> None:
        self.queue_seconds = _duration(report.queue_seconds)
        self.load_seconds = _duration(report.load_seconds)

    def add_trailer(self, trailer: Trailer) -> None:
        self.add_waits(trailer)
        if trailer.HasField("ranking_seconds"):
            self.ranking_seconds = _duration(trailer.ranking_seconds)
        self.tool = trailer.tool[:MAX_TOOL_NAME]


@dataclass(slots=True)
class RequestRecord:
    """The gate opens and closes it, and each layer between fills in what it learns."""

    request_id: str
    method: str
    path: str
    began: float
    caller: str = ""  # the name of its key, or its person's account
    key_name: str = ""  # It differs from `caller` only for a person's key.
    operation: str = "other"
    model: str = ""  # a public ID that the ledger knows, never the client's own text
    attempts: list[Attempt] = field(default_factory=list)  # in an MCP batch, those of every message
    jobs: int = 0  # that reached a node, however many attempts each took; several only in a batch
    tool_calls: int = 0
    asked_tool: str = ""  # stands in where no node names the tool, as after a hang-up
    prompt_tokens: int = 0
    completion_tokens: int = 0
    tokens_are_estimated: bool = False
    first_token_seconds: float | None = None
    status: int = 0
    error: str = ""
    message: str = ""
    seconds: float = 0
    ended_at: float = 0  # Unix time
    number: int = 0  # its place in the history

    @property
    def has_failed(self) -> bool:
        return bool(self.error) or self.status >= 400

    @property
    def was_abandoned(self) -> bool:
        return self.status == CLIENT_LEFT

    @property
    def node(self) -> str:
        return self.attempts[-1].node if self.attempts else ""

    @property
    def tool(self) -> str:
        """The tool that was called. In a batch, it is the last one."""
        return next((attempt.tool for attempt in reversed(self.attempts) if attempt.tool), self.asked_tool)

    def note_tool(self, name: str) -> None:
        """Records the tool that a client asked for, if its text has the form that MCP gives a tool's name."""
        self.asked_tool = without_keys(name) if _TOOL_NAME.fullmatch(name) else ""

    def waits(self) -> tuple[float, float]:
        """Returns the seconds spent waiting for room or a slot, and for a backend to start."""
        queue = load = 0.0
        for attempt in self.attempts:
            queue += attempt.queue_seconds
            load += attempt.load_seconds
        return queue, load


def message_of(error: RequestError) -> str:
    """Returns an error's message without keys, and cut to the length that a record may hold."""
    return without_keys(str(error))[:MAX_MESSAGE]


def _duration(seconds: float) -> float:
    """Returns 0 for NaN or infinity from a faulty node, which would spoil every sum that it entered."""
    return seconds if 0 <= seconds <= MAX_PHASE_SECONDS else 0
