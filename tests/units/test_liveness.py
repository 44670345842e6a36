"""When an MCP server counts as hung."""

from hostler_common.config.settings import Limits
from hostler_node.system.silence import TICK_SECONDS
from hostler_node.tools.client.liveness import Health, Liveness


def after(liveness, seconds):
    return [liveness.tick() for _ in range(int(seconds / TICK_SECONDS))][-1]


def test_an_idle_server_is_never_probed():
    liveness = Liveness(Limits())
    liveness.answered(liveness.sending())
    assert after(liveness, 3600) is Health.FINE


def test_a_server_is_probed_then_reported_then_given_up():
    liveness = Liveness(Limits())
    liveness.sending()
    assert [after(liveness, seconds) for seconds in (2, 4, 1, 52, 1)] == [
        *(Health.FINE, Health.QUIET, Health.SILENT, Health.SILENT, Health.HUNG)
    ]


def test_only_a_call_from_before_the_probe_puts_off_the_restart():
    liveness = Liveness(Limits())
    liveness.awaited_calls.add(early := liveness.sending())
    assert after(liveness, 170) is Health.SILENT
    liveness.awaited_calls.add(liveness.sending())
    liveness.awaited_calls.remove(early)
    assert liveness.tick() is Health.HUNG


def test_an_answer_frees_the_room_of_all_earlier_calls():
    limits = Limits()
    liveness = Liveness(limits)
    positions = [liveness.sending(limits.control_bytes, owner) for owner in "aaab"]
    assert not liveness.has_room_for(1)
    liveness.answered(positions[2])
    assert liveness.has_room_for(3 * limits.control_bytes, "a")


def test_one_owners_unread_calls_leave_room_for_anothers():
    limits = Limits()
    liveness = Liveness(limits)
    while liveness.has_room_for(1000, "greedy"):
        liveness.sending(1000, "greedy")
    assert liveness.has_room_for(limits.control_bytes - 1024, "ann")
