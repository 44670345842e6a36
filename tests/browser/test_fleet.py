import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import BUSY, HTML
from tests.support.driver import card, process
from tests.support.processes import spawned, until

pytestmark = pytest.mark.browser


def test_each_gpu_is_a_bar_by_model_and_the_charts_count(fleet, driver, traffic, visit):
    driver.report(card("<b>RTX", used=2, busy=30), card("Idle"))
    sized = {
        name: {"router_gpus": "auto", "router_memory": size} for name, size in ((HTML, "6GB"), (BUSY, "12GB"))
    }
    master = fleet.master()
    fleet.node("a", sized, env=driver.env, launch=spawned, backend={"gpus": [0]})
    page = visit(master.url)
    node = page.card("a")
    expect(node.locator(".device > p, .device .row span")).to_have_text(
        ["GPU 0 · <b>RTX", "2 GB of 24 GB", "30% busy", ""]
    )
    expect(page.view.locator(".chart strong")).to_have_text(["0", "0", "–", "0"])
    master.chat(HTML).raise_for_status()
    traffic(master)
    expect(node.locator(".legend li")).to_have_text([f"{HTML} 6 GB", "busy 12 GB", "other programs 2 GB"])
    bar, segment = (node.locator(each).bounding_box()["width"] for each in (".bar", ".bar span:nth-child(2)"))
    assert segment / bar == pytest.approx(0.5, abs=0.01)
    driver.report(card("<b>RTX", used=2, busy=85), card("Idle"))
    expect(node).to_contain_text("85% busy")
    assert [master.chat("missing").status_code for _ in range(3)] == [404] * 3
    positive = re.compile("[1-9]")
    expect(page.view.locator(".chart strong")).to_have_text([positive, positive, re.compile(r"\d m?s"), "3"])


def test_a_node_that_is_down_across_a_restart_is_shown_as_down(fleet, busy_cluster, visit):
    master, _ = busy_cluster()
    duplicate, empty = fleet.node("duplicate", {BUSY: {"router_gpus": 0}}), fleet.node("empty")
    page = visit(master.url)
    page.button("Drain empty").click()
    expect(page.card("empty")).to_contain_text("drained")
    for router in (duplicate, empty, master):
        router.stop(signal.SIGKILL)
    expect(page.warning).to_be_visible()
    master.start()
    expect(page.warning).to_be_hidden()
    expect(page.view).to_contain_text("1 of 3 nodes up")
    expect(page.view.locator(".node .badge")).to_have_text(["up", "down", "down"])
    page.button("Resume empty").click()
    expect(page.button("Drain empty")).to_be_visible()
    empty.start()
    expect(page.view).to_contain_text("2 of 3 nodes up")
    page.go("Models")
    page.button(BUSY).click()
    expect(page.view.locator(".replicas .badge")).to_have_text(["ready", "down"])


def test_requests_are_filtered_and_show_where_their_time_went(fleet, busy_cluster, visit):
    master, _ = busy_cluster({HTML: {}})
    ann = master.add_key("ann")
    with master.stream(HTML, {"pause": 0.3}, "first", {"pause": 0.6}, "last", key=ann) as reply:
        reply.read()
    master.chat("missing", key=ann)
    page = visit(master.url, view="Requests")
    rows = page.view.locator("tbody")
    page.field("Filter by key").fill("ann")
    expect(rows).to_have_count(2)
    page.field("Only failures").check()
    expect(rows).to_have_text([re.compile("missing.*404")])
    page.field("Only failures").uncheck()
    page.field("Filter by model").fill(HTML)
    expect(rows).to_have_text([re.compile(re.escape(HTML))])
    rows.get_by_role("button").click()
    phases = dict(text.rsplit(" ", 2)[:2] for text in rows.locator(".legend li").all_text_contents())
    assert list(phases)[-3:] == ["loading", "to the first token", "generating"]
    record = master.record_of(reply)
    shown = rows.locator("td.timeline .bar span").evaluate_all("spans => spans.map(s => +s.style.flexGrow)")
    assert sum(shown) == record["ms"] and shown[-1] == record["ms"] - record["first_token_ms"]

    master.chat(HTML, key=ann).raise_for_status()
    expect(page.button("Show newer")).to_be_visible()
    expect(rows).to_have_count(1)
    page.button("Show newer").click()
    expect(rows).to_have_count(2)


def test_no_request_of_the_last_filter_shows_while_the_next_is_awaited(busy_cluster, visit):
    master, _ = busy_cluster()
    master.chat("missing")
    page = visit(master.url, view="Requests")
    rows = page.view.locator("tbody")
    expect(rows.filter(has_text=BUSY).first).to_be_visible()
    held = []
    page.page.route("**/requests?*failed=true*", lambda route: held.append(route), times=1)
    page.field("Only failures").check()
    expect(rows).to_have_count(0)
    until(lambda: page.await_updates(1) or held)[0].continue_()
    expect(rows).to_have_text([re.compile("missing.*404")])


def test_a_model_that_reserves_more_than_it_uses_shows_both(fleet, driver, visit):
    driver.report(card())
    master = fleet.master()
    fleet.node("a", {"M": {}}, env=driver.env, launch=spawned, backend={"gpus": [0]})
    master.chat("M").raise_for_status()
    driver.report(card(used=6), process(0, fleet.wait_for("start")["pid"], 6))
    node = visit(master.url).card("a")
    expect(node.locator(".legend li")).to_have_text(["M 24 GB · uses 6 GB"])
    expect(node.locator(".bar span")).to_have_css("--used", "25%")
