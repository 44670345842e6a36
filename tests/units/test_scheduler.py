from itertools import groupby, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from hostler_common.config.settings import Limits
from hostler_common.errors import BackendFailed, DeadlineExceeded, QueueFull
from hostler_common.sizes import GB, MB
from hostler_node.scheduling.queues import MAX_PASSED_OVER, Sender, Ticket
from hostler_node.scheduling.residents import WHOLE_GPU, Needs, State
from hostler_node.scheduling.scheduler import Scheduler


class Bench:
    """A scheduler whose effects are recorded, and happen when the test says."""

    def __init__(self, devices=(0,), **limits):
        self.now = 0.0
        self.started, self.stopped, self.woken = [], [], []
        self.scheduler = Scheduler(devices, Limits(**limits), self, lambda: self.now)

    def start(self, resident):
        self.started.append(resident.model)

    def stop(self, resident, *, evicted):
        self.stopped.append((resident.model, resident.leases))

    def wake(self, resident):
        self.woken.append(resident.model)

    def ask(self, name, size=0, takes_slot=True, key="", priority=0, **needs):
        self.now += 0.001
        ticket = Ticket(name, Needs(name, **needs), size, takes_slot, Sender(key, priority))
        self.scheduler.request(ticket)
        return ticket

    def in_state(self, state):
        return [resident for resident in self.scheduler.residents.values() if resident.state is state]

    def settle(self):
        while changing := self.in_state(State.STOPPING) + self.in_state(State.LOADING):
            resident = changing[0]
            (self.scheduler.loaded if resident.state is State.LOADING else self.scheduler.stopped)(resident)

    def serve(self, *tickets):
        """Ends each ticket once it is granted."""
        waiting = list(tickets)
        while waiting:
            self.settle()
            granted = next(ticket for ticket in waiting if ticket.resident)
            self.scheduler.finish(granted)
            waiting.remove(granted)

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick()


def turns(bench, tickets):
    """The keys of these waiters for A, in the order that they get a slot."""
    order = []
    for ticket in tickets:
        ticket.on_answer = lambda ticket=ticket: order.append(ticket.sender.name)
    bench.serve(*tickets)
    return order


def test_one_request_passes_a_batch_of_500():
    bench = Bench()
    batch = [bench.ask("A", key="batch", slots=2) for _ in range(502)]
    bench.settle()
    assert turns(bench, [*batch, bench.ask("A", key="ann", slots=2)])[0] == "ann"


def test_keys_of_one_priority_take_turns_and_a_lower_one_gets_every_eleventh():
    bench = Bench()
    senders = [("low", -1)] * 3 + [("a", 0)] * 12 + [("b", 0)] * 12 + [("high", 1)] * 2
    order = turns(bench, [bench.ask("A", key=key, priority=rank, slots=1) for key, rank in senders])
    assert order[:6] == ["high", "high", "a", "b", "a", "b"]
    assert [place for place, key in enumerate(order) if key == "low"][:2] == [MAX_PASSED_OVER, 21]


def test_long_requests_earn_no_larger_share_of_the_slots():
    bench = Bench()
    slow = [bench.ask("A", key="slow", slots=4) for _ in range(20)]
    quick = [bench.ask("A", key="quick", slots=4) for _ in range(20)]
    bench.serve(*quick[:-2])
    assert sum(ticket.resident is not None for ticket in slow) == 2


def test_a_full_queue_refuses_the_batch_and_not_the_colleague():
    bench = Bench(max_queue=5)
    batch = [bench.ask("A", key="batch") for _ in range(5)]
    colleague = bench.ask("A", key="ann")
    assert colleague.error is None and isinstance(batch[-1].error, QueueFull)


def test_a_full_queue_refuses_the_key_with_the_most_over_all_models():
    bench = Bench(max_queue=20)
    greedy = [bench.ask(name, key="greedy", takes_slot=name != "A") for name in "ABCDEF" * 3]
    colleagues = [bench.ask("A", key="ann") for _ in range(6)]
    assert not any(ticket.error for ticket in colleagues)
    assert sum(isinstance(ticket.error, QueueFull) for ticket in greedy) == 4


