"""How the scheduler shares slots, queues and swaps among keys."""

from hostler_common.errors import QueueFull
from hostler_node.scheduling.queues import MAX_PASSED_OVER
from tests.support.scheduler import Bench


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
