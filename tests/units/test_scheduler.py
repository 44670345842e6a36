"""Which model the scheduler loads or evicts, and when."""

from itertools import groupby, pairwise

from hostler_common.errors import BackendFailed, DeadlineExceeded, QueueFull
from hostler_common.sizes import MB
from hostler_node.scheduling.residents import Needs, State
from tests.support.scheduler import Bench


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


def test_a_request_that_may_not_evict_is_refused_unless_another_wants_the_same_swap():
    bench = Bench()
    bench.serve(bench.ask("A", may_evict=False))
    assert "without evicting" in str(bench.ask("B", may_evict=False).error) and not bench.stopped
    bench.serve(bench.ask("B"), bench.ask("B", may_evict=False))
    assert bench.started == ["A", "B"]