def test_a_swap_that_a_long_request_holds_up_keeps_out_only_that_requests_key():
    bench = Bench()
    stream = bench.ask("m", key="greedy", priority=-1, gpus=0.5)
    bench.settle()
    swap = bench.ask("n", key="greedy", priority=-1)
    for _ in range(60):
        bench.wait(10)
        bench.serve(bench.ask("m", key="ann", gpus=0.5), bench.ask("beside", key="bob", gpus=0.5))
    assert (
        not bench.ask("m", key="greedy", gpus=0.5).resident
        and not bench.ask("m", key="greedy", takes_slot=False).resident
    )
    bench.serve(stream, swap)


def test_many_keys_long_requests_hold_off_a_swap_for_three_of_their_lengths_at_most():
    bench, running, swap = Bench(), {}, None
    while not (swap and swap.resident):
        running[bench.ask("m", key=str(len(running) % 40))] = 30
        swap = swap or (bench.now > 60 and bench.ask("n", key="ann"))
        bench.settle()
        for ticket in [ticket for ticket in running if ticket.resident]:
            running[ticket] -= 1
            if not running[ticket]:
                bench.scheduler.finish(ticket)
        bench.wait(1)
        assert bench.now < 60 + 3 * 30 + 5


def test_priority_is_a_head_start_for_a_gpu_and_no_more():
    for waited, first in ((1, "high"), (200, "low")):
        bench = Bench()
        running = bench.ask("busy")
        bench.settle()
        low = bench.ask("low", priority=-1)
        bench.wait(waited)
        bench.serve(running, low, bench.ask("high", priority=1))
        assert bench.started[1] == first


def test_waiters_are_grouped_by_model():
    bench = Bench()
    bench.serve(*map(bench.ask, "ABAACABC"))
    assert bench.started == ["A", "B", "C"]


def test_overlapping_requests_hold_off_another_model_no_longer_than_the_patience():
    bench = Bench(swap_patience="10s")
    running = bench.ask("A")
    bench.settle()
    other = bench.ask("B")
    while other.resident is None:
        bench.wait(1)
        running, finished = bench.ask("A"), running
        bench.scheduler.finish(finished)
        bench.settle()
        assert bench.now < 11.5
    assert bench.now > 10 and bench.stopped == [("A", 0)]


def test_room_that_an_older_request_waits_for_is_not_given_to_a_younger_one():
    bench = Bench((0, 1))
    running = bench.ask("busy")
    bench.settle()
    large, small = bench.ask("large", gpus=2), bench.ask("small")
    bench.wait(1)
    assert bench.started == ["busy"]  # though one GPU is free
    bench.serve(running, large, small)
    assert bench.started == ["busy", "large", "small"]


def test_a_new_policy_reaches_a_model_that_is_still_waiting_for_room():
    bench = Bench()
    running = bench.ask("A")
    bench.settle()
    waiting = bench.ask("B")
    bench.scheduler.change_policy("B", Needs("B", pinned=True))
    bench.serve(running, waiting)
    assert "beside the pinned B" in str(bench.ask("A").error)


def test_a_wait_is_split_where_the_load_begins():
    bench = Bench()
    running = bench.ask("A")
    bench.settle()
    early = bench.ask("B")
    bench.wait(3)
    bench.scheduler.finish(running)
    bench.scheduler.stopped(*bench.in_state(State.STOPPING))
    bench.wait(2)
    late = bench.ask("B")
    bench.wait(5)
    assert [tuple(map(round, ticket.waits(bench.now))) for ticket in (early, late)] == [(3, 7), (0, 5)]


def test_the_least_recently_used_idle_model_is_evicted():
    bench = Bench((0, 1, 2))
    for name in "ABCAD":
        bench.serve(bench.ask(name))
    assert bench.stopped == [("B", 0)]


