"""That a backend's GPU memory is measured, and really given back. The fake backend holds real memory."""

import shutil
import signal
import subprocess

import pytest

from hostler_common.sizes import GB, MB
from tests.support.processes import suspend, until
from tests.support.router import content

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU"),
]
HELD_MB = 1024


def used_mb():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


@pytest.fixture
def loaded(fleet):
    """A master, a node, and how many times over the GPU now holds what one model takes."""
    idle = used_mb()
    master, node = fleet.cluster({"A": {}, "B": {}}, backend={"gpus": [0]}, limits={"hang_timeout": 8})
    node.behave(gpu_mb=HELD_MB)
    content(master.chat("A"))
    one_model = used_mb() - idle
    assert one_model > 2 * HELD_MB
    return master, node, lambda: round((used_mb() - idle) / one_model, 1)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_killing_a_node_frees_its_gpu_within_seconds(fleet, loaded, is_frozen):
    _, node, models_held = loaded
    if is_frozen:
        suspend(fleet.wait_for("start")["pid"])
    node.stop(signal.SIGKILL)
    until(lambda: models_held() == 0, 5)


def test_a_swap_and_an_unload_end_only_once_the_memory_is_free(fleet, loaded):
    master, _, models_held = loaded
    content(master.chat("B"))
    assert models_held() == 1
    master.admin("unload", model="B").raise_for_status()
    assert models_held() == 0


def test_a_frozen_backend_is_replaced_and_leaves_no_memory_behind(fleet, loaded):
    master, _, models_held = loaded
    suspend(fleet.wait_for("start")["pid"])
    assert "stopped answering" in master.chat("A").text
    fleet.wait_for("start", 2, seconds=40)
    assert content(master.chat("A")) == "a" and models_held() == 1


def test_the_dashboards_feed_has_each_models_part_of_the_gpu(fleet):
    sized = {"router_gpus": "auto", "router_memory": "8GB"}
    master, node = fleet.cluster({"A": sized, "B": sized}, backend={"gpus": [0]})
    expected = {}
    for name, megabytes in (("A", HELD_MB), ("B", 2 * HELD_MB)):
        before = used_mb()
        node.behave(gpu_mb=megabytes)
        content(master.chat(name))
        expected[name] = pytest.approx((used_mb() - before) * MB, rel=0.05)

    def tables():
        return master.get("/router/v1/dashboard/changes").json()["tables"]

    def device():
        return tables()["nodes"]["a"]["devices"][0]

    until(lambda: {model["local_id"]: model["used"] for model in device()["models"]} == expected)
    assert device()["reserved"] == 16 * GB < device()["total"]
    assert 0 <= tables()["loads"]["a"]["utilization"][0] <= 100
