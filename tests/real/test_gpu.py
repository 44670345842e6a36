"""Real engines on this host's first GPU: its readings, the estimate, placement, a swap and inference.

Those of llama-server also run in RAM among the `engines`, to keep them working where there is no GPU.
"""

import os
import shutil
from pathlib import Path

import pytest

from hostler_common.sizes import GB, MB
from tests.support.processes import until
from tests.support.router import content

pytestmark = pytest.mark.timeout(1800)  # The first run downloads the weights, and vLLM compiles.

PROGRAMS = {"llama.cpp": ("LLAMA_SERVER", "llama-server"), "vllm": ("VLLM", "vllm")}
FROM_THE_HUB = {
    "llama.cpp": "hf:HuggingFaceTB/SmolLM2-360M-Instruct-GGUF:Q8_0",
    "vllm": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
}
CAPITAL = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("llama.cpp", True), marks=pytest.mark.gpu, id="llama.cpp"),
        pytest.param(("vllm", True), marks=pytest.mark.gpu, id="vllm"),
        pytest.param(("llama.cpp", False), marks=pytest.mark.engines, id="llama.cpp in RAM"),
    ],
)
def setup(request):
    """The engine's program, whether it has a GPU, and the settings of a small model on it."""
    engine, on_gpu = request.param
    variable, name = PROGRAMS[engine]
    if not (program := os.environ.get(f"HOSTLER_TEST_{variable}") or shutil.which(name)):
        pytest.skip(f"put a {name} that was built for this GPU on PATH, or set HOSTLER_TEST_{variable}")
    gguf = os.environ.get("HOSTLER_TEST_MODEL")
    weights = (
        str(Path(gguf).with_suffix("" if engine == "vllm" else ".gguf")) if gguf else FROM_THE_HUB[engine]
    )
    env = {"PATH": f"{Path(program).parent}{os.pathsep}${{PATH}}"}
    model = {"engine": engine, "weights": weights, "context": 8192, "env": env}
    return program, on_gpu, model if on_gpu else model | {"args": "-t 1"}


@pytest.fixture
def router(fleet, setup, tmp_path_factory):
    program, on_gpu, model = setup
    llama = program if model["engine"] == "llama.cpp" else "/nonexistent"
    router = fleet.router("solo", "standalone", llama={"binary_path": llama}, limits={"load_timeout": 900})
    router.http.timeout = 900
    downloads = tmp_path_factory.getbasetemp() / "downloads"
    router.start(backend={"gpus": [0] if on_gpu else []}, models={"cache_dir": str(downloads)})
    assert device(router)["total"], "no GPU was found; `hostler check` shows what this host has"
    return router


@pytest.fixture
def add(router, setup):
    def add(name, **settings):
        router.write_model(f"{name}.model.yaml", setup[2] | settings)
        return until(lambda: router.rows(public_id=name, available=True), 600)[0]

    return add


def device(router):
    return router.devices()[0]


def used_by(router, name):
    def used():
        return sum(each["used"] or 0 for each in device(router)["models"] if each["local_id"] == name)

    return until(used, 90)  # Without a vendor's library, a GPU is read only once a minute.


def test_the_device_has_a_name_and_a_believable_size(router):
    found = device(router)
    assert found["name"] and not found["error"]
    assert GB <= found["total"] <= 2000 * GB and 0 <= found["used_by_others"] < found["total"]


def test_a_model_answers_from_the_device_and_takes_about_what_was_estimated(router, add):
    row = add("M")
    assert row["memory_source"] == "estimated" and "Paris" in content(
        router.chat("M", max_tokens=16, **CAPITAL)
    )
    used = used_by(router, "M")
    print(f"estimated {row['memory'] // MB} MB, and measured {used // MB} MB, on {device(router)['name']}")
    assert used > row["size"], "the weights are not on the device; is this a build for the CPU?"
    assert 0.5 * row["memory"] <= used <= 1.1 * row["memory"] + 200 * MB


def test_two_models_that_fit_are_packed_and_one_that_takes_it_all_swaps_them_out(router, add):
    room = device(router)["total"] - device(router)["used_by_others"]
    for name in "AB":
        add(name)
        content(router.chat(name, max_tokens=1))
    assert len(router.rows(loaded=True)) == 2 and used_by(router, "A") and used_by(router, "B")
    add("large", gpus=1)
    assert "Paris" in content(router.chat("large", max_tokens=16, **CAPITAL))
    assert [row["public_id"] for row in router.rows(loaded=True)] == ["large"]
    router.admin("unload", model="large").raise_for_status()
    until(
        lambda: (now := device(router))["total"] - now["used_by_others"] > room - GB and not now["models"], 90
    )


@pytest.mark.gpu
@pytest.mark.parametrize("setup", [("vllm", True)], ids=["vllm"], indirect=True)
def test_an_evicted_vllm_sleeps_gives_its_memory_back_and_answers_as_before(router, add):
    for name in "AB":
        add(name, gpus=1, sleep=True)
    replies = [content(router.chat(name, max_tokens=16, **CAPITAL)) for name in "ABABAB"]
    assert "Paris" in replies[0] and replies == replies[:2] * 3
    assert router.row(local_id="A", state="sleeping") and [row["loads"] for row in router.rows()] == [1, 1]
    until(lambda: used_by(router, "A") < device(router)["total"] / 8 < used_by(router, "B"))
    print(f"asleep it holds {used_by(router, 'A') // MB} MB of {device(router)['name']}")