def test_shares_of_a_gpu_add_up_exactly():
    bench = Bench()
    for name in "ABCDEFGHIJK":
        bench.serve(bench.ask(name, gpus=0.1))
    assert bench.stopped == [("A", 0)]


def test_queues_are_bounded_in_bytes_and_time():
    bench = Bench(max_queue_mb=1, queue_timeout="60s")
    first, second = bench.ask("A", MB), bench.ask("A", 1)
    bench.wait(61)
    assert (type(first.error), type(second.error)) == (DeadlineExceeded, QueueFull)


def test_a_backend_that_keeps_dying_waits_longer_each_time():
    bench, pauses = Bench(), []
    for _ in range(5):
        began, ticket = bench.now, bench.ask("A")
        while bench.settle() or ticket.resident is None:
            bench.wait(0.25)
        pauses.append(round(bench.now - began, 1))
        bench.scheduler.died(ticket.resident)
        bench.scheduler.finish(ticket)
    assert pauses == [0, 0, 0.5, 1, 2]


def fail_load(bench, name):
    ticket = bench.ask(name)
    for resident in bench.in_state(State.STOPPING):
        bench.scheduler.stopped(resident)
    for resident in bench.in_state(State.LOADING):
        bench.scheduler.stopped(resident, BackendFailed("out of memory"))
    return ticket


def test_a_load_that_keeps_failing_waits_longer_each_time_and_gives_its_cause():
    bench, tries = Bench(), []
    for second in range(1000):
        bench.serve(bench.ask("good"))
        evictions = len(bench.stopped)
        assert "out of memory" in str(fail_load(bench, "bad").error)
        if len(bench.stopped) > evictions:
            tries.append(second)
        bench.now = second + 1.01 + second / 1e4
    assert [later - earlier for earlier, later in pairwise(tries)] == [5, 10, 20, 40, 80, 160, 300, 300]


def test_waiters_get_slots_in_order_and_a_tool_call_needs_none():
    bench = Bench()
    tickets = [bench.ask("A", slots=2) for _ in range(4)]
    bench.settle()
    assert bench.ask("A", takes_slot=False, slots=2).resident
    bench.scheduler.finish(tickets[1])
    assert [bool(ticket.resident) for ticket in tickets] == [True, False, True, False]


def test_one_models_backlog_does_not_shut_another_out_of_the_queue():
    bench = Bench(max_queue=4)
    backlog = [bench.ask("A") for _ in range(5)]
    other = bench.ask("B")
    assert [type(ticket.error) for ticket in backlog[3:]] == [QueueFull] * 2
    bench.serve(*backlog[:3], other)


def test_two_long_queues_take_turns_that_are_worth_their_loads():
    bench, served = Bench(swap_patience="1s"), []
    tickets = [bench.ask(name, slots=1) for name in "AB" * 50]
    while tickets:
        if bench.in_state(State.LOADING):
            bench.wait(5)
            bench.settle()
        for ticket in [ticket for ticket in tickets if ticket.resident]:
            bench.wait(1)
            served.append(ticket.model)
            tickets.remove(ticket)
            bench.scheduler.finish(ticket)
        for resident in bench.in_state(State.STOPPING):
            bench.scheduler.stopped(resident)
    turns = [len(list(turn)) for _, turn in groupby(served)]
    assert len(turns) == 6 and set(turns[:4]) <= {20, 21}  # four times the load


NEEDS = {
    "whole": {"slots": 1},
    "other": {"ttl": 5},
    "half": {"gpus": 0.5, "slots": 2},
    "third": {"gpus": 0.3},
    "double": {"gpus": 2},
    "cpu": {"gpus": 0},
    "pinned": {"gpus": 0.5, "pinned": True},
    "tiny": {"gpus": 0, "memory": 1 * GB},
    "small": {"gpus": 0, "memory": 7 * GB, "slots": 1},
    "large": {"gpus": 0, "memory": 20 * GB},
    "split": {"gpus": 0, "memory": 30 * GB, "can_spill": True, "per_further_device": GB},
    "even": {"gpus": 2, "memory": 10 * GB},
    "spilling": {"gpus": 0, "memory": 99 * GB, "can_spill": True},
    "refused": {"gpus": 0, "memory": 99 * GB},
}
TOTALS = {0: 24 * GB, 1: 16 * GB}
names, picks = st.sampled_from(list(NEEDS)), st.integers(0, 20)


