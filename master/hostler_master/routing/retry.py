"""Decides what a failed attempt leads to. No I/O.

The only other code that sends a request again is `api/mcp/personal.py`, after it has renewed a token.
A tool request goes to another replica only where `home_rules` allows that.
"""

from enum import Enum, auto
from typing import NamedTuple

from hostler_common.errors import Blame, NotFound, Phase, RequestError, WrongKindOfModel
from hostler_common.rpc.operations import TOOL_OPERATIONS
from hostler_common.rpc.route_pb2 import Reply

MAX_ATTEMPTS = 4
MAX_ROLLOUT_MOVES = 32  # these are no failures, but a request may follow a rollout from node to node
MAX_REPLAYS = 1  # a request that has brought one backend down could bring them all down


class Retry(Enum):
    NO = auto()
    AGAIN = auto()  # once the replica has reported again, and on it too
    ELSEWHERE = auto()
    REPLAY = auto()  # elsewhere, up to MAX_REPLAYS times
    REPLAY_IF_LOADED = auto()  # the same, but only where it needs no load


class Mark(Enum):
    """Whether the failure counts towards opening the replica's circuit breaker."""

    NO = auto()
    YES = auto()
    IF_ANOTHER_SERVES_IT = auto()  # which shows that the request was not to blame


class Verdict(NamedTuple):
    retry: Retry
    mark: Mark


_STOP = Verdict(Retry.NO, Mark.NO)
_AGAIN = Verdict(Retry.AGAIN, Mark.NO)
_MOVE = Verdict(Retry.ELSEWHERE, Mark.NO)
_MARK_AND_MOVE = Verdict(Retry.ELSEWHERE, Mark.YES)
_REPLAY = Verdict(Retry.REPLAY, Mark.IF_ANOTHER_SERVES_IT)
_CROSS_CHECK = Verdict(Retry.REPLAY_IF_LOADED, Mark.IF_ANOTHER_SERVES_IT)

# The columns are inference or a load; an MCP request that only reads; a tool call.
# All that is not here is _STOP, such as a caller's mistake, a deadline, or a clash of tool names.
_TABLE = {
    # The model was edited, or its backend had just ended.
    (Phase.NOT_SENT, Blame.NOBODY): (_AGAIN, _AGAIN, _AGAIN),
    (Phase.NOT_SENT, Blame.ROLLOUT): (_AGAIN, _AGAIN, _AGAIN),
    # The node was lost before it had the whole request.
    (Phase.NOT_SENT, Blame.REPLICA): (_MARK_AND_MOVE, _MARK_AND_MOVE, _MARK_AND_MOVE),
    # The queue is full, descriptors have run out, or a tool server is restarting.
    (Phase.QUEUED, Blame.NOBODY): (_MOVE, _STOP, _STOP),
    # The backend hangs, or turns work away.
    (Phase.QUEUED, Blame.REPLICA): (_MARK_AND_MOVE, _MARK_AND_MOVE, _MARK_AND_MOVE),
    # The model's loads are backing off, or its load has just failed.
    (Phase.QUEUED, Blame.MODEL): (_MARK_AND_MOVE, _MARK_AND_MOVE, _MARK_AND_MOVE),
    (Phase.LOADING, Blame.MODEL): (_MARK_AND_MOVE, _MARK_AND_MOVE, _MARK_AND_MOVE),
    # The node was lost, or the backend hung, with the request on it. A tool call runs at most once.
    (Phase.RUNNING, Blame.REPLICA): (_REPLAY, _REPLAY, _STOP),
    # The backend or the tool server crashed.
    (Phase.RUNNING, Blame.UNKNOWN): (_REPLAY, _STOP, _STOP),
    # A 500, which engines give both for their own faults and for a caller's.
    (Phase.ANSWERED, Blame.UNKNOWN): (_CROSS_CHECK, _STOP, _STOP),
}
_COLUMNS = dict.fromkeys(TOOL_OPERATIONS, 1) | {"call_tool": 2}


def verdict_for(operation: str, phase: Phase, blame: Blame) -> Verdict:
    row = _TABLE.get((phase, blame))
    return _STOP if row is None else row[_COLUMNS.get(operation, 0)]


def falls_back(error: RequestError) -> bool:
    """Returns whether an alias's next model gets a request that no replica of this one has served."""
    if isinstance(error, NotFound | WrongKindOfModel):
        return True
    return error.blame is not Blame.REQUEST and (
        error.phase is not Phase.RUNNING or error.blame is Blame.REPLICA
    )


def fault_of(reply: Reply) -> tuple[Phase, Blame]:
    """Returns the phase and the blame of a backend's reply with a status of 500 or more."""
    if reply.status in (502, 503, 504):
        return Phase.QUEUED, Blame.REPLICA
    return Phase.ANSWERED, Blame.REQUEST if reply.status == 501 else Blame.UNKNOWN
