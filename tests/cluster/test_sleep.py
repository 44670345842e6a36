"""An evicted vLLM or SGLang sleeps, and wakes in place of starting again."""

import os
import signal

import pytest

from hostler_common.sizes import GB
from tests.cluster.test_memory import sized
from tests.support.driver import NOT_SUPPORTED, card, process
from tests.support.processes import is_alive, spawned, until
from tests.support.router import content


def start(fleet, engine="vllm", driver=None, **settings):
    model = {"engine": engine, "weights": "Qwen/Qwen3-8B", "gpus": 1, "sleep": True, **settings}
    model["env"] = {"PATH": f"{fleet.home / 'solo'}:${{PATH}}"}
    on_gpu = {"env": driver.env, "launch": spawned, "backend": {"gpus": [0]}} if driver else {}
    router = fleet.standalone({"V.model.yaml": model, "B": {}, "huge": sized(23)}, **on_gpu)
    (router.folder / engine).symlink_to(router.fake("server"))
    return router


def weights_of(fleet, size):
    (folder := fleet.home / "qwen").mkdir()
    with (folder / "model.safetensors").open("wb") as weights:
        weights.truncate(size)
    return str(folder)


def ask(router, models):
    for model in models:
        content(router.chat(model))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_it_sleeps_through_swaps_and_ends_with_an_unload(fleet, engine):
    router = start(fleet, engine)
    ask(router, "VBVB")
    assert not router.row(local_id="V", state="sleeping")["loaded"]
    assert fleet.loads() == ["V", "B", "B"] and len(fleet.events("wake")) == 1
    router.admin("unload", model="V").raise_for_status()
    assert not is_alive(fleet.wait_for("start")["pid"])


@pytest.mark.parametrize("fault", ["cannot_sleep", "cannot_wake", "killed"])
def test_after_a_fault_it_starts_again_and_no_request_fails(fleet, fault):
    router = start(fleet)
    router.behave(sleep_fault=fault)
    ask(router, "VB")
    if fault == "killed":
        os.kill(fleet.wait_for("start")["pid"], signal.SIGKILL)
    ask(router, "V")
    assert fleet.loads() == ["V", "B", "V"] and not is_alive(fleet.wait_for("start")["pid"])


def test_a_ttl_ends_a_sleeper_and_so_does_an_edit_or_the_nodes_stop(fleet):
    router = start(fleet, ttl="1s")
    ask(router, "VB")
    until(lambda: not is_alive(fleet.wait_for("start")["pid"]))
    for change in (lambda: (router.models / "V.model.yaml").unlink(), router.stop):
        model = {"engine": "vllm", "weights": "Qwen/Qwen3-8B", "gpus": 1, "sleep": True}
        router.write_model("V.model.yaml", model | {"env": {"PATH": f"{router.folder}:${{PATH}}"}})
        until(lambda: router.chat("V").is_success)
        ask(router, "B")
        change()
        until(lambda: not is_alive(fleet.events("start", model="V")[-1]["pid"]))


def test_it_stops_if_the_host_lacks_the_ram(fleet):
    router = start(fleet, weights=weights_of(fleet, 2**42))
    ask(router, "VB")
    assert not fleet.events("sleep") and "the host lacks 4096.0 GB of RAM" in router.log


@pytest.mark.parametrize("names_processes", [True, False], ids=["on the host", "in a container"])
def test_what_it_keeps_on_a_gpu_stays_reserved_until_another_model_needs_that(fleet, driver, names_processes):
    driver.report(card())
    router = start(fleet, driver=driver, weights=weights_of(fleet, 1000))
    router.behave(load_gate="loaded", sleep_gate="asleep")
    reply, started = fleet.later(router.chat, "V"), fleet.wait_for("start")

    def use(gigabytes):
        driver.report(card(used=gigabytes), process(0, started["pid"] if names_processes else 1, gigabytes))

    use(22)
    fleet.open("loaded")
    assert content(reply.result()) and "--enable-sleep-mode" in started["argv"]
    reply = fleet.later(router.chat, "B")
    fleet.wait_for("sleep")
    use(2)
    fleet.open("asleep")
    content(reply.result())
    until(lambda: [each["reserved"] for each in router.devices()[0]["models"]] == [2 * GB, 22 * GB])
    reply = fleet.later(router.chat, "huge")
    until(lambda: not is_alive(started["pid"]))
    driver.report(card())
    assert content(reply.result())


def test_it_never_sleeps_on_unified_memory(fleet, driver):
    driver.report(card(memory_status=NOT_SUPPORTED))
    router = start(fleet, driver=driver)
    ask(router, "VB")
    until(lambda: "its GPU's memory is the host's RAM" in router.log)
    assert not fleet.events("sleep")


def test_another_engine_refuses_the_key(fleet):
    router = fleet.standalone({"L.model.yaml": {"weights": str(fleet.home / "weights.gguf"), "sleep": True}})
    assert "is only for engine: vllm or sglang" in router.row(local_id="L")["error"]