def asleep(bench, name, held, **needs):
    """Serves a model, and has it fall asleep for one that needs a whole device, which then leaves."""
    bench.serve(bench.ask(name, **needs))
    rival = bench.ask("rival", gpus=len(bench.scheduler.capacity))
    resident = bench.scheduler.residents[name]
    bench.scheduler.fell_asleep(resident, dict.fromkeys(resident.devices, held))
    bench.serve(rival)
    bench.scheduler.unload("rival")
    bench.settle()


def test_what_a_sleeper_holds_is_counted_and_it_stops_when_that_is_needed():
    bench = Bench()
    bench.scheduler.measured({0: 24 * GB})
    asleep(bench, "V", 2 * GB, gpus=0, memory=20 * GB)
    bench.serve(bench.ask("fits", gpus=0, memory=22 * GB))
    assert bench.scheduler.residents["V"].state is State.SLEEPING
    bench.serve(bench.ask("V", gpus=0, memory=20 * GB))
    assert bench.woken == ["V"] and "fits" not in bench.scheduler.residents
    asleep(bench, "V", 2 * GB, gpus=0, memory=20 * GB)
    bench.serve(bench.ask("larger", gpus=0, memory=23 * GB))
    assert list(bench.scheduler.residents) == ["larger"]


def test_a_sleeper_that_has_freed_little_gives_way_to_a_whole_gpu():
    bench = Bench()
    bench.scheduler.measured({0: 24 * GB})
    asleep(bench, "V", 16 * GB)
    assert not bench.scheduler.residents


