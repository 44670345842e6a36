"""One key's words, cookies and links stay its own."""

import json

import pytest

from tests.support.fleet import TOOL_HOSTS, tool, toolset
from tests.support.processes import free_port, until
from tests.support.router import bearer, content

WORDS = "only-ann-sent-this"


def seen_by_others(router):
    routes = ("models", "nodes", "requests", "dashboard/changes")
    return "".join([*(router.get(f"/router/v1/{route}").text for route in routes), router.log])


def output_of(router, model):
    return str(router.listed("logs", model=model))


@pytest.mark.parametrize("host", TOOL_HOSTS)
def test_what_a_crashing_server_quotes_is_for_an_admin_alone(fleet, host):
    prefix = TOOL_HOSTS[host][1]
    router = fleet.standalone({"M": fleet.with_tools(host=host)})
    ann, bob, watcher = router.add_key("ann"), router.add_key("bob"), router.add_key("watcher", "monitor")
    router.call("M", f"{prefix}echo", key=bob)
    (fleet.home / "gates/no-restart").touch()
    router.try_call("M", f"{prefix}crash", {"text": WORDS}, key=ann)
    assert host == "kobold" or until(lambda: WORDS in output_of(router, "M"))  # KoboldCpp is started afresh
    reply = router.try_call("M", f"{prefix}echo", key=bob)
    router.stop()
    assert WORDS not in reply.text + router.log
    router.start()
    for route in ("logs", "dashboard/logs"):
        assert router.get(f"/router/v1/{route}", watcher, model="M", node_id="solo").status_code == 403


def test_a_crashed_server_is_shown_without_its_words_and_a_failed_start_with_its_cause(fleet):
    router = fleet.standalone({"M": fleet.with_tools()}, limits={"tool_start_timeout": 1})
    router.call("M", "echo")
    (fleet.home / "gates/no-restart").touch()
    router.try_call("M", "crash", {"text": WORDS}, key=router.add_key("ann"))
    reply = router.try_call("M", "echo", key=router.add_key("bob"))
    until(lambda: "error: cannot start" in str(router.row(public_id="M")["tool_errors"]))
    assert reply.status_code == 503 and WORDS not in reply.text + seen_by_others(router)


def test_what_a_crashing_engine_quotes_is_for_an_admin_alone(fleet):
    router = fleet.standalone({"M": {}})
    router.chat("M", {"log": f"error: cannot parse {WORDS}"}, {"die": True}, key=router.add_key("ann"))
    assert "`hostler logs`" in until(lambda: router.row(public_id="M")["error"])
    assert WORDS in output_of(router, "M") and WORDS not in seen_by_others(router)


@pytest.mark.parametrize("arguments", [{"garbled": True}, {"denied": True}])
def test_an_unusable_reply_is_quoted_to_its_caller_alone(fleet, arguments):
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server())})
    reply = router.try_call("M", "echo", {**arguments, "tag": WORDS})
    assert reply.status_code == 502 and WORDS in reply.text
    assert router.record_of(reply)["error"] and WORDS not in seen_by_others(router)


@pytest.mark.parametrize("mode", ["sessions", "modern"])
@pytest.mark.parametrize("meta", [{}, {"progressToken": 1}])
def test_each_key_has_its_own_session_and_cookies_and_a_name_passes_neither_on(fleet, mode, meta):
    def carried(key):
        headers = router.call_json("M", "environment", key=key)
        return headers.get("cookie"), headers.get("mcp-session-id")

    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server(mode=mode))})
    ann, bob = router.add_key("ann"), router.add_key("bob")
    params = {"name": "echo", "arguments": {"cookie": "login=ann"}, "_meta": meta}
    accept = {"Accept": "application/json, text/event-stream"}
    router.mcp("M", "tools/call", params, key=ann, headers=accept).raise_for_status()
    (cookie, session), (bobs_cookie, bobs_session) = carried(ann), carried(bob)
    assert (cookie, bobs_cookie) == ("login=ann", None) and (mode == "modern" or session != bobs_session)
    assert carried(router.admin("keys/ann/rotate").json()["key"]) == (cookie, session)
    router.revoke("ann")
    assert carried(router.add_key("ann"))[0] is None


def test_a_call_that_is_answered_with_a_303_runs_once(fleet):
    router = fleet.standalone({"M": fleet.with_tools(fleet.http_server())})
    assert "result" not in router.try_call("M", "echo", {"status": 303, "tag": "once"}).json()
    assert len(fleet.events("tool", tag="once")) == 1


