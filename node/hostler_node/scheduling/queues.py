"""The requests that wait on a node, in a queue for each model. No I/O."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from hostler_common.config import MB, Limits
from hostler_common.errors import Refusal
from hostler_node.scheduling.residents import Needs, Resident

M = TypeVar("M", bound=Hashable)


@dataclass(eq=False, slots=True)
class Ticket(Generic[M]):
    """One request's claim on a model. While `resident` is set, it is a hold on that backend."""

    model: M
    needs: Needs
    size: int = 0
    takes_slot: bool = False
    arrived: float = 0
    resident: Resident[M] | None = None
    error: Refusal | None = None
    on_answer: Callable[[], object] = lambda: None
    loading_since: float | None = None  # set while it waits for its model to load
    load_seconds: float = 0

    def waits(self, now: float) -> tuple[float, float]:
        """The seconds that it has spent waiting for room or a slot, and for its model to load."""
        loading = self.load_seconds + (0 if self.loading_since is None else now - self.loading_since)
        return now - self.arrived - loading, loading


class Queue(Generic[M]):
    """One model's waiters, in order of arrival."""

    def __init__(self) -> None:
        self.tickets: dict[Ticket[M], None] = {}
        self.size = 0
        self.without_slot = 0  # how many of them take none
        self.gave_way_at = 0.0
        self.has_evicted = False

    def __len__(self) -> int:
        return len(self.tickets)

    def __iter__(self) -> Iterator[Ticket[M]]:
        return iter(self.tickets)

    @property
    def oldest(self) -> Ticket[M]:
        return next(iter(self.tickets))

    @property
    def in_line_since(self) -> float:
        """A model that was evicted with requests still waiting goes to the back of the line."""
        return max(self.oldest.arrived, self.gave_way_at)

    def next_to_run(self, free_slots: int | None) -> list[Ticket[M]]:
        for_slots = list(islice((ticket for ticket in self.tickets if ticket.takes_slot), free_slots))
        return for_slots + list(islice((t for t in self.tickets if not t.takes_slot), self.without_slot))


class Queues(dict[M, Queue[M]]):
    """By model. No queue is empty, and all share `limits.max_queue` and `limits.max_queue_mb`."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits

    def has(self, ticket: Ticket[M]) -> bool:
        return ticket.model in self and ticket in self[ticket.model].tickets

    def add(self, ticket: Ticket[M]) -> None:
        queue = self.setdefault(ticket.model, Queue())
        queue.tickets[ticket] = None
        queue.size += ticket.size
        queue.without_slot += not ticket.takes_slot

    def remove(self, ticket: Ticket[M]) -> None:
        queue = self[ticket.model]
        del queue.tickets[ticket]
        queue.size -= ticket.size
        queue.without_slot -= not ticket.takes_slot
        if not queue:
            del self[ticket.model]

    def surplus(self, newcomer: Ticket[M]) -> Ticket[M] | None:
        """Past a limit, the last of the longest queue, so that no model's backlog shuts out another."""
        if not self.has(newcomer):
            return None
        measures: list[tuple[Callable[[Queue[M]], int], float]] = [
            (len, self._limits.max_queue),
            (lambda queue: queue.size, self._limits.max_queue_mb * MB),
        ]
        for measure, limit in measures:
            if sum(map(measure, self.values())) > limit:
                longest = max(self[newcomer.model], *self.values(), key=measure)  # its own wins a tie
                return next(reversed(longest.tickets))
        return None