def test_a_sleeper_starts_elsewhere_if_a_pinned_model_has_its_device():
    bench = Bench((0, 1))
    bench.scheduler.measured({0: 24 * GB, 1: 24 * GB})
    asleep(bench, "V", GB)
    bench.serve(bench.ask("pinned", gpus=0, memory=20 * GB, pinned=True))
    assert bench.scheduler.residents["pinned"].devices == bench.scheduler.residents["V"].devices == [0]
    bench.serve(bench.ask("V"))
    assert bench.scheduler.residents["V"].devices == [1] and not bench.woken


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.bench = Bench((0, 1), max_queue=6, queue_timeout="100h")
        self.scheduler = self.bench.scheduler
        self.tickets = []
        self.scheduler.measured(TOTALS)
        self.bench.start = self.bench.wake = self.check_room

    def check_room(self, newcomer):
        """At each load, against the latest reading. Others may take memory back afterwards."""
        for device in newcomer.devices:
            capacity = self.scheduler.capacity[device]
            here = [r for r in self.scheduler.residents.values() if device in r.devices]
            capacity -= sum(r.held_asleep[device] for r in here if r.held_asleep)
            here = [resident for resident in here if not resident.held_asleep]
            shares = sum(r.needs.share for r in here if not r.needs.memory)
            reserved = sum(r.reserved[device] for r in here if r.needs.memory)
            assert reserved + capacity * shares // WHOLE_GPU <= capacity
        assert newcomer.spills or sum(newcomer.reserved.values()) >= newcomer.needs.memory

    @rule(others=st.sampled_from([0, 0, 3, 12]), is_lost=st.sampled_from([False, False, False, True]))
    def reading(self, others, is_lost):
        self.scheduler.measured({0: TOTALS[0] - others * GB} | ({} if is_lost else {1: TOTALS[1]}))

    @rule(name=names, takes_slot=st.sampled_from([True, True, False]))
    def request(self, name, takes_slot):
        self.tickets.append(self.bench.ask(name, takes_slot=takes_slot, **NEEDS[name]))

    @rule(pick=picks, is_responsive=st.booleans())
    def hang_or_wake(self, pick, is_responsive):
        if residents := list(self.scheduler.residents.values()):
            self.scheduler.set_responsive(residents[pick % len(residents)], is_responsive)

    @rule(pick=picks)
    def finish_or_cancel(self, pick):
        if self.tickets:
            self.scheduler.finish(self.tickets.pop(pick % len(self.tickets)))

    @rule(pick=picks, fails=st.sampled_from([False, False, False, True]))
    def backend_event(self, pick, fails):
        if residents := list(self.scheduler.residents.values()):
            resident = residents[pick % len(residents)]
            if resident.state is State.STOPPING or (resident.state is State.LOADING and fails):
                self.scheduler.stopped(resident, BackendFailed("no") if fails else None)
            elif resident.state is State.LOADING:
                self.scheduler.loaded(resident)
            elif fails:
                self.scheduler.died(resident)
                self.bench.stopped.pop()  # a death is no unloading

    @rule(pick=picks, held=st.sampled_from([1, 1, 1, 5]))
    def fall_asleep(self, pick, held):
        if stopping := [each for each in self.bench.in_state(State.STOPPING) if each.held_asleep is None]:
            resident = stopping[pick % len(stopping)]
            if not resident.leases:
                kept = {device: min(size, held * GB) for device, size in resident.reserved.items()}
                self.scheduler.fell_asleep(resident, kept)

    @rule(name=names, edited=st.booleans())
    def unload(self, name, edited):
        (self.scheduler.retire if edited else self.scheduler.unload)(name)

    @rule(seconds=st.sampled_from([0.1, 6, 11]))
    def wait(self, seconds):
        self.bench.wait(seconds)

    @invariant()
    def no_gpu_is_oversubscribed(self):
        residents = self.scheduler.residents.values()
        assert all(len(r.devices) == r.needs.devices for r in residents if r.needs.gpus)
        for device, total in TOTALS.items():
            here = [each for each in residents if device in each.devices and not each.held_asleep]
            assert sum(r.needs.share for r in here if not r.needs.memory) <= WHOLE_GPU
            assert sum(r.reserved[device] for r in here if r.needs.memory) <= total

    @invariant()
    def nothing_held_is_unloaded(self):
        assert not any(leases for _, leases in self.bench.stopped)
        for resident in self.scheduler.residents.values():
            assert resident.leases == sum(ticket.resident is resident for ticket in self.tickets)

    @invariant()
    def no_backend_runs_more_than_its_slots(self):
        for resident in self.scheduler.residents.values():
            running = sum(ticket.resident is resident and ticket.takes_slot for ticket in self.tickets)
            assert running == resident.running <= (resident.needs.slots or running)

    def teardown(self):
        """Every waiter is answered, long before its deadline."""
        for _ in range(30):
            self.bench.settle()
            for ticket in [ticket for ticket in self.tickets if ticket.resident or ticket.error]:
                self.scheduler.finish(ticket)
                self.tickets.remove(ticket)
            self.bench.wait(5)
        assert not self.tickets and not self.scheduler.waiting


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=120)


@given(wanted=names, rivals=st.lists(st.tuples(names, st.integers(1, 6)), min_size=1, max_size=6))
@settings(max_examples=40)
def test_no_request_starves_while_other_models_are_never_idle(wanted, rivals):
    """Each rival is asked again every second, and its requests take some seconds each."""
    bench, running, ticket = Bench((0, 1), queue_timeout="100h"), {}, None
    bench.scheduler.measured(TOTALS)
    for second in range(150):
        if second == 10:
            ticket = bench.ask(wanted, key="patient", **NEEDS[wanted])
        for name, seconds in rivals:
            if sum(other.model == name and not other.resident for other in running) < 2:
                running[bench.ask(name, **NEEDS[name])] = seconds
        bench.settle()
        for other in list(running):
            running[other] -= other.resident is not None
            if other.error or not running[other]:
                bench.scheduler.finish(other)
                del running[other]
        if ticket and (ticket.resident or ticket.error):
            break
        bench.wait(1)
    assert ticket.resident or wanted == "refused" or "beside the pinned" in str(ticket.error)
