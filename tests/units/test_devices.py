"""Which cards a backend is shown, and whose memory is on them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler_common.sizes import GB, MB
from hostler_node.devices.amd import Amd
from hostler_node.devices.attribution import Attribution, DeviceUser
from hostler_node.devices.reading import Reading
from hostler_node.devices.visibility import CUDA, HIP, ONEAPI, ROCR, VULKAN, Visibility
from hostler_node.engines.gguf.renumbering import renumbered
from tests.units.test_kcpps import parse

UUIDS = [f"GPU-{letter * 8}" for letter in "abcd"]


@pytest.mark.parametrize(
    ("inherited", "gpus", "given_gpus", "wanted"),
    [
        ({}, [0, 1], [1], {CUDA: "1", HIP: "1", VULKAN: "1", ONEAPI: "level_zero:1"}),
        ({CUDA: "2,3"}, [0, 1], [0], {CUDA: "2", HIP: "2"}),
        ({CUDA: "2, 3"}, [2, 3], [3], {CUDA: "3"}),
        ({CUDA: "3,1"}, [1, 3], [1], {CUDA: "1"}),
        ({CUDA: "GPU-cc,GPU-dd"}, [2, 3], [3], {CUDA: "GPU-dd"}),
        ({CUDA: "MIG-x,MIG-y"}, [0, 1], [1], {CUDA: "MIG-y", VULKAN: ""}),
        ({CUDA: ""}, [0], [0], {CUDA: "", HIP: ""}),
        ({CUDA: "-1"}, [0], [0], {CUDA: ""}),
        ({HIP: "4,5"}, [0, 1], [0, 1], {CUDA: "4,5", HIP: "4,5"}),
        ({ROCR: "2,3"}, [2, 3], [3], {CUDA: "1", HIP: "1"}),
        ({VULKAN: "1,2"}, [0], [0], {VULKAN: "1"}),
        ({ONEAPI: "opencl:2;opencl:3"}, [0, 1], [1], {ONEAPI: "opencl:3"}),
        ({ONEAPI: "level_zero:gpu;!level_zero:0"}, [1], [1], {ONEAPI: "level_zero:1;!level_zero:0"}),
    ],
)
def test_the_variables_that_show_a_backend_its_cards(inherited, gpus, given_gpus, wanted):
    assert wanted.items() <= Visibility(gpus, inherited, uuids=UUIDS).environment(given_gpus).items()


def test_a_variable_that_hides_another_vendors_cards_hides_none_of_ours():
    assert Visibility([1], {HIP: ""}, variables=[CUDA]).environment([1])[CUDA] == "1"


indexes = st.lists(st.integers(0, 5), min_size=1, unique=True)


@given(st.sampled_from([CUDA, HIP, VULKAN]), indexes, indexes)
def test_no_card_outside_the_inherited_set_is_shown_and_none_twice(variable, inherited, gpus):
    visibility = Visibility(gpus, {variable: ",".join(map(str, inherited))})
    shown = [int(card) for gpu in gpus if (card := visibility.environment([gpu])[variable])]
    assert set(shown) <= set(inherited) and len(set(shown)) == len(shown)


@pytest.mark.parametrize(
    ("settings", "devices", "wanted"),
    [
        ({"overridetensors": "a=CUDA1,b=CPU,c=CUDA_Host"}, [3], "a=CUDA0,b=CPU,c=CUDA_Host"),
        ({"overridetensors": "a=CUDA1"}, [4, 5], "a=CUDA1"),
        ({"overridetensors": "a=ROCm3"}, [2, 3], "a=ROCm1"),
        ({"overridetensors": "a=SYCL7", "device": "SYCL6,SYCL7"}, [0, 1], "a=SYCL1"),
        (
            {"router_extra_args": ["-ot", "a=CUDA2", "--tags", "CUDA2"]},
            [0],
            ["-ot", "a=CUDA0", "--tags", "CUDA2"],
        ),
        ({"router_extra_args": ["--usecuda", "1", "mmq", "-t", "2"]}, [0], ["--usecuda", "mmq", "-t", "2"]),
        ({"usecuda": ["normal", "0", "mmq"]}, [5], ["normal", "mmq"]),
    ],
)
def test_device_numbers_in_a_models_settings_follow_its_devices(settings, devices, wanted):
    assert renumbered(parse(settings), devices)[next(iter(settings)).removeprefix("router_extra_")] == wanted


@pytest.fixture
def card(tmp_path):
    def card(number, address, vram, gtt, files=(), kfd_node=None):
        """Adds a GPU to a made-up sysfs. Its sizes are in GB."""
        folder = tmp_path / "sys/devices" / address
        sizes = {"mem_info_vram_total": int(vram * GB), "mem_info_gtt_total": gtt * GB}
        written = {folder / name: value for name, value in (sizes | dict(files)).items()}
        if kfd_node is not None:
            nodes, location = tmp_path / "sys/class/kfd/kfd/topology/nodes", int(address[5:7], 16) << 8
            written[nodes / "0/properties"] = "cpu_cores_count 8\nsimd_count 0"
            written[nodes / f"{kfd_node}/properties"] = (
                f"simd_count 64\nlocation_id {location}\ndomain 0\ndrm_render_minor {128 + number}"
            )
        for file, value in written.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{value}\n")
        (tmp_path / f"sys/class/drm/card{number}").mkdir(parents=True)
        (tmp_path / f"sys/class/drm/card{number}/device").symlink_to(folder)

    return card


def gigabytes_offered(root):
    amd = Amd(root)
    return {card: amd.read([card], [])[0].total / GB for card in amd.cards()}


def test_an_amd_card_is_read_with_each_client_counted_once(tmp_path, card):
    card(
        1,
        "0000:03:00.0",
        24,
        128,
        {"mem_info_vram_used": 3 * GB, "gpu_busy_percent": 40, "product_name": "MI210"},
    )
    (descriptors := tmp_path / "proc/7/fdinfo").mkdir(parents=True)
    for number in "34":
        (descriptors / number).write_text(
            "drm-pdev:\t0000:03:00.0\ndrm-client-id:\t9\ndrm-memory-vram:\t2048 KiB\n"
        )
    assert Amd(tmp_path).read(["0"], [7, 8]) == [Reading("MI210", 24 * GB, 3 * GB, 40, {7: 2 * MB})]


@pytest.mark.parametrize(
    ("vram", "gtt", "files", "offered"),
    [
        (8, 124, {}, 132),
        (32, 48, {"hwmon/hwmon3/in1_label": "vddnb"}, 80),
        (96, 16, {"hwmon/hwmon3/in1_label": "vddnb"}, 96),
        (8, 124, {"mem_info_vram_vendor": "samsung"}, 8),
        (4, 64, {"hwmon/hwmon3/freq2_input": 1}, 4),
    ],
)
def test_only_an_integrated_amd_gpu_has_its_gtt(tmp_path, card, vram, gtt, files, offered):
    card(0, "0000:c1:00.0", vram, gtt, files)
    assert gigabytes_offered(tmp_path) == {"0": offered}


def test_an_integrated_amd_gpu_beside_a_card_is_not_offered(tmp_path, card):
    card(0, "0000:03:00.0", 0.5, 64)
    card(1, "0000:c1:00.0", 24, 64)
    assert gigabytes_offered(tmp_path) == {"1": 24} and Amd(tmp_path).read(["0"], [])[0].total == GB // 2


def test_amd_cards_have_rocms_numbers_also_in_a_container(tmp_path, card):
    for number, (address, kfd_node) in enumerate(
        (("0000:03:00.0", 10), ("0000:43:00.0", 2), ("0000:c1:00.0", 3))
    ):
        card(number, address, 16 + number, 8, kfd_node=kfd_node)
    assert gigabytes_offered(tmp_path) == {"0": 17, "1": 18, "2": 16}
    assert Amd(tmp_path).in_pci_order() == ["2", "0", "1"]
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    assert gigabytes_offered(tmp_path) == {"0": 16}


def test_without_process_ids_growth_during_a_load_is_the_models_and_later_growth_is_not():
    attribution = Attribution()

    def see(used, **users):
        attribution.update(
            Reading(used=used), {name: DeviceUser([1], 5, **how) for name, how in users.items()}
        )
        return attribution.others, attribution.held, attribution.guessed

    loading, stopping = {"is_loading": True}, {"is_stopping": True}
    assert see(2) == (2, {}, set())
    assert see(9, A=loading) == (2, {"A": 7}, set())
    assert see(12, A={}) == (5, {"A": 7}, set())
    assert see(18, A={}, B=loading, C=loading) == (5, {"A": 7, "B": 3, "C": 3}, {"B", "C"})
    assert see(18, A=stopping, B={}, C={})[1]["A"] == 7
    assert see(11, A=stopping, B={}, C={})[:2] == (5, {"A": 0, "B": 3, "C": 3})


def test_a_backend_that_gives_memory_back_by_itself_does_not_hide_what_others_use():
    attribution = Attribution()
    for reading in (Reading(used=9, by_process={1: 7}), Reading(used=2)):
        attribution.update(reading, {"A": DeviceUser([1], 7)})
    assert (attribution.others, attribution.held) == (2, {"A": 0})