@pytest.fixture(scope="module")
def library(shared_fleet):
    def offers(name, **more):
        unlisted = [{"uri": uri, "gives": {"text": name}} for uri in ("doc://a", "tmp://report")]
        return {"capabilities": ["tools", "resources"], "unlisted": unlisted, **more}

    def template(text, owner):
        return {"uriTemplate": text, "name": "t", "gives": {"text": owner}}

    links = [{"type": "resource_link", "uri": uri, "name": "r"} for uri in ("doc://a", "tmp://report")]
    listed = [{"uri": "doc://a", "name": "r", "gives": {"text": "a"}}]
    first = offers(
        "a", resources=listed, resourceTemplates=[template("n://{id}", "a"), template("t://{id}", "a")]
    )
    second = offers(
        "b", resources=[], resourceTemplates=[template("n://b/{id}", "b"), template("t://{name}", "b")]
    )
    servers = (
        shared_fleet.server("a", tools=[], offers=first),
        shared_fleet.server("b", tools=[tool("link", gives={"content": links})], offers=second),
    )
    return shared_fleet.standalone({"dev.mcp.json": toolset(*servers)})


def read(router, uri, key="admin"):
    reply = router.mcp("dev", "resources/read", {"uri": uri}, key=key).json()
    return reply["result"]["contents"][0]["text"] if "result" in reply else reply["error"]["message"]


def test_a_uri_goes_to_one_server_or_to_none(library, shared_fleet):
    assert "not found" in read(library, f"secret://{WORDS}") and "several servers" in read(
        library, f"t://{WORDS}"
    )
    assert WORDS not in str(shared_fleet.events("read"))
    assert [read(library, uri) for uri in ("n://7", "n://b/7", "hostler:b/t://7")] == ["a", "b", "b"]
    assert len(shared_fleet.events("read", uri="n://b/7")) == 1


def test_a_link_guides_only_its_own_key_and_never_takes_a_listed_resource(library):
    ann, bob = library.add_key("ann"), library.add_key("bob")
    library.call("dev", "link", key=ann)
    assert [read(library, "doc://a", key) for key in (ann, bob)] == ["a", "a"]
    assert read(library, "tmp://report", ann) == "b" and "not found" in read(library, "tmp://report", bob)


@pytest.mark.parametrize("emptied", [["inference_keys"], ["inference_keys", "admin_keys"]])
def test_a_router_that_has_issued_keys_stays_closed_without_the_yamls(fleet, emptied):
    router = fleet.standalone({"M": {}}, mcp={"enabled": False})
    ann, revoked = router.add_key("ann"), router.add_key("bob")
    router.revoke("bob")
    router.stop()
    router.start(auth={name: [] for name in emptied})
    assert router.post("/v1/chat/completions", {"model": "M"}, headers={}).status_code == 401
    assert [router.chat("M", key=key).status_code for key in (revoked, "any", ann)] == [401, 401, 200]
    assert router.http.get("/router/v1/requests").status_code in (401, 403)


def test_an_external_server_is_told_of_one_model_whatever_the_body_repeats(fleet):
    port = free_port()
    fleet.helper(fleet.server_command("--port", port, "--served-model-name", "m"))
    router = fleet.standalone({"m.model.yaml": {"engine": "external", "url": f"http://127.0.0.1:{port}/v1"}})
    key = router.add_key("ann", models=["m"])
    until(lambda: router.chat("m", key=key).is_success)
    for fields in (
        '"model":"other","model":"m"',
        '"model":"m","Model":"other"',
        '"MODEL":"other","mod\\u0065l":"m"',
    ):
        body = f'{{{fields},"messages":[]}}'
        assert content(router.http.post("/v1/chat/completions", content=body, headers=bearer(key)))
        assert json.loads(fleet.events("request")[-1]["raw"], object_pairs_hook=list) == [
            ("model", "m"),
            ("messages", []),
        ]
    assert [
        router.chat("m", key=key, **{name: ["other"]}).status_code for name in ("models", "fallbacks")
    ] == [400, 400]


@pytest.mark.processes
def test_no_engine_is_sent_a_location_to_open_unless_its_host_is_allowed(fleet):
    def ask(url):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        return router.chat("M", messages=messages).status_code

    router = fleet.standalone({"M": {"mmproj": fleet.weights("projector")}})
    assert [ask("/etc/hosts"), ask("http://pictures.test/a.png")] == [400, 400] and not fleet.loads()
    router.edit(models={"media_hosts": "Pictures.test"})
    router.admin("reload").raise_for_status()
    assert [ask("http://pictures.test/a.png"), ask("data:image/png;base64,AAAA")] == [200, 200]
