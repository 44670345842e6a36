"""How the scheduler counts, wakes and stops sleeping models."""

from hostler_common.sizes import GB
from hostler_node.scheduling.residents import State
from tests.support.scheduler import Bench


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
