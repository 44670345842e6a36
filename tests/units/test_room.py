"""Where a model goes, by memory."""

from hostler_common.sizes import GB
from hostler_node.scheduling.residents import State
from hostler_node.scheduling.room import larger_need, padded_peak
from tests.support.scheduler import Bench


class Host(Bench):
    def __init__(self, *gigabytes):
        super().__init__(range(len(gigabytes)))
        self.scheduler.measured({index: size and size * GB for index, size in enumerate(gigabytes)})

    def want(self, name, gigabytes, **needs):
        return self.ask(name, **{"gpus": 0, "memory": gigabytes * GB, **needs})

    def use(self, **sizes):
        for name, size in sizes.items():
            self.serve(self.want(name, size, can_spill=True))

    def where(self):
        return {name: resident.devices for name, resident in self.scheduler.residents.items()}

    def evicted(self):
        return [name for name, _ in self.stopped]


def test_models_are_packed_on_the_fullest_device_that_has_room():
    host = Host(24, 24, 24)
    host.use(A=10, B=16, C=8, D=14)
    assert host.where() == {"A": [0], "B": [1], "C": [1], "D": [0]}


def test_two_loads_at_once_never_count_the_same_bytes():
    host = Host(24)
    host.want("A", 13), host.want("B", 13)
    assert host.started == ["A"]


def test_no_model_is_evicted_whose_room_is_not_needed():
    host = Host(24)
    host.use(oldest=1, big=14, newest=8, wanted=12)
    assert host.evicted() == ["big"]


def test_a_model_is_split_only_if_no_device_could_hold_it():
    host = Host(24, 24, 24)
    host.use(A=14, B=14, C=14, whole=20)
    assert host.where()["whole"] == [0] and host.evicted() == ["A"]
    host.use(split=34)
    assert host.scheduler.residents["split"].reserved == {1: 24 * GB, 2: 10 * GB} and host.evicted() == [
        "A",
        "B",
    ]


def test_tensor_parallelism_takes_equal_parts_of_a_count_that_divides_the_heads():
    host = Host(24, 24, 24, 24)
    host.serve(host.want("M", 60, attention_heads=32))
    assert host.scheduler.residents["M"].reserved == dict.fromkeys(range(4), 15 * GB)


def test_shares_and_bytes_mix_on_a_card():
    host = Host(24)
    host.serve(host.ask("half", gpus=0.5))
    host.use(A=8, B=4)
    assert not host.stopped
    host.serve(host.ask("quarter", gpus=0.25, pinned=True))
    assert host.evicted() == ["half"]


def test_shares_that_add_up_to_one_fit_whatever_is_measured():
    host = Host(1)
    host.serve(host.ask("A", gpus=0.5))
    host.scheduler.residents["A"].measured = {0: GB}
    host.serve(host.ask("B", gpus=0.5))
    assert not host.stopped


def test_a_model_that_has_outgrown_its_reservation_counts_for_what_it_uses():
    host = Host(24)
    host.use(A=10)
    host.scheduler.residents["A"].measured = {0: 20 * GB}
    host.use(B=10)
    assert host.evicted() == ["A"]


def test_a_model_that_is_too_large_spills_or_is_refused_with_both_figures_and_evicts_nothing():
    host = Host(24, 24)
    host.use(A=4)
    error = host.want("other", 60).error
    assert "needs 60.0 GB" in str(error) and "give it 48.0 GB" in str(error) and not host.stopped
    host.use(llama=60)
    assert host.where() == {"llama": [0, 1]} and host.scheduler.residents["llama"].spills


def test_a_device_that_cannot_be_measured_is_taken_whole_and_last():
    host = Host(None, 24)
    host.use(A=20, B=20, C=20)
    assert host.where() == {"C": [1], "B": [0]}


def test_a_need_is_raised_past_what_was_free_but_never_into_a_refusal():
    def raised(beside, size, **needs):
        host = Host(24)
        host.use(**beside)
        host.want("M", size, **needs)
        [failed] = host.in_state(State.LOADING)
        return round(larger_need(failed, host.scheduler.capacity, host.scheduler.residents.values()) / GB)

    assert (raised({}, 4), raised({"A": 10}, 4), raised({}, 20), raised({}, 20, can_spill=True)) == (
        6,
        14,
        24,
        30,
    )


def test_a_remembered_peak_still_fits_where_it_was_measured():
    host = Host(24)
    host.use(M=20)
    resident = host.scheduler.residents["M"]
    resident.peak = 23 * GB
    assert padded_peak(resident, host.scheduler.capacity) == 23.5 * GB
