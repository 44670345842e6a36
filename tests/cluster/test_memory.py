"""Measuring devices, and placing models on them by memory."""

import json
import os
import time

import pytest

from hostler_common.sizes import GB
from tests.support.driver import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, card, process
from tests.support.processes import hostler, is_alive, spawned, until
from tests.support.router import content

TWO_CARDS = {"gpus": [0, 1], "gpu_memory": ["24GB", "16GB"]}


def sized(gigabytes, **settings):
    return {"router_gpus": "auto", "router_memory": f"{gigabytes}GB", **settings}


def flag(start, name):
    return start["argv"][start["argv"].index(name) + 1] if name in start["argv"] else None


def test_readings_show_everywhere_and_a_lost_card_takes_no_model(fleet, driver):
    cards = [
        card("Foreign"),
        card("A", used=4, busy=30),
        card("B", busy_status=NOT_SUPPORTED),
        card("Spark", memory_status=NOT_SUPPORTED),
        card("Sliced", memory_status=NO_PERMISSION),
    ]
    driver.report(*cards, process(1, 1, None))
    env = {**driver.env, "CUDA_VISIBLE_DEVICES": "GPU-c0de1,MIG-2,3,4"}
    master = fleet.master()
    fleet.node("a", {"M": sized(19), "N": sized(19)}, env=env, launch=spawned, backend={"gpus": [1, 3, 4, 5]})
    a, spark, sliced, foreign = master.devices()
    assert list(a.values()) == [1, "A", 24 * GB, 4 * GB, 0, [], 30, None]
    assert (
        spark["total"] and spark["total"] != 24 * GB and (sliced["name"], sliced["total"]) == ("Sliced", None)
    )
    assert "outside the node's CUDA_VISIBLE_DEVICES" in foreign["error"]
    assert master.metric("gpu_memory_others_bytes", gpu="1") == 4 * GB
    assert master.metric("gpu_utilization_ratio", gpu="1") == 0.3
    cards[1] = cards[3] = card(status=GPU_IS_LOST)
    driver.report(*cards)
    until(lambda: master.metric("gpu_up") == 1)
    content(master.chat("M"))
    assert fleet.wait_for("start")["env"]["CUDA_VISIBLE_DEVICES"] == "4"
    status = hostler("status", "--config", master.config).stdout
    assert "a: GPU 1: the driver cannot reach it (GPU is lost)" in status and "19.0 GB" in status


