import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.dashboard import HTML
from tests.real.test_llama import DESK, SMALL, worked_example
from tests.support.fleet import tool
from tests.support.processes import until
from tests.support.relay import Relay

pytestmark = pytest.mark.browser

LARGE = "9007199254740993"


def with_tools(fleet, *tools, name="S"):
    return fleet.with_tools(fleet.server(name, tools=list(tools)), router_gpus=0)


def call_button(item):
    return item.get_by_role("button", name="Call", exact=True)


def sent_messages(fleet):
    requests = [
        json.loads(event["raw"]) for event in fleet.events("request") if '"model":"M"' in event["raw"]
    ]
    return requests[-1]


def test_a_tool_runs_on_the_model_in_the_picker(fleet, busy_cluster, visit):
    said = {name: {"content": [{"type": "text", "text": f"ran on {name}"}]} for name in ("prod", "staging")}
    models = {
        name: with_tools(fleet, tool("order", gives=said[name]), tool("other"), name=name) for name in said
    }
    page = visit(busy_cluster(models)[0].url, view="Playground")
    page.rank("order", "prod")
    page.select_tool("order")
    page.field("Model").select_option("staging")
    expect(page.view.locator(".ranked > li")).to_have_count(0)
    page.rank("order")
    item = page.select_tool("order")
    call_button(item).click()
    expect(item).to_contain_text("ran on staging")
    assert len(fleet.events("tool")) == 1


def test_a_ranking_that_arrives_after_a_switch_is_dropped(fleet, busy_cluster, visit):
    slow = fleet.with_tools(fleet.server("P", tools=[tool("order")], mode="slow"))
    master, _ = busy_cluster({"prod": slow, "staging": with_tools(fleet, tool("note"), tool("other"))})
    page = visit(master.url, view="Playground")
    page.rank("order", "prod")
    fleet.wait_for("server")
    page.field("Model").select_option("staging")
    fleet.open("server")
    assert master.tool_names("prod") == ["order"]
    page.await_updates()
    expect(page.view.locator(".ranked > li")).to_have_count(0)


def test_a_double_click_or_a_held_key_calls_once(fleet, busy_cluster, visit):
    page = visit(
        busy_cluster({"M": with_tools(fleet, tool("whoami"), tool("other"))})[0].url, view="Playground"
    )
    page.rank("whoami", "M")
    item, mouse, keyboard = page.select_tool("whoami"), page.page.mouse, page.page.keyboard
    call_button(item).dblclick()
    expect(item).to_contain_text('"calls": 1')
    # A double click whose second half comes after the answer.
    call_button(item).click()
    expect(item).to_contain_text('"calls": 2')
    mouse.down(click_count=2)
    mouse.up(click_count=2)
    page.await_updates()
    assert len(fleet.events("tool")) == 2
    keyboard.down("Enter")
    expect(item).to_contain_text('"calls": 3')
    keyboard.down("Enter")
    keyboard.up("Enter")
    page.await_updates()
    assert len(fleet.events("tool")) == 3


def test_a_double_enter_calls_once_even_if_the_answer_comes_in_between(fleet, busy_cluster, visit):
    page = visit(
        busy_cluster({"M": with_tools(fleet, tool("whoami"), tool("other"))})[0].url, view="Playground"
    )
    page.rank("whoami", "M")
    item = page.select_tool("whoami")
    for seconds, calls in ((0, 1), (0.2, 1), (5, 2)):
        page.set_event_time(seconds)
        call_button(item).press("Enter")
        page.await_updates()
        expect(item).to_contain_text(f'"calls": {calls}')


def test_a_call_that_the_browser_sends_again_after_a_cut_runs_once(fleet, busy_cluster, visit):
    master, _ = busy_cluster({"M": with_tools(fleet, tool("wait"), tool("other"))})
    with Relay(master.settings["server"]["bind"]) as relay:
        page = visit(f"http://{relay.address}", view="Playground")
        page.rank("wait", "M")
        item = page.select_tool("wait")
        item.get_by_role("textbox").fill('{"gate": "end"}')
        call_button(item).click()
        fleet.wait_for("tool")
        relay.cut()
        # A repeat may take an idle connection that is about to be cut, and so be sent a third time.
        until(lambda: relay.carried.count(b"Idempotency-Key: ") >= 2)
        fleet.open("end")
        expect(item.get_by_role("status")).to_contain_text('"gate": "end"')
    assert len(fleet.events("tool")) == 1


