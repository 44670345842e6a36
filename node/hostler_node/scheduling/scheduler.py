"""Decides which models run and which request goes next.

Every event is a plain method and every consequence a call on Effects, so nothing here waits,
locks or does I/O. Effects must not call back before they return.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from hostler_common.config import MB, Limits
from hostler_common.errors import DeadlineExceeded, QueueFull, Refusal, StaleModel, Unavailable
from hostler_node.scheduling.residents import Needs, Resident, State, plan_room

M = TypeVar("M", bound=Hashable)

MAX_BACKOFF_SECONDS = 30
STABLE_SECONDS = 60  # a backend that ran this long starts its back-off afresh


@dataclass(eq=False, slots=True)
class Ticket(Generic[M]):
    """One request's claim on a model. While `resident` is set, it is a hold on that backend."""

    model: M
    needs: Needs
    size: int = 0
    arrived: float = 0
    resident: Resident[M] | None = None
    error: Refusal | None = None
    on_answer: Callable[[], object] = lambda: None
    loading_since: float | None = None  # when it stopped waiting for room, and began to wait for the load

    def waits(self, now: float) -> tuple[float, float]:
        """The seconds that it has spent queued, and then waiting for its model to load."""
        loading_since = now if self.loading_since is None else self.loading_since
        return loading_since - self.arrived, now - loading_since


class Effects(Protocol[M]):
    def start(self, resident: Resident[M]) -> None:
        """Launch it. Report `loaded` if it comes up, and `stopped` in any case once it is gone."""

    def stop(self, resident: Resident[M], *, evicted: bool) -> None: ...


