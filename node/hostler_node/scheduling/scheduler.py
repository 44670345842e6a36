"""Decides which models run and which request goes next.

Every event is a plain method and every consequence a call on Effects, so nothing here waits,
locks or does I/O. Effects must not call back before they return.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from hostler_common.config.settings import Limits
from hostler_common.errors import Blame, DeadlineExceeded, QueueFull, RequestError, StaleModel, Unavailable
from hostler_node.scheduling.queues import Queue, Queues, Ticket
from hostler_node.scheduling.residents import Needs, Resident, State
from hostler_node.scheduling.restarts import RestartPolicy
from hostler_node.scheduling.room import Capacity, Plan, plan_room, plan_wake, why_it_cannot_fit
from hostler_node.scheduling.shared_context import SharedContext, TokenClaim

M = TypeVar("M", bound=Hashable)

# Two long queues that share a GPU then spend at most a fifth of their time on swaps.
TURN_IN_LOAD_TIMES = 4


class Effects(Protocol[M]):
    def start(self, resident: Resident[M]) -> None:
        """Launches a backend, and reports `loaded` if it comes up and `stopped` once it is gone."""

    def stop(self, resident: Resident[M], *, evicted: bool) -> None:
        """Reports `stopped` once the backend is gone. If it is evicted, it may report `fell_asleep`."""

    def wake(self, resident: Resident[M]) -> None:
        """Reports `loaded`, or else `stopped` with no error, after which the model is started anew."""


@dataclass
class _Claims(Generic[M]):
    """What the models that wait for room keep from others, in one pass over the queues."""

    devices: set[int] = field(default_factory=set)
    closed: set[Resident[M]] = field(default_factory=set)
    barred_keys: dict[Resident[M], set[str]] = field(default_factory=dict)


class Scheduler(Generic[M]):
    """Owns the queues and the residents. No device is ever oversubscribed, and nothing held is stopped."""

    def __init__(
        self, devices: Sequence[int], limits: Limits, effects: Effects[M], clock: Callable[[], float]
    ) -> None:
        self.capacity: Capacity = dict.fromkeys(devices)
        self._limits = limits
        self._effects = effects
        self._clock = clock
        self.residents: dict[M, Resident[M]] = {}
        self.waiting: Queues[M] = Queues(limits)
        self.restarts: RestartPolicy[M] = RestartPolicy()

    def request(self, ticket: Ticket[M]) -> None:
        """Queues a ticket, which gets a lease or an error, now or later. `finish` must follow."""
        ticket.arrived = self._clock()
        resident = self.residents.get(ticket.model)
        if resident and resident.takes_requests and not self.waiting and resident.free_slots != 0:
            self._grant(ticket, resident)
            return
        if resident and resident.state is State.LOADING:
            ticket.loading_since = ticket.arrived
        self.waiting.add(ticket)
        if not (resident and resident.takes_requests):
            self._refuse_surplus(ticket)  # before any load starts, so that a refused request loads nothing
        self._advance()
        self._refuse_surplus(ticket)

    def finish(self, ticket: Ticket[M]) -> None:
        resident, ticket.resident = ticket.resident, None
        if resident is not None:
            del resident.grants[ticket]
            if ticket.takes_slot:
                resident.count_running(ticket.sender.name, -1)
            resident.last_used = self._clock()
            if self.waiting or resident.leaving:
                self._advance()
            if resident.context is not None:
                if ticket.tokens is not None:
                    resident.context.remove(ticket.tokens)
                resident.context.admit(resident.running)
        elif self.waiting.has(ticket):
            self.waiting.remove(ticket)
            self._advance()

    def share_lease(self, ticket: Ticket[M]) -> Ticket[M]:
        """Returns a second lease on the same backend, for work that may outlive the request."""
        assert ticket.resident is not None
        shared = Ticket(ticket.model, ticket.needs, resident=ticket.resident)
        ticket.resident.grants[shared] = ticket.sender.name, self._clock()
        return shared

    def claim_tokens(self, ticket: Ticket[M], claim: TokenClaim) -> None:
        """Asks for part of a shared context, for a lease that has a slot. Asking again pauses the claim."""
        resident = ticket.resident
        assert resident is not None and resident.context is not None
        if ticket.tokens is claim:
            resident.context.pause(claim)
        else:
            ticket.tokens, claim.key, claim.priority = claim, ticket.sender.name, ticket.sender.priority
            resident.context.add(claim)
        resident.context.admit(resident.running)

    def loaded(self, resident: Resident[M], slots: int | None = None, shared_context: int = 0) -> None:
        """`slots` and `shared_context` are as the backend has told them."""
        if resident.state is not State.LOADING:
            return
        resident.reported_slots = slots
        resident.context = SharedContext(shared_context) if shared_context else None
        now = self._clock()
        resident.state, resident.load_seconds = State.READY, now - resident.since
        resident.since = resident.last_used = now
        self.restarts.allow_load(resident.model)
        for ticket in self.waiting.get(resident.model, ()):
            ticket.load_seconds, ticket.loading_since = ticket.waits(now)[1], None
        self._grant_waiters(resident)  # whoever waited for the load is served before any eviction
        self._advance()

    def set_responsive(self, resident: Resident[M], is_responsive: bool) -> None:
        """Notes a hang or its end. A hung backend keeps its leases and GPUs, but gives up its waiters."""
        if resident.state in (State.READY, State.UNRESPONSIVE):
            resident.state = State.READY if is_responsive else State.UNRESPONSIVE
            self._advance()

    def died(self, resident: Resident[M]) -> None:
        if resident.state in (State.READY, State.UNRESPONSIVE):
            now = self._clock()
            self.restarts.crashed(resident.model, now - resident.since, now)
            self._stop(resident)
        elif resident.state is State.SLEEPING:
            self._stop(resident)

    def fell_asleep(self, resident: Resident[M], held: dict[int, int]) -> None:
        """`held` has the bytes that it keeps on each device."""
        resident.state, resident.held_asleep = State.SLEEPING, held
        self._advance()

    def stopped(self, resident: Resident[M], load_error: RequestError | None = None) -> None:
        del self.residents[resident.model]
        if load_error is not None:
            if not resident.leaving:
                self.restarts.load_failed(
                    resident.model, load_error, self._clock(), evicted=resident.has_evicted
                )
            self._reject_all(resident.model, load_error)
        self._advance()

    def unload(self, model: M) -> None:
        """Stops a model once its running requests end."""
        if resident := self.residents.get(model):
            resident.leaving = True
            self._advance()

    def reinstate(self, model: M) -> None:
        """Keeps a retired model that is wanted again, if it is still finishing its requests."""
        if (resident := self.residents.get(model)) and resident.state is not State.STOPPING:
            resident.leaving = False
            self._advance()

    def change_policy(self, model: M, needs: Needs) -> None:
        """Applies a new TTL, pin or size to a model. One that is loaded keeps the room that it has."""
        if resident := self.residents.get(model):
            resident.needs = replace(resident.needs, ttl=needs.ttl, pinned=needs.pinned)
        for ticket in self.waiting.get(model, ()):
            ticket.needs = needs
        self._advance()

    def measured(self, capacity: Capacity) -> None:
        """Takes a new reading of the devices. Less room limits the next load, and evicts nothing."""
        self.capacity = capacity
        self._advance()

    def retire(self, model: M) -> None:
        """Stops a model that was removed or needs another backend. Its waiters go back to the master."""
        self._reject_all(model, StaleModel("the model changed while the request waited; send it again"))
        self.restarts.forget(model)
        if resident := self.residents.get(model):
            resident.leaving = True
        self._advance()

    def tick(self) -> None:
        now, timeout = self._clock(), self._limits.queue_timeout
        for queue in list(self.waiting.values()):
            while queue and now - queue.oldest.arrived >= timeout:
                message = (
                    f"{queue.oldest.needs.name} was not ready within limits.queue_timeout ({timeout:g} s)"
                )
                self._reject(queue.oldest, DeadlineExceeded(message))
        for resident in self.residents.values():
            is_idle = resident.state is State.READY or (
                resident.can_wake and resident.model not in self.waiting
            )
            if is_idle and not resident.leases and resident.seconds_left(now) <= 0:
                resident.leaving = True
        self._advance()

    def fits(self, needs: Needs) -> bool:
        """Returns whether a model could load now without evicting anything."""
        plan = plan_room(needs, self.capacity, self.residents.values(), self.waiting)
        return plan is not None and all(
            (victim.is_departing or victim.can_wake) and not victim.leases for victim in plan.victims
        )

    def is_only_for(self, model: M, key: str) -> bool:
        """Returns whether unloading a model would affect no pin, no running request and no other key."""
        if (resident := self.residents.get(model)) is None:
            return True
        is_busy = resident.leases > 0 or model in self.waiting
        return not (resident.needs.pinned or is_busy) and bool(key) and resident.users.keys() == {key}

    def _advance(self) -> None:
        """Serves each model's waiters as a group.

        1. Models that are absent or asleep claim room, the first in line first, unless they are backing off.
        2. A ready model serves as many waiters as it has slots, unless a claim has closed it.
        3. An unresponsive model gives its waiters up. One that is loading or leaving keeps them.
        """
        claims: _Claims[M] = _Claims()
        unplaced = [queue for model, queue in self.waiting.items() if self._needs_room(model)]
        for queue in sorted(unplaced, key=lambda queue: queue.place_in_line):
            if self._needs_room(queue.oldest.model) and not self._backs_off(queue.oldest):
                self._claim_room(queue, claims)
        for resident in self.residents.values():
            if resident.takes_requests and resident not in claims.closed:
                self._grant_waiters(resident, claims.barred_keys.get(resident, ()))
            elif resident.state is State.UNRESPONSIVE and resident.model in self.waiting:
                message = f"the backend of {resident.needs.name} has stopped answering"
                self._reject_all(resident.model, Unavailable(message, blame=Blame.REPLICA))
            if resident.leaving and self._is_idle(resident):
                self._stop(resident)

    def _needs_room(self, model: M) -> bool:
        return model not in self.residents or self.residents[model].can_wake

    def _backs_off(self, ticket: Ticket[M]) -> bool:
        now = self._clock()
        if refusal := self.restarts.refusal(ticket.model, now, would_evict=not self.fits(ticket.needs)):
            self._reject_all(ticket.model, refusal)
            return True
        return not self.restarts.may_restart(ticket.model, now)

    def _claim_room(self, queue: Queue[M], claims: _Claims[M]) -> None:
        now, residents = self._clock(), self.residents.values()
        model, needs = queue.oldest.model, queue.oldest.needs
        sleeper = self.residents.get(model)

        def plan_outside(claimed: Collection[int]) -> Plan[M] | None:
            if sleeper is not None:
                return plan_wake(sleeper, self.capacity, residents, self.waiting, claimed)
            return plan_room(needs, self.capacity, residents, self.waiting, claimed)

        if (plan := plan_outside(claims.devices)) is None:
            if plan_outside(()) is not None:
                return
            if sleeper is not None:
                self._stop(sleeper)  # Once it is gone, it may start on other devices.
            else:
                self._reject_all(model, why_it_cannot_fit(needs, self.capacity, residents))
            return
        if not plan.victims:
            self._load(queue, plan)
            return
        evicts = not all(victim.is_departing for victim in plan.victims)
        if evicts and not any(ticket.sender.may_evict for ticket in queue):
            self._reject_all(model, Unavailable(f"{needs.name} has no room without evicting another model"))
            return
        if (waited := now - queue.in_line_since) >= self._limits.swap_patience:
            due = [victim for victim in plan.victims if not self._is_in_its_turn(victim)]
            if self._bar_stragglers(due, waited, claims):
                return
            claims.closed.update(due)
        claims.devices.update(plan.reserved)
        if all(self._is_idle(victim, is_closed=victim in claims.closed) for victim in plan.victims):
            for victim in plan.victims:
                is_evicted = not (victim.is_departing or victim.can_wake)
                queue.has_evicted |= is_evicted
                if victim.model in self.waiting:
                    self.waiting[victim.model].gave_way_at = now
                self._stop(victim, evicted=is_evicted)

    def _load(self, queue: Queue[M], plan: Plan[M]) -> None:
        now, model, needs = self._clock(), queue.oldest.model, queue.oldest.needs
        for ticket in queue:
            ticket.loading_since = now
        if sleeper := self.residents.get(model):
            sleeper.state, sleeper.held_asleep, sleeper.since = State.LOADING, None, now
            self._effects.wake(sleeper)
            return
        resident = self.residents[model] = Resident(
            model,
            needs,
            plan.reserved,
            now,
            has_evicted=queue.has_evicted,
            last_granted=now,
            last_used=now,
            is_reserved_in_bytes=bool(needs.memory) and all(self.capacity[d] for d in plan.reserved),
            spills=plan.spills,
        )
        self._effects.start(resident)

    def _bar_stragglers(self, victims: list[Resident[M]], waited: float, claims: _Claims[M]) -> bool:
        """Returns whether a long request holds up a swap. If so, only its own key is given nothing new.

        Closing the model to other keys would not end that request any sooner. What counts as long grows with
        the wait, so requests of ordinary length cannot put off the swap for ever.
        """
        long_ago = self._clock() - max(self._limits.swap_patience, waited / 2)
        stragglers = {victim: victim.keys_running_since(long_ago) for victim in victims}
        for victim, keys in stragglers.items():
            claims.barred_keys.setdefault(victim, set()).update(keys)
        return any(stragglers.values())

    def _is_in_its_turn(self, resident: Resident[M]) -> bool:
        """Requests that waited for a load get a while to use it, though they outnumber its slots."""
        queue = self.waiting.get(resident.model)
        turn = max(self._limits.swap_patience, TURN_IN_LOAD_TIMES * resident.load_seconds)
        return (
            resident.state is State.READY
            and queue is not None
            and queue.oldest.arrived <= resident.since
            and self._clock() - resident.since < turn
        )

    def _is_idle(self, resident: Resident[M], *, is_closed: bool = False) -> bool:
        if resident.state is State.LOADING or (resident.takes_requests and not is_closed):
            return resident.model not in self.waiting and not resident.leases
        return resident.leases == 0 or resident.state is State.STOPPING

    def _stop(self, resident: Resident[M], *, evicted: bool = False) -> None:
        if resident.state is not State.STOPPING:
            resident.state = State.STOPPING
            self._effects.stop(resident, evicted=evicted)

    def _grant(self, ticket: Ticket[M], resident: Resident[M]) -> None:
        if ticket.takes_slot:
            resident.count_running(ticket.sender.name, 1)
        resident.users[ticket.sender.name] = resident.last_granted = self._clock()
        resident.grants[ticket] = ticket.sender.name, resident.last_granted
        ticket.resident = resident
        ticket.on_answer()

    def _grant_waiters(self, resident: Resident[M], barred: Collection[str] = ()) -> None:
        if queue := self.waiting.get(resident.model):
            while resident.free_slots != 0 and (next_up := queue.take_turn(resident, barred)):
                self.waiting.remove(next_up)
                self._grant(next_up, resident)
            for ticket in [each for each in queue.without_slot if each.sender.name not in barred]:
                self.waiting.remove(ticket)
                self._grant(ticket, resident)

    def _refuse_surplus(self, newcomer: Ticket[M]) -> None:
        message = "the node's queue is full (limits.max_queue, max_queue_mb); retry shortly"
        while (ticket := self.waiting.surplus(newcomer)) is not None:
            self._reject(ticket, QueueFull(message))

    def _reject(self, ticket: Ticket[M], error: RequestError) -> None:
        self.waiting.remove(ticket)
        ticket.error = error
        ticket.on_answer()

    def _reject_all(self, model: M, error: RequestError) -> None:
        for ticket in list(self.waiting.get(model, ())):
            self._reject(ticket, error)
