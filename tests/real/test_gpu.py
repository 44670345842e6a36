"""That a backend's GPU memory is really given back. The backend is the fake, and holds real memory."""

import signal
import subprocess

import pytest

from tests.support.processes import suspend, until
from tests.support.router import content

pytestmark = pytest.mark.gpu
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
