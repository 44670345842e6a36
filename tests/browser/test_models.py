import os
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import BUSY, DESKTOP, HTML, PHONE
from tests.cluster import test_sleep
from tests.support.processes import is_alive, suspend, until

pytestmark = pytest.mark.browser

ON_CPU = {"router_gpus": 0}


def test_focus_stays_and_no_click_is_lost_under_traffic(busy_cluster, visit):
    names = [f"m{number}" for number in range(45)]
    master, node = busy_cluster(dict.fromkeys(names, ON_CPU))
    page = visit(master.url, view="Models")
    page.button(BUSY).focus()
    for name in names:
        page.tab_to(f"Disable {name}")
        if name in ("m0", "m20", "m44"):
            node.write_model(f"a-before-{name}")
            expect(page.row(f"a-before-{name}")).to_be_attached()
        assert page.focused() == f"Disable {name}"
    for name in (BUSY, "m30"):
        page.button(f"Disable {name}").hover()
        page.page.mouse.down()
        page.await_updates()
        page.page.mouse.up()
        expect(page.state(name)).to_have_text("disabled")
    assert page.focused() == "Enable m30"
    page.page.keyboard.press("Enter")
    expect(page.state("m30")).to_have_text("stopped")
    (node.models / "m30.kcpps").unlink()
    expect(page.row("m30")).to_have_count(0)
    page.page.keyboard.press("Tab")
    assert page.focused() == "m31"


def test_seven_slow_loads_leave_the_page_live(fleet, busy_cluster, visit):
    names = [f"slow{number}" for number in range(7)]
    master, node = busy_cluster(dict.fromkeys(names, ON_CPU))
    node.behave(load_gate="loaded")
    page = visit(master.url, view="Models")
    for name in names:
        page.button(f"Load {name}").click()
    for name in names:
        expect(page.state(name)).to_have_text("loading")
    node.write_model("new")
    expect(page.row("new")).to_be_visible()
    fleet.open("loaded")
    expect(page.view.locator("td.state").filter(has_text="ready")).to_have_count(8)
    page.button("Unload slow0").click()
    expect(page.state("slow0")).to_have_text("stopped")
    expect(page.notices).to_have_count(0)


def test_a_sleeping_model_can_be_unloaded(fleet, visit):
    router = test_sleep.start(fleet)
    test_sleep.ask(router, "VB")
    page = visit(router.url, view="Models")
    expect(page.state("V")).to_have_text("sleeping")
    page.button("Unload V").click()
    expect(page.state("V")).to_have_text("stopped")
    assert not is_alive(fleet.wait_for("start")["pid"])


def test_a_failure_is_shown_until_its_cause_is_gone_or_it_is_dismissed(fleet, busy_cluster, visit):
    whole = {"router_gpus": 1}
    master, node = busy_cluster(
        {"M": ON_CPU, "late": ON_CPU, "pinned": {**whole, "router_pinned": True}, "large": whole}
    )
    page = visit(master.url, view="Models")
    node.behave(fail_start=True)
    page.button("Load M").click()
    expect(page.row("M")).to_contain_text("failed to load")
    node.behave()
    node.write_model("M", {**ON_CPU, "contextsize": 512})
    expect(page.page.locator("body")).not_to_contain_text("failed to load")

    node.behave(load_gate="never")
    with page.page.expect_response("**/load") as answer:
        page.button("Load late").click()
    assert answer.value.status == 202
    os.kill(fleet.wait_for("start", model="late")["pid"], signal.SIGKILL)
    expect(page.notices).to_contain_text("Could not load late")
    node.behave()
    node.write_model("late", {**ON_CPU, "contextsize": 512})
    expect(page.notices).to_have_count(0)

    master.admin("load", model="pinned").raise_for_status()
    page.button("Load large").click()
    expect(page.notices).to_contain_text("cannot fit beside the pinned")
    page.button("Dismiss").click()
    expect(page.notices).to_have_count(0)

    # The page has not heard yet that the node is gone.
    page.page.route("**/changes*", lambda route: route.abort())
    node.stop(signal.SIGKILL)
    master.row(local_id="M", state="down")
    page.button("Load M").click()
    expect(page.notices).to_contain_text("Could not load M")
    page.page.unroute("**/changes*")
    expect(page.state("M")).to_have_text("down")
    expect(page.notices).to_have_count(1)
    node.start()
    expect(page.notices).to_have_count(0)


