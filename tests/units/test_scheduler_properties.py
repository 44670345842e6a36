"""What holds for the scheduler after any sequence of events."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from hostler_common.errors import BackendFailed
from hostler_common.sizes import GB
from hostler_node.scheduling.residents import WHOLE_GPU, State
from tests.support.scheduler import Bench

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