@pytest.mark.parametrize("names_processes", [True, False], ids=["on the host", "in a container"])
def test_a_peak_is_remembered_and_the_next_load_waits_for_its_memory(fleet, driver, names_processes):
    driver.report(card(used=2, busy_status=NOT_SUPPORTED))
    models = {"M": {"router_gpus": "auto"}, "N": sized(12)}
    router = fleet.standalone(models, env=driver.env, launch=spawned, backend={"gpus": [0]})
    assert (
        router.row(public_id="M")["memory_source"] == "estimated"
        and router.devices()[0]["utilization"] is None
    )
    router.behave(load_gate="loaded")
    reply, pid = fleet.later(router.chat, "M"), fleet.wait_for("start")["pid"]
    driver.report(card(used=14), process(0, pid if names_processes else 1, 12))
    fleet.open("loaded")
    content(reply.result())
    router.row(public_id="M", memory_source="measured", memory=12 * GB * 21 // 20)
    reply = fleet.later(router.chat, "N")
    until(lambda: not is_alive(pid))
    driver.report(card(used=14, busy=77))  # the process is gone, and its memory is not
    until(lambda: router.devices()[0]["utilization"] == 77)
    assert fleet.loads() == ["M"] and router.devices()[0]["used_by_others"] == 2 * GB
    driver.report(card(used=2))
    content(reply.result())
    assert "has not come back" not in router.log
    if names_processes:
        router.stop()
        assert router.start().row(public_id="M")["memory_source"] == "measured"
        router.write_model("M", {"router_gpus": "auto", "contextsize": 512})
        router.row(public_id="M", memory_source="estimated")


def test_models_are_packed_split_and_spilled_and_any_other_is_refused(fleet):
    command = {"engine": "command", "command": fleet.server_command("--port", "{port}"), "memory": "50GB"}
    models = {
        "A": sized(6),
        "half": {"router_gpus": 0.5},
        "split": sized(30),
        "huge": sized(50, gpulayers=99, router_extra_args=["-ngl", "99"]),
    }
    router = fleet.standalone({**models, "other.model.yaml": command}, backend=TWO_CARDS)
    for name in ("A", "half"):
        content(router.chat(name))
    refusal = router.chat("other")
    assert (
        refusal.status_code == 503 and "needs 50.0 GB" in refusal.text and "give it 32.0 GB" in refusal.text
    )
    assert [row["gpus"] for row in router.rows(loaded=True)] == [[1], [1]]
    assert [device["reserved"] for device in router.devices()] == [0, 14 * GB]
    for name in ("split", "huge"):
        content(router.chat(name))
    _, half, split, huge = fleet.events("start")
    assert (flag(split, "--tensor-split"), flag(split, "--fit"), flag(half, "--fit")) == (
        "0.75,0.25",
        "off",
        None,
    )
    assert (flag(huge, "--n-gpu-layers"), flag(huge, "--fit"), huge["env"]["CUDA_VISIBLE_DEVICES"]) == (
        "-1",
        None,
        "0,1",
    )
    assert huge["argv"][-2:] == ["--gpu-layers", "-1"]
    assert [row["public_id"] for row in router.rows(spills_to_ram=True, loaded=True)] == ["huge"]


def test_a_load_that_runs_out_of_memory_is_tried_once_more_with_more_room(fleet):
    models = {"idle": sized(10), "M": sized(4), "hopeless": sized(1)}
    router = fleet.standalone(models, backend={"gpu_memory": "24GB"})
    router.behave(out_of_memory={"M": 1, "hopeless": 9})
    for name in ("idle", "M"):
        content(router.chat(name))
    assert fleet.loads() == ["idle", "M", "M"] and router.row(public_id="idle")["evictions"] == 1
    assert router.row(public_id="M")["memory_source"] == "raised"
    reply = router.chat("hopeless")
    assert reply.status_code == 502 and "out of memory" in reply.text and fleet.loads().count("hopeless") == 2
    router.row(public_id="hopeless", memory=GB)


def test_the_master_prefers_a_node_that_need_neither_evict_nor_spill(fleet):
    master, models = fleet.master(), {"A": sized(20), "B": sized(20), "C": sized(20)}
    for name, size in {"a": "8GB", "b": "24GB", "c": "24GB"}.items():
        fleet.node(name, models, backend={"gpu_memory": size})
    assert [content(master.chat(name)) for name in "ABC"] == ["b", "c", "b"]


def test_a_vulkan_build_is_given_each_cards_index_in_vulkans_own_list(fleet):
    (fleet.home / "devices.json").write_text(json.dumps([["llvmpipe", 64000], ["Arc", 8192], ["Arc", 16384]]))
    router = fleet.standalone({"M": sized(10)}, backend={"gpus": [0, 1]})
    assert [(each["total"], each["used_by_others"]) for each in router.devices()] == [
        (8 * GB, GB),
        (16 * GB, GB),
    ]
    content(router.chat("M"))
    assert fleet.wait_for("start")["env"]["GGML_VK_VISIBLE_DEVICES"] == "2"


def test_no_backend_sees_a_card_outside_those_that_the_node_inherited(fleet):
    kobold = {"backend_mode": "kobold", "usecuda": ["normal", "0", "mmq"]}
    env = {"CUDA_VISIBLE_DEVICES": "2,3"}
    listing = fleet.router(
        "listing", "standalone", {"L": {}, "K": kobold}, env, backend={"gpus": [0, 1]}
    ).start()
    whole = fleet.standalone({"K": kobold}, env=env)
    for router, name in ((listing, "L"), (listing, "K"), (whole, "K")):
        content(router.chat(name))
    assert [start["env"]["CUDA_VISIBLE_DEVICES"] for start in fleet.events("start")] == ["2", "3", "2"]
    assert whole.devices()[0]["name"] == "host RAM"


@pytest.mark.parametrize(("seconds_later", "source"), [(60, "measured"), (-60, "estimated")])
def test_a_peak_that_release_0_2_saved_holds_unless_the_model_was_edited_since(fleet, seconds_later, source):
    router = fleet.router("solo", "standalone", {"M": {"router_gpus": "auto"}})
    (state := router.folder / "router-store/node-solo").mkdir(parents=True)
    (file := state / "memory.json").write_text(json.dumps({"M": ["5d41402abc4b2a76b9719d911017c592", GB]}))
    os.utime(file, (time.time() + seconds_later,) * 2)
    assert router.start().row(public_id="M")["memory_source"] == source
