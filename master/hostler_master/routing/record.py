"""The one record of each request. The log and the metrics read nothing else.

It never holds a prompt, an argument or a result. No I/O.
"""

from dataclasses import dataclass, field

from hostler_common.route_pb2 import Trailer

MAX_TOOL_NAME = 200
MAX_PHASE_SECONDS = 365 * 24 * 3600


@dataclass(slots=True)
class Attempt:
    """One try on one node. The times and the tool are the node's, and stay empty if it sent no trailer."""

    node: str
    error: str = ""  # the code of the failure, if this try had one before its reply began
    queue_seconds: float = 0
    load_seconds: float = 0
    ranking_seconds: float | None = None
    tool: str = ""

    def add_trailer(self, trailer: Trailer) -> None:
        self.queue_seconds = _duration(trailer.queue_seconds)
        self.load_seconds = _duration(trailer.load_seconds)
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
    caller: str = ""  # the role of the key that admitted it; empty on a route that needs none
    operation: str = "other"
    model: str = ""  # a public ID that the ledger knows, never the client's own text
    attempts: list[Attempt] = field(default_factory=list)  # in an MCP batch, those of every message
    first_token_seconds: float | None = None
    status: int = 0
    error: str = ""
    seconds: float = 0

    @property
    def node(self) -> str:
        return self.attempts[-1].node if self.attempts else ""


def _duration(seconds: float) -> float:
    """A faulty node could send NaN or infinity, which would spoil every sum that it entered."""
    return seconds if 0 <= seconds <= MAX_PHASE_SECONDS else 0
