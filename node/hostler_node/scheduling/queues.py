"""The requests that wait on a node, in a queue for each model. No I/O."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

from hostler_common.config.settings import Limits
from hostler_common.errors import RequestError
from hostler_common.sizes import MB
from hostler_node.scheduling.residents import Needs, Resident
from hostler_node.scheduling.shared_context import TokenClaim

M = TypeVar("M", bound=Hashable)

MAX_PASSED_OVER = 10  # turns in a row that higher priorities may take from a lower one
HEAD_START_SECONDS = 60  # in the line for a GPU, for each step of priority


class Sender(NamedTuple):
    """The key that a request came with."""

    name: str = ""
    priority: int = 0
    may_evict: bool = True


NOBODY = Sender()


@dataclass(eq=False, slots=True)
class Ticket(Generic[M]):
    """One request's claim on a model. While `resident` is set, it is a lease on that backend."""

    model: M
    needs: Needs
    size: int = 0
    takes_slot: bool = False
    sender: Sender = NOBODY
    arrived: float = 0
    resident: Resident[M] | None = None
    error: RequestError | None = None
    on_answer: Callable[[], object] = lambda: None
    loading_since: float | None = None  # set while it waits for its model to load
    load_seconds: float = 0
    tokens: TokenClaim | None = None

    def waits(self, now: float) -> tuple[float, float]:
        """Returns the seconds that it has spent waiting for room or a slot, and for its model to load."""
        loading = self.load_seconds + (0 if self.loading_since is None else now - self.loading_since)
        return now - self.arrived - loading, loading


class Fifo(Generic[M]):
    """Waiters in order of arrival."""

    def __init__(self) -> None:
        self.tickets: dict[Ticket[M], None] = {}
        self.size = 0

    def __len__(self) -> int:
        return len(self.tickets)

    def __iter__(self) -> Iterator[Ticket[M]]:
        return iter(self.tickets)

    @property
    def oldest(self) -> Ticket[M]:
        return next(iter(self.tickets))

    def add(self, ticket: Ticket[M]) -> None:
        self.tickets[ticket] = None
        self.size += ticket.size

    def remove(self, ticket: Ticket[M]) -> None:
        del self.tickets[ticket]
        self.size -= ticket.size


class Queue(Fifo[M]):
    """One model's waiters. Those that need a slot also stand in a line for their key, and keys take turns."""

    def __init__(self) -> None:
        super().__init__()
        self.without_slot: Fifo[M] = Fifo()
        self.gave_way_at = 0.0
        self.has_evicted = False
        self._lines: dict[int, dict[str, Fifo[M]]] = {}  # by priority, then by key; the last served is last
        self._passed_over: Counter[int] = Counter()

    @property
    def in_line_since(self) -> float:
        """When its wait began. An eviction sends a model with waiters to the back of the line."""
        return max(self.oldest.arrived, self.gave_way_at)

    @property
    def place_in_line(self) -> float:
        """Its place in the line for a GPU. Priority is only a head start, so no model starves."""
        return self.in_line_since - HEAD_START_SECONDS * max(self._lines, default=0)

    def line_of(self, ticket: Ticket[M]) -> Fifo[M]:
        name, priority, _ = ticket.sender
        return self._lines[priority][name] if ticket.takes_slot else self.without_slot

    def add(self, ticket: Ticket[M]) -> None:
        super().add(ticket)
        if ticket.takes_slot:
            self._lines.setdefault(ticket.sender.priority, {}).setdefault(ticket.sender.name, Fifo())
        self.line_of(ticket).add(ticket)

    def remove(self, ticket: Ticket[M]) -> None:
        super().remove(ticket)
        line, (name, priority, _) = self.line_of(ticket), ticket.sender
        line.remove(ticket)
        if ticket.takes_slot and not line:
            del self._lines[priority][name]
            if not self._lines[priority]:
                del self._lines[priority], self._passed_over[priority]

    def take_turn(self, resident: Resident[M], barred: Collection[str] = ()) -> Ticket[M] | None:
        """Says who gets a free slot. The `barred` keys get none.

        1. The highest priority, unless a lower one has been passed over too often.
        2. Within it, the key that holds the fewest slots, so that long requests earn no larger share.
        3. Among those, the key whose last turn was longest ago.
        """
        priorities = [
            each for each, lines in self._lines.items() if any(name not in barred for name in lines)
        ]
        if not priorities:
            return None
        starved = [priority for priority in priorities if self._passed_over[priority] >= MAX_PASSED_OVER]
        chosen = min(starved) if starved else max(priorities)
        self._passed_over[chosen] = 0
        self._passed_over.update(priority for priority in priorities if priority < chosen)
        lines = self._lines[chosen]
        name = min(
            (name for name in lines if name not in barred),
            key=lambda name: (resident.running_by_key.get(name, 0), resident.users.get(name, -inf)),
        )
        lines[name] = lines.pop(name)
        return lines[name].oldest


class Queues(dict[M, Queue[M]]):
    """The queue of each model. None is empty, and all share `limits.max_queue` and `max_queue_mb`."""

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self._limits = limits
        self._by_key: dict[str, dict[M, Fifo[M]]] = {}

    def has(self, ticket: Ticket[M]) -> bool:
        return ticket.model in self and ticket in self[ticket.model].tickets

    def add(self, ticket: Ticket[M]) -> None:
        if ticket.model not in self:
            self[ticket.model] = Queue()
        self[ticket.model].add(ticket)
        self._by_key.setdefault(ticket.sender.name, {}).setdefault(ticket.model, Fifo()).add(ticket)

    def remove(self, ticket: Ticket[M]) -> None:
        self[ticket.model].remove(ticket)
        if not self[ticket.model]:
            del self[ticket.model]
        of_key = self._by_key[ticket.sender.name]
        of_key[ticket.model].remove(ticket)
        if not of_key[ticket.model]:
            del of_key[ticket.model]
        if not of_key:
            del self._by_key[ticket.sender.name]

    def surplus(self, newcomer: Ticket[M]) -> Ticket[M] | None:
        """Returns the request to refuse once a limit is passed, so that no key or model shuts out another.

        It is from the key that has the most waiting, and is the last in that key's longest line.
        """
        if not self.has(newcomer):
            return None
        measures: list[tuple[Callable[[Fifo[M]], int], float]] = [
            (len, self._limits.max_queue),
            (lambda line: line.size, self._limits.max_queue_mb * MB),
        ]
        for measure, limit in measures:
            if sum(map(measure, self.values())) > limit:
                return self._last_of_the_longest(newcomer, measure)
        return None

    def _last_of_the_longest(self, newcomer: Ticket[M], measure: Callable[[Fifo[M]], int]) -> Ticket[M]:
        """On a tie, the newcomer's own key and line come first."""
        own = self._by_key[newcomer.sender.name]
        lines = max(own, *self._by_key.values(), key=lambda lines: sum(map(measure, lines.values())))
        longest = max([*([own[newcomer.model]] if lines is own else []), *lines.values()], key=measure)
        return next(reversed(longest.tickets))