class Scheduler(Generic[M]):
    """Owns the queues and the residents. No device is ever oversubscribed, and nothing held is stopped."""

    def __init__(
        self, devices: Sequence[int], limits: Limits, effects: Effects[M], clock: Callable[[], float]
    ) -> None:
        self._devices = devices
        self._limits = limits
        self._effects = effects
        self._clock = clock
        self.residents: dict[M, Resident[M]] = {}
        self.waiting: dict[M, dict[Ticket[M], None]] = {}  # each queue is in order of arrival
        self._queued = 0
        self._queued_bytes = 0
        self._crashes: dict[M, tuple[int, float]] = {}  # how many in a row, and when to try again

    def request(self, ticket: Ticket[M]) -> None:
        """The ticket is answered now or later, with a hold or an error. `finish` ends it either way."""
        ticket.arrived = self._clock()
        resident = self.residents.get(ticket.model)
        if resident and resident.state is State.READY and not resident.leaving and not self.waiting:
            self._grant(ticket, resident)
            return
        if resident and resident.state is State.LOADING:
            ticket.loading_since = ticket.arrived
        self.waiting.setdefault(ticket.model, {})[ticket] = None
        self._queued += 1
        self._queued_bytes += ticket.size
        # Judged before any load starts, so that a refused request loads nothing.
        overflows = (
            self._queued > self._limits.max_queue or self._queued_bytes > self._limits.max_queue_mb * MB
        )
        if overflows and not (resident and resident.state is State.READY):
            self._refuse_overflow(ticket)
        self._advance()
        if overflows and ticket in self.waiting.get(ticket.model, ()):
            self._refuse_overflow(ticket)

    def finish(self, ticket: Ticket[M]) -> None:
        resident, ticket.resident = ticket.resident, None
        if resident is not None:
            resident.holds -= 1
            resident.last_used = self._clock()
            if resident.holds == 0 and (self.waiting or resident.leaving):
                self._advance()
        elif ticket in self.waiting.get(ticket.model, ()):
            self._dequeue(ticket)
            self._advance()

    def share_hold(self, ticket: Ticket[M]) -> Ticket[M]:
        """A second hold on the same backend, for work that may outlive the request."""
        assert ticket.resident is not None
        ticket.resident.holds += 1
        return Ticket(ticket.model, ticket.needs, resident=ticket.resident)

    def loaded(self, resident: Resident[M]) -> None:
        if resident.state is not State.LOADING:
            return
        resident.state = State.READY
        resident.since = resident.last_used = self._clock()
        self._grant_all(resident)  # whoever waited for the load is served before any eviction
        self._advance()

    def died(self, resident: Resident[M]) -> None:
        if resident.state is not State.READY:
            return
        now = self._clock()
        earlier = (
            self._crashes.get(resident.model, (0, 0.0))[0] if now - resident.since < STABLE_SECONDS else 0
        )
        delay = min(2.0 ** min(earlier - 2, 10), MAX_BACKOFF_SECONDS) if earlier else 0
        self._crashes[resident.model] = (earlier + 1, now + delay)
        self._stop(resident)

    def stopped(self, resident: Resident[M], load_error: Refusal | None = None) -> None:
        del self.residents[resident.model]
        if load_error is not None:
            self._reject_all(resident.model, load_error)
        self._advance()

    def unload(self, model: M) -> None:
        """Stop the model once its running requests end."""
        if resident := self.residents.get(model):
            resident.leaving = True
            self._advance()

    def change_policy(self, model: M, needs: Needs) -> None:
        """Applies a new TTL or pin to a model, loaded or not. Its GPUs must be the same as before."""
        if resident := self.residents.get(model):
            resident.needs = needs
        for ticket in self.waiting.get(model, ()):
            ticket.needs = needs
        self._advance()

    def retire(self, model: M) -> None:
        """The model was removed, or needs another backend. Its waiters go back to the master."""
        self._reject_all(model, StaleModel("the model changed while the request waited; send it again"))
        self._crashes.pop(model, None)
        if resident := self.residents.get(model):
            resident.leaving = True
        self._advance()

    def tick(self) -> None:
        now = self._clock()
        for queue in list(self.waiting.values()):
            while queue and now - (oldest := next(iter(queue))).arrived >= self._limits.queue_timeout:
                message = f"{oldest.needs.name} was not ready within limits.queue_timeout"
                self._reject(oldest, DeadlineExceeded(f"{message} ({self._limits.queue_timeout:g} s)"))
        for resident in self.residents.values():
            ttl = resident.needs.ttl
            if (
                ttl
                and resident.state is State.READY
                and not resident.holds
                and now - resident.last_used >= ttl
            ):
                resident.leaving = True
        self._advance()

    def fits(self, needs: Needs) -> bool:
        """Whether it could load now without evicting anything."""
        plan = plan_room(needs, self._devices, self.residents.values(), self.waiting)
        return plan is not None and all(victim.is_departing and not victim.holds for victim in plan.victims)

    def _advance(self) -> None:
        """Serve each model's waiters as a group, the group with the oldest waiter first.

        1. A ready model serves all its waiters, unless an older group has closed it.
        2. A model that is loading, leaving or backing off keeps its waiters.
        3. Any other model claims room, which younger groups may not take from it.
        """
        now = self._clock()
        closed: set[Resident[M]] = set()
        unclaimed = list(self._devices)
        for oldest in sorted((next(iter(queue)) for queue in self.waiting.values()), key=lambda t: t.arrived):
            resident = self.residents.get(oldest.model)
            if resident is not None:
                if resident.state is State.READY and not resident.leaving and resident not in closed:
                    self._grant_all(resident)
            elif now >= self._crashes.get(oldest.model, (0, 0.0))[1]:
                self._claim_room(oldest, unclaimed, closed)
        for resident in self.residents.values():
            if resident.leaving and self._is_idle(resident):
                self._stop(resident)

    def _claim_room(self, oldest: Ticket[M], unclaimed: list[int], closed: set[Resident[M]]) -> None:
        now = self._clock()
        residents = self.residents.values()
        plan = plan_room(oldest.needs, unclaimed, residents, self.waiting)
        if plan is None:
            if plan_room(oldest.needs, self._devices, residents, self.waiting) is None:
                pinned = ", ".join(sorted(r.needs.name for r in residents if r.needs.pinned))
                remedy = (
                    f"beside the pinned {pinned}; unload or unpin one" if pinned else "on this node's GPUs"
                )
                self._reject_all(oldest.model, Unavailable(f"{oldest.needs.name} cannot fit {remedy}"))
            return
        if not plan.victims:
            resident = Resident(
                oldest.model, oldest.needs, plan.devices, now, last_granted=now, last_used=now
            )
            self.residents[oldest.model] = resident
            for ticket in self.waiting[oldest.model]:
                ticket.loading_since = now
            self._effects.start(resident)
            return
        unclaimed[:] = [device for device in unclaimed if device not in plan.devices]
        if all(map(self._is_idle, plan.victims)):
            for victim in plan.victims:
                self._stop(victim, evicted=not victim.leaving)
        elif now - oldest.arrived >= self._limits.swap_patience:
            closed.update(plan.victims)

    def _is_idle(self, resident: Resident[M]) -> bool:
        if resident.state is State.LOADING:
            return resident.model not in self.waiting
        return resident.holds == 0 or resident.state is State.STOPPING

    def _stop(self, resident: Resident[M], *, evicted: bool = False) -> None:
        if resident.state is not State.STOPPING:
            resident.state = State.STOPPING
            self._effects.stop(resident, evicted=evicted)

    def _grant(self, ticket: Ticket[M], resident: Resident[M]) -> None:
        resident.holds += 1
        resident.last_granted = self._clock()
        ticket.resident = resident
        ticket.on_answer()

    def _grant_all(self, resident: Resident[M]) -> None:
        for ticket in list(self.waiting.get(resident.model, ())):
            self._dequeue(ticket)
            self._grant(ticket, resident)

    def _refuse_overflow(self, ticket: Ticket[M]) -> None:
        self._reject(
            ticket, QueueFull("the node's queue is full (limits.max_queue, max_queue_mb); retry shortly")
        )

    def _reject(self, ticket: Ticket[M], error: Refusal) -> None:
        self._dequeue(ticket)
        ticket.error = type(error)(str(error))  # its own copy, as raising adds a traceback
        ticket.on_answer()

    def _reject_all(self, model: M, error: Refusal) -> None:
        for ticket in list(self.waiting.get(model, ())):
            self._reject(ticket, error)

    def _dequeue(self, ticket: Ticket[M]) -> None:
        queue = self.waiting[ticket.model]
        del queue[ticket]
        if not queue:
            del self.waiting[ticket.model]
        self._queued -= 1
        self._queued_bytes -= ticket.size
