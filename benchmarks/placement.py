"""Loads and waiting over a simulated day: twelve models on four 24 GB cards, by memory and by whole GPUs.

The node's own scheduler runs on a simulated clock. Both ways are given the same requests.
"""

import heapq
import random
from itertools import count
from math import ceil, exp, log

from benchmarks.report import command_line, print_table
from hostler_common.config.settings import Limits
from hostler_common.sizes import GB
from hostler_node.scheduling.queues import Ticket
from hostler_node.scheduling.residents import Needs, State
from hostler_node.scheduling.scheduler import Scheduler

CARDS, CARD_GB = 4, 24
DAY = 86_400
# Gigabytes with the context, and the median seconds of a request.
MODELS = {
    "embedder": (0.6, 0.1),
    "reranker": (1.2, 0.2),
    "1.5B": (2, 1),
    "3B": (3, 2),
    "4B vision": (5, 3),
    "7B code": (6, 3),
    "8B": (7, 4),
    "12B": (10, 6),
    "14B": (12, 7),
    "24B": (17, 10),
    "32B": (22, 14),
    "70B": (44, 28),
}
SLOTS = 4
STOP_SECONDS = 1
SESSIONS_AN_HOUR = [4] * 8 + [60] * 10 + [15] * 6


def load_seconds(name):
    return 2 + MODELS[name][0] / 1.5


def requests_of_a_day(seed):
    """Sessions of six turns on average, 45 s apart. Popularity follows Zipf's law, in a random order."""
    rng = random.Random(seed)
    by_popularity = rng.sample(list(MODELS), len(MODELS))
    weights = [1 / rank for rank in range(1, len(MODELS) + 1)]
    for hour, sessions in enumerate(SESSIONS_AN_HOUR):
        for name in rng.choices(by_popularity, weights, k=sessions):
            moment = (hour + rng.random()) * 3600
            while True:
                yield moment, name, exp(rng.gauss(log(MODELS[name][1]), 0.6))
                moment += rng.expovariate(1 / 45)
                if rng.random() < 1 / 6:
                    break


def needs_of(name, by_memory):
    gigabytes = MODELS[name][0]
    if by_memory:
        return Needs(name, 0, slots=SLOTS, memory=int(gigabytes * GB), can_spill=True)
    return Needs(name, ceil(gigabytes / CARD_GB), slots=SLOTS)


class Day:
    def __init__(self, requests, by_memory):
        self.now, self.loads, self.waits = 0.0, 0, []
        self._events, self._order = [], count()
        self._scheduler = Scheduler(range(CARDS), Limits(queue_timeout=DAY), self, lambda: self.now)
        self._scheduler.measured(dict.fromkeys(range(CARDS), CARD_GB * GB))
        for moment, name, seconds in requests:
            self._after(moment, self._ask, needs_of(name, by_memory), seconds)
        self._after(0, self._tick)
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        assert len(self.waits) == len(requests)

    def start(self, resident):
        self.loads += 1
        self._after(load_seconds(resident.model), self._scheduler.loaded, resident)

    def stop(self, resident, *, evicted):
        assert resident.state is State.STOPPING and not resident.leases
        self._after(STOP_SECONDS, self._scheduler.stopped, resident)

    def _ask(self, needs, seconds):
        def answered():
            assert ticket.error is None
            self.waits.append(self.now - ticket.arrived)
            self._after(seconds, self._scheduler.finish, ticket)

        ticket = Ticket(needs.name, needs, takes_slot=True, on_answer=answered)
        self._scheduler.request(ticket)

    def _tick(self):
        self._scheduler.tick()
        if self._events:
            self._after(1, self._tick)

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))


def main():
    parser = command_line(__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    rows, totals = [], [0] * 5
    for seed in range(parser.parse_args().seeds):
        requests = list(requests_of_a_day(seed))
        whole, packed = Day(requests, by_memory=False), Day(requests, by_memory=True)
        figures = [len(requests), whole.loads, packed.loads, sum(whole.waits), sum(packed.waits)]
        totals = [total + figure for total, figure in zip(totals, figures, strict=True)]
        rows.append(row(seed, *figures))
    header = [
        "Seed",
        "Requests",
        "Loads, whole",
        "By memory",
        "Ratio",
        "Mean wait, whole",
        "By memory",
        "Ratio",
    ]
    print_table(header, [*rows, row("all", *totals)])


def row(label, requests, whole_loads, packed_loads, whole_wait, packed_wait):
    loads = [f"{whole_loads:,}", f"{packed_loads:,}", f"{packed_loads / whole_loads:.2f}"]
    waits = [
        f"{whole_wait / requests:.1f} s",
        f"{packed_wait / requests:.1f} s",
        f"{packed_wait / whole_wait:.2f}",
    ]
    return [label, f"{requests:,}", *loads, *waits]


if __name__ == "__main__":
    main()
