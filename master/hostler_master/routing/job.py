"""A request for a model, and the replicas that it may still go to. No I/O."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from hostler_common.errors import Blame, Phase
from hostler_common.rpc import route_pb2
from hostler_common.rpc.operations import TOOL_OPERATIONS, operation_of
from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.fleet.circuit_breaker import CircuitBreaker
from hostler_master.fleet.pool import Pool
from hostler_master.fleet.prefix_index import NO_PROMPT, SizedPrompt
from hostler_master.fleet.replicas import Replica
from hostler_master.routing.record import RequestRecord
from hostler_master.routing.retry import (
    MAX_ATTEMPTS,
    MAX_REPLAYS,
    MAX_ROLLOUT_MOVES,
    Mark,
    Retry,
    verdict_for,
)

Prepare = Callable[[route_pb2.Request, Replica], Awaitable[None]]


@dataclass(slots=True)
class Job:
    record: RequestRecord
    request: route_pb2.Request
    body: bytes | memoryview = b""
    caller: Caller = ANONYMOUS
    models: Sequence[str] = ()  # those of an alias that are still to be tried
    name: str = ""  # what to look up, if that is not the request's own name for the model
    prompt: SizedPrompt = NO_PROMPT  # It is read only for a model that has several replicas.
    affinity: str = ""
    node_id: str = ""  # only this node will do
    may_evict: bool = True
    may_load: bool = True
    chosen_home: str = ""  # the tool home that it has itself just made, where nothing is kept yet
    starts_tools: bool = False  # a load of a model that has nothing else
    prepare: Prepare | None = None  # before each attempt
    operation: str = field(init=False)
    _tried: list[Replica] = field(default_factory=list)
    _suspects: list[Replica] = field(default_factory=list)
    _failures: int = 0
    _replays: int = 0
    _rollout_moves: int = 0

    def __post_init__(self) -> None:
        self.operation = operation_of(self.request)

    @property
    def model(self) -> str:
        """The public ID to look up. The request keeps the client's own name for it, which replies carry."""
        return self.models[0] if self.models else self.name or self.request.public_id

    @property
    def is_for_tools(self) -> bool:
        return self.operation in TOOL_OPERATIONS or self.starts_tools

    def needs_backend_of(self, replica: Replica) -> bool:
        return not self.is_for_tools or replica.tools_need_backend

    def breaker_of(self, replica: Replica) -> CircuitBreaker:
        return replica.tool_breaker if self.is_for_tools else replica.breaker

    def is_taken_by(self, replica: Replica) -> bool:
        """Returns whether the replica takes such requests now, and has not failed this one."""
        return (
            replica.node.accepts_requests
            and replica not in self._tried
            and not (replica.is_hung and self.needs_backend_of(replica))
            and (replica.mcp or not self.is_for_tools)
        )

    def usable(self, pool: Pool, node_id: str) -> Replica | None:
        """Returns the pool's replica on a node, if it takes this job."""
        replica = pool.replicas.get(node_id)
        return replica if replica is not None and self.is_taken_by(replica) else None

    def may_go_to(self, replica: Replica) -> bool:
        if not self.is_taken_by(replica):
            return False
        if not self.may_load:
            return replica.is_loaded
        # A replica that is backing off answers with the cause.
        evicts_nothing = (
            replica.is_resident or replica.report.fits or replica.report.load_failed_after_eviction
        )
        return self.may_evict or evicts_nothing or not self.needs_backend_of(replica)

    def failed(self, replica: Replica, phase: Phase, blame: Blame, now: float, *, evicted: bool) -> Retry:
        """Applies the verdict on one attempt. `evicted` says that its load may have evicted a model."""
        retry, mark = verdict_for(self.operation, phase, blame)
        if mark is Mark.YES:
            self.breaker_of(replica).failed(now)
        elif mark is Mark.IF_ANOTHER_SERVES_IT:
            self._suspects.append(replica)
        if retry is not Retry.AGAIN:
            self._tried.append(replica)
        if evicted and phase not in (Phase.NOT_SENT, Phase.QUEUED):
            self.may_evict = False  # one request is worth one eviction
        if retry is Retry.REPLAY_IF_LOADED:
            self.may_load = False
        if retry in (Retry.REPLAY, Retry.REPLAY_IF_LOADED):
            self._replays += 1
        self._rollout_moves += blame is Blame.ROLLOUT
        self._failures += blame is not Blame.ROLLOUT or self._rollout_moves > MAX_ROLLOUT_MOVES
        return retry if self._failures < MAX_ATTEMPTS and self._replays <= MAX_REPLAYS else Retry.NO

    def fall_back(self) -> bool:
        """Goes on to the alias's next model, if there is one. What has run counts against it too."""
        if len(self.models) < 2 or self._replays > MAX_REPLAYS:
            return False
        self.models, self._failures, self._suspects = self.models[1:], 0, []
        self.may_evict = self.may_load = True
        return True

    def answered(self, replica: Replica, status: int, now: float) -> None:
        """Notes a reply with a status under 500, which closes the replica's circuit breaker."""
        self.breaker_of(replica).succeeded()
        if status < 400:
            for suspect in self._suspects:
                self.breaker_of(suspect).failed(now)