def test_slow_results_stay_under_their_own_tools_and_updates_go_on(fleet, busy_cluster, visit):
    names = [f"wait_{number}" for number in range(7)]
    master, node = busy_cluster(
        {"M": with_tools(fleet, *(tool(name, "job") for name in names))}, ranking={"max_tools": 7}
    )
    page = visit(master.url, view="Playground")
    page.rank("job", "M")
    items = {name: page.select_tool(name) for name in names}
    for name, item in items.items():
        item.get_by_label("Arguments").fill(json.dumps({"gate": "late", "tag": name}))
        call_button(item).click()
    fleet.wait_for("tool", 3)
    node.write_model("new")
    page.go("Models")
    expect(page.row("new")).to_be_visible()
    page.go("Playground")
    fleet.open("late")
    for name, item in items.items():
        expect(item.locator(".result pre").first).to_have_text(json.dumps({"gate": "late", "tag": name}))


def test_any_schema_can_be_selected_and_typed_arguments_stay(fleet, busy_cluster, visit):
    optional = {"limit": {"type": "integer", "default": 5, "description": HTML}, "city": {"enum": ["Oslo"]}}
    schemas = {
        "nulls": {"type": "object", "required": None, "properties": None},
        "odd": {"type": "object", "required": ["a", 3, "toString"], "properties": {"a": True, "b": None}},
        "wrong": {
            "type": "object",
            "required": "a",
            "properties": {"a": {"type": {}, "enum": 1, "anyOf": [1]}},
        },
        "weather": {"type": "object", "properties": optional, "required": ["city"]},
    }
    tools = [tool(name, "job", inputSchema=schema) for name, schema in schemas.items()]
    page = visit(busy_cluster({"M": with_tools(fleet, *tools)})[0].url, view="Playground")
    page.rank("job", "M")
    for number, name in enumerate(schemas, 1):
        call_button(item := page.select_tool(name)).click()
        assert fleet.wait_for("tool", number)["name"] == name
    expect(item.locator(".parameters li")).to_have_text(
        [f"limit optional · integer · default 5 · {HTML}", 'city required · "Oslo"']
    )
    expect(item.get_by_role("status")).to_contain_text('{"city": "Oslo"}')
    typed = item.get_by_label("Arguments")
    typed.fill('{"city": "Bergen"')
    page.select_tool("weather")
    page.button("Rank").click()
    page.await_updates()
    expect(typed).to_be_visible()
    expect(typed).to_have_value('{"city": "Bergen"')
    call_button(item).click()
    expect(item).to_contain_text("The arguments are not JSON")


def test_results_are_shown_as_they_are(fleet, busy_cluster, visit):
    content = [
        {"type": "text", "text": HTML},
        {
            "type": "resource",
            "resource": {"uri": "file:///notes.txt", "mimeType": "text/plain", "text": "inside"},
        },
        {"type": "resource", "resource": {"uri": "file:///a.bin", "blob": "AAEC"}},
        {"type": "resource_link", "name": "report", "uri": "https://example.com/report"},
        {"type": "resource_link", "name": "trap", "uri": "javascript:alert(1)"},
    ]
    tools = [tool(HTML, f"job {HTML}", gives={"content": content}), tool("echo", "job"), tool("image", "job")]
    page = visit(busy_cluster({"M": with_tools(fleet, *tools)})[0].url, view="Playground")
    page.rank("job", "M")
    call_button(item := page.select_tool(HTML)).click()
    for text in (HTML, "file:///notes.txt", "inside", "3 B", "report", "javascript:alert(1)"):
        expect(item.get_by_role("status")).to_contain_text(text)
    expect(item.get_by_role("link")).to_have_text([re.compile("^Save"), "https://example.com/report"])
    (item := page.select_tool("echo")).get_by_label("Arguments").fill(f'{{"id": {LARGE}}}')
    call_button(item).click()
    expect(item.locator(".result pre")).to_have_text([f'{{"id": {LARGE}}}', f'{{\n  "id": {LARGE}\n}}'])
    call_button(item := page.select_tool("image")).click()
    expect(item.locator("img")).to_have_js_property("naturalWidth", 1)


def test_the_selection_survives_a_restart_and_a_broken_file(fleet, busy_cluster, visit):
    settings = with_tools(fleet, tool("order"), tool("other"))
    master, node = busy_cluster({"A": settings, "Z": settings})
    page = visit(master.url, view="Playground")
    page.rank("order", "Z")
    page.select_tool("order").get_by_label("Arguments").fill('{"kept": 1}')
    master.stop(signal.SIGKILL)
    expect(page.warning).to_contain_text("The master does not answer")
    node.send_signal(signal.SIGSTOP)  # so that the master comes back with no models
    master.start()
    expect(page.view).to_contain_text("not available now")
    node.send_signal(signal.SIGCONT)
    expect(page.view).not_to_contain_text("not available now")
    (node.models / "Z.kcpps").write_text("{")
    until(lambda: master.row(local_id="Z")["error"])
    page.await_updates(route="dashboard/models")
    expect(page.field("Model")).to_have_value("Z")
    node.write_model("Z", settings)
    master.row(local_id="Z", available=True, error=None)
    page.button("Call").click()
    expect(page.view.locator(".result")).to_contain_text('{"kept": 1}')