def test_a_frozen_master_is_reported_wherever_the_page_is_scrolled(busy_cluster, visit):
    master, _ = busy_cluster({f"m{number}": ON_CPU for number in range(45)})
    page = visit(master.url, view="Models")
    page.row("m44").scroll_into_view_if_needed()
    suspend(master.process.pid)
    try:
        expect(page.warning).to_contain_text("The master does not answer", timeout=10_000)
        expect(page.warning).to_be_in_viewport()
        expect(page.page.get_by_role("navigation")).not_to_be_in_viewport()
    finally:
        master.send_signal(signal.SIGCONT)
    expect(page.warning).to_be_hidden()


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_long_names_are_shown_whole(busy_cluster, visit, size):
    names = [f"Meta-Llama-3.1-70B-Instruct-abliterated-{'imatrix' * 12}-{quant}" for quant in ("Q4", "Q8")]
    master, _ = busy_cluster(dict.fromkeys(names, ON_CPU))
    page = visit(master.url, view="Models", size=size)
    for name in names:
        box = page.button(name).bounding_box()
        assert box["width"] > 280 and box["x"] + box["width"] <= size["width"]
        assert page.button(name).evaluate("node => node.scrollWidth <= node.clientWidth")
    page.go("Playground")
    page.field("Model").select_option(names[1])
    expect(page.view.locator("p").filter(has_text=names[1])).to_be_in_viewport(ratio=1)
    assert page.overflow() <= 0


def test_a_model_is_added_from_the_hub_and_shows_its_download_and_its_log(fleet, hub, traffic, visit):
    hub.publish("acme/Pony-GGUF", {"pony-Q4_K_M.gguf": b"GGUF" + b"x" * 2**21})
    master = fleet.master(env=hub.env)
    page = visit(master.url, view="Models")

    def add(weights, name=""):
        if not page.field("Weights on the hub").is_visible():
            page.button("Add a model").click()
        page.field("Weights on the hub").fill(weights)
        page.field("Name").fill(name)
        page.button("Add").click()

    add("hf:acme/missing")
    expect(page.view.get_by_role("alert")).to_contain_text("acme/missing")
    add("https://huggingface.co/acme/Pony-GGUF")
    expect(page.state("pony")).to_have_text("not placed")
    add("acme/Pony-GGUF:Q4_K_M")
    expect(page.view.get_by_role("alert")).to_contain_text("There is a model named pony")

    second_half = hub.hold()
    router = fleet.router("a", "node", {BUSY: ON_CPU}, env=hub.env)
    router.start(models={"from_master": "hub"})
    traffic(master)
    expect(page.row("pony")).to_contain_text(re.compile(r"\d [KM]B of 2 MB"))
    second_half.set()
    expect(page.state("pony")).to_have_text("stopped")
    page.button("pony").click()
    page.button("Load pony on a").click()
    expect(page.state("pony")).to_have_text("ready")
    page.button("Log of pony on a").click()
    for line in (HTML, "a later line"):
        master.chat("pony", {"log": line}, "done").raise_for_status()
        expect(page.view.get_by_role("log")).to_contain_text(line)
    page.button("Remove pony").click()
    page.button("Remove").click()
    expect(page.row("pony")).to_have_count(0)


def test_two_thousand_models_are_paged_and_filtered(fleet, visit):
    master = fleet.master()
    simulation = [
        sys.executable,
        "-m",
        "benchmarks.simulated_nodes",
        master.settings["cluster"]["bind"],
        "200",
    ]
    fleet.helper(simulation, stderr=subprocess.DEVNULL)
    until(lambda: len(master.nodes(state="up")) == 200, 60)
    page = visit(master.url)
    expect(page.view).to_contain_text("200 of 200 nodes up")
    page.field("Filter nodes").fill("NODE-199")
    expect(page.view.get_by_role("article")).to_have_count(1)
    page.go("Models")
    expect(page.view).to_contain_text("1–100 of 2,010")
    page.button("Next").click()
    expect(page.view.locator("td.name").first).to_have_text("own-10-0")
    page.field("Filter models").fill("shared-3")
    expect(page.view.locator("tbody")).to_have_count(1)
    expect(page.row("shared-3")).to_contain_text("200 of 200")
    page.button("shared-3").click()
    expect(page.view.locator(".replicas > *")).to_have_count(20)
    page.field("Show").select_option("With errors")
    expect(page.view).to_contain_text("No model matches")