def test_chat_asks_for_its_key_streams_and_can_be_stopped(fleet, busy_cluster, visit):
    master, _ = busy_cluster({HTML: {}})
    page = visit(master.url, view="Playground")
    page.field("Model").select_option(HTML)
    expect(page.view).to_contain_text(
        "Chat needs a key with the right “inference”. The key “admin” lacks it."
    )
    expect(page.button("Send")).to_be_disabled()
    for key, answer in (
        ("wrong", "this key is wrong"),
        (master.add_key("watcher", "monitor"), "“watcher” lacks the right “inference”"),
        (master.add_key("ann", "inference"), "Chatting with the key “ann”"),
    ):
        page.field("Key for chat").fill(key)
        page.button("Use this key").click()
        expect(page.view).to_contain_text(answer)
    transcript = page.say(HTML, {"gate": "more"}, " é\nend")
    expect(transcript.locator(".text")).to_have_text(HTML)
    fleet.open("more")
    expect(transcript.locator(".text")).to_have_text(f"{HTML} é\nend")
    expect(transcript).to_contain_text("2 tokens")
    page.say("half", {"gate": "never"})
    expect(transcript.locator(".text").last).to_have_text("half")
    page.button("Stop").click()
    fleet.wait_for("hang_up")
    page.say("some", {"die": True})
    expect(transcript.locator(".error")).to_be_visible()
    expect(page.field("Message")).to_have_value(re.compile("some"))


def test_the_page_runs_the_tool_loop_and_asks_before_each_call(fleet, busy_cluster, visit):
    tools = [tool("orders.place", "saddle"), *(tool(f"other{n}", "words " * 50) for n in range(9))]
    master, _ = busy_cluster({"M": with_tools(fleet, *tools)})
    page = visit(master.url, master.add_key("ann"), "Playground")
    page.field("Model").select_option("M")
    order = {"call": 0, "arguments": f'{{"saddle": {LARGE}}}'}
    transcript = page.say(
        order, order, {"call": "made_up", "arguments": "{}"}, {"call": 0, "arguments": "{oops"}
    )
    expect(transcript).to_contain_text(re.compile(r"1 of 10 tools chosen: about \d+ of \d+ tokens saved"))
    expect(transcript.locator(".chips")).to_contain_text("orders_place_")
    expect(transcript.locator(".call pre")).to_contain_text(LARGE)
    assert not fleet.events("tool")
    page.button("Allow").dblclick()
    page.button("Decline").click()
    expect(transcript.locator(".badge")).to_have_text(["answered", "declined", "failed", "failed"])
    expect(transcript.locator(".text")).to_contain_text("offered no such tool")
    sent = sent_messages(fleet)
    assert [event["name"] for event in fleet.events("tool")] == ["orders.place"] and len(sent["tools"]) == 1
    results = [message["content"] for message in sent["messages"] if message["role"] == "tool"]
    assert results[:2] == [order["arguments"], "The user declined this call."] and "not JSON" in results[3]

    page.button("New chat").click()
    page.say(order)
    expect(page.button("Allow")).to_be_visible()
    page.field("Model").select_option("busy")
    expect(transcript.locator(".badge")).to_have_text(["declined"])
    page.field("Model").select_option("M")
    page.button("New chat").click()
    page.field("Use tools").uncheck()
    expect(page.say("plain").locator(".text")).to_have_text("plain")
    assert "tools" not in sent_messages(fleet) and len(fleet.events("tool")) == 1


@pytest.mark.timeout(240)
def test_a_real_model_calls_a_tool_and_answers_from_its_result(fleet, provided, visit):
    weights, template = provided("MODEL", "SmolLM2 as GGUF"), provided("TEMPLATE", "a template with tools")
    model = fleet.with_tools(DESK, model_param=str(weights), jinjatemplate=str(template), **SMALL)
    llama = {"binary_path": str(provided("LLAMA_SERVER", "a llama-server"))}
    master, _ = fleet.cluster({"Smol": model}, llama=llama, limits={"tool_start_timeout": 60})
    page = visit(master.url, master.add_key("ann"))

    def with_examples(route):
        """A model this small calls a tool only when it has been shown how."""
        body = route.request.post_data_json
        messages = [*worked_example("add", 1, 2), *worked_example("add", 5, 9), *body["messages"]]
        route.continue_(post_data={**body, "messages": messages, "temperature": 0, "max_tokens": 200})

    page.page.route("**/chat/completions", with_examples)
    page.field("Message").fill("Use the tool to add 17 and 25.")
    page.button("Send").click()
    page.button("Allow").click(timeout=100_000)
    expect(page.view.locator(".call .result")).to_contain_text("42")
    expect(page.view.locator(".text").last).to_contain_text("42", timeout=100_000)
