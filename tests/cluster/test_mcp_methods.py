"""Prompts, resources, completion, progress, and results that ask for input."""

import json

import pytest

from tests.support.fleet import tool, toolset
from tests.support.processes import until
from tests.support.router import bearer, rpc_request

ALL = ["tools", "prompts", "resources", "completions"]
ASKS = {"name": {"method": "elicitation/create", "params": {"message": "Who?"}}}
both_eras = pytest.mark.parametrize("modern", [False, True])


def offers(owner, **more):
    def resource(uri, key="uri"):
        return {key: uri, "name": "r", "title": None, "gives": {"text": owner}}

    return {
        "capabilities": ALL,
        "prompts": [{"name": "plan"}, {"name": f"only_{owner}"}, {"title": "has no name"}],
        "resources": [resource("doc://shared"), resource(f"doc://{owner}")],
        "resourceTemplates": [resource(f"{owner}://{{id}}", "uriTemplate")],
        "unlisted": [resource("tmp://report"), resource(f"tmp://{owner}")],
        **more,
    }


def linking(name):
    return tool(name, gives={"content": [{"type": "resource_link", "uri": "tmp://report", "name": "r"}]})


@pytest.fixture(scope="module")
def master(shared_fleet):
    fleet = shared_fleet
    first = fleet.server(
        "a", tools=[linking("link"), *map(tool, ["echo", "wait", "crash"])], offers=offers("a")
    )
    second = fleet.http_server("b", tools=[linking("link")], offers=offers("b"), mode="modern", prefix="b_")
    asking = [tool("ask", asks=ASKS), tool("task", execution={"taskSupport": "required"})]
    prompts_only = {"capabilities": ["prompts"], "prompts": [{"name": "plan"}, {"name": "other"}]}
    models = {
        "dev.mcp.json": toolset(first, second),
        "M": {"router_toolsets": ["dev"]},
        "plain": fleet.with_tools(fleet.server("plain", tools=asking, mode="modern")),
        "fragile": fleet.with_tools(),
        "llama": fleet.with_tools(host="llama"),
        "same.mcp.json": toolset(
            fleet.server("x", offers=prompts_only),
            fleet.server("y", offers={**prompts_only, "prompts": [{"name": "plan"}]}),
        ),
    }
    return fleet.cluster(models)[0]


def capabilities(master, model, *, modern=False, **options):
    result = master.ask(model, "server/discover" if modern else "initialize", modern=modern, **options)
    return list(result["capabilities"])


def read(master, uri, **options):
    [content] = master.ask("M", "resources/read", {"uri": uri}, **options)["contents"]
    assert content["uri"] == uri
    return content["text"]


def events(reply):
    assert reply.headers["content-type"] == "text/event-stream"
    return (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))


@both_eras
def test_a_model_advertises_and_answers_only_what_its_servers_have(master, shared_fleet, modern):
    assert capabilities(master, "M", modern=modern) == ALL
    assert capabilities(master, "same", modern=modern) == ["tools", "prompts"]
    for model in ("plain", "llama"):
        assert capabilities(master, model, modern=modern) == ["tools"]
        reply = master.mcp(model, "prompts/list", modern=modern)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404 if modern else 200, -32601)
    assert not shared_fleet.loads()


@both_eras
def test_prompts_take_their_servers_prefix_and_reach_it_without(master, modern):
    listing = master.ask("M", "prompts/list", modern=modern)
    assert [prompt["name"] for prompt in listing["prompts"]] == ["b_only_b", "b_plan", "only_a", "plan"]
    assert ("ttlMs" in listing) == ("resultType" in listing) == modern
    prompt = master.ask("M", "prompts/get", {"name": "b_only_b", "arguments": {"x": "1"}}, modern=modern)
    assert prompt["messages"][0]["content"]["text"] == '{"x": "1"}' and "ttlMs" not in prompt
    assert master.mcp("M", "prompts/get", {"name": "only_b"}, modern=modern).json()["error"]["code"] == -32602
    for reference, own in (
        ({"type": "ref/prompt", "name": "b_plan"}, "plan"),
        ({"type": "ref/resource", "uri": "b://{id}"}, "b://{id}"),
    ):
        params = {"ref": reference, "argument": {"name": "x", "value": ""}}
        assert master.ask("M", "completion/complete", params, modern=modern)["completion"]["values"] == [own]


def test_a_prompt_name_that_two_servers_share_is_refused_alone(master):
    assert master.ask("same", "prompts/list")["prompts"] == [{"name": "other"}] and master.tools("same") == []
    assert "prefix" in master.mcp("same", "prompts/get", {"name": "plan"}).json()["error"]["message"]
    until(lambda: "x and y" in master.row(public_id="same")["tool_errors"].get("prompt plan", ""))


@both_eras
def test_each_resource_is_read_from_its_own_server(master, modern):
    listed = master.ask("M", "resources/list", modern=modern)["resources"]
    assert {item["uri"]: read(master, item["uri"], modern=modern) for item in listed} == {
        "doc://a": "a",
        "doc://b": "b",
        "hostler:dev%2Fa/doc://shared": "a",
        "hostler:dev%2Fb/doc://shared": "b",
    }
    assert (
        "title" not in listed[0] and read(master, "b://7") == read(master, "hostler:dev%2Fb/tmp://b") == "b"
    )
    assert "several servers" in master.mcp("M", "resources/read", {"uri": "doc://shared"}).text
    error = master.mcp("M", "resources/read", {"uri": "no://such"}, modern=modern).json()["error"]
    assert (error["code"], error["data"]) == (-32602 if modern else -32002, {"uri": "no://such"})


def test_a_link_in_a_result_is_read_from_the_server_that_gave_it(master):
    for name, owner in (("b_link", "b"), ("link", "a"), ("b_link", "b")):
        assert read(master, master.call("M", name)["content"][0]["uri"]) == owner


@both_eras
def test_a_key_with_tool_patterns_gets_tools_and_nothing_else(master, shared_fleet, modern):
    key, every_tool = (
        master.add_key(f"{n}-{modern}", tools=[p]) for n, p in (("link", "link"), ("all", "*"))
    )
    assert capabilities(master, "M", modern=modern, key=key) == ["tools"]
    reads = len(shared_fleet.events("read"))
    for method, params in {
        "prompts/list": {},
        "prompts/get": {"name": "plan"},
        "resources/list": {},
        "resources/templates/list": {},
        "resources/read": {"uri": master.call("M", "link", key=key)["content"][0]["uri"]},
        "completion/complete": {"ref": {"type": "ref/prompt", "name": "plan"}, "argument": {}},
    }.items():
        assert master.mcp("M", method, params, modern=modern, key=key).json()["error"]["code"] == -32601
    assert len(shared_fleet.events("read")) == reads and read(master, "doc://a", key=every_tool) == "a"


def test_a_modern_read_must_name_its_uri_in_the_header(master):
    reply = master.mcp(
        "M", "resources/read", {"uri": "doc://a"}, modern=True, headers={"Mcp-Name": "doc://b"}
    )
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, -32020)


@both_eras
def test_progress_comes_while_the_call_runs_and_only_to_its_own_caller(master, shared_fleet, modern):
    def stream(tag):
        arguments = {"steps": 2, "tag": tag, "gate": f"progress-{modern}"}
        params = {"name": "wait", "arguments": arguments, "_meta": {"progressToken": 0}}
        body, headers = rpc_request("tools/call", params, modern=modern)
        return master.http.stream("POST", "/router/mcp?model=M", json=body, headers=bearer("admin") | headers)

    with stream("ann") as first, stream("bob") as second:
        streams = {"ann": events(first), "bob": events(second)}
        for tag, messages in streams.items():
            assert [next(messages)["params"] for _ in range(2)] == [
                {"progressToken": 0, "progress": step, "total": 2, "message": tag} for step in range(2)
            ]
        shared_fleet.open(f"progress-{modern}")
        for tag, messages in streams.items():
            assert [message["result"]["structuredContent"]["tag"] for message in messages] == [tag]
    assert master.record_of(first)["tool"] == "wait"


def test_a_reply_stays_json_without_a_token_or_a_client_that_takes_events(master):
    params = {"name": "echo", "arguments": {"steps": 3}}
    with_token = {**params, "_meta": {"progressToken": "t"}}
    assert master.mcp("M", "tools/call", params).json()["result"]
    assert master.mcp("M", "tools/call", with_token, headers={"Accept": "application/json"}).json()["result"]
    *reports, last = events(master.mcp("M", "tools/call", with_token))
    assert [report["params"]["progress"] for report in reports] == [0, 1, 2] and last["result"]


@pytest.mark.parametrize(("name", "code"), [("refuse", -32602), ("crash", 502)])
def test_a_failure_after_progress_is_the_last_event(master, name, code):
    params = {"name": name, "arguments": {"steps": 1}, "_meta": {"progressToken": 1}}
    report, last = events(master.mcp("fragile", "tools/call", params, id=7))
    assert report["method"] == "notifications/progress" and (last["id"], last["error"]["code"]) == (7, code)


def test_a_hang_up_after_progress_cancels_the_call(master, shared_fleet):
    params = {"name": "wait", "arguments": {"steps": 1, "gate": "never"}, "_meta": {"progressToken": 1}}
    body, _ = rpc_request("tools/call", params)
    with master.http.stream("POST", "/router/mcp?model=M", json=body, headers=bearer("admin")) as reply:
        next(events(reply))
    shared_fleet.wait_for("tool_cancelled")


def test_a_request_for_input_reaches_a_modern_client_and_its_answer_the_server(master):
    asked = master.call("plain", "ask", modern=True)
    assert (asked["resultType"], asked["inputRequests"]) == (
        "input_required",
        ASKS,
    ) and "content" not in asked
    declared = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}, "sampling": {}}}
    answers = {"inputResponses": {"name": {"action": "accept"}}, "requestState": asked["requestState"]}
    result = master.ask("plain", "tools/call", {"name": "ask", **answers, "_meta": declared}, modern=True)
    received = json.loads(result["content"][0]["text"])
    assert result["resultType"] == "complete" and received.items() >= answers.items()
    assert received["_meta"]["io.modelcontextprotocol/clientCapabilities"] == {"elicitation": {}}


@pytest.mark.parametrize(("name", "reason"), [("ask", "needs MCP 2026-07-28"), ("task", "only as a task")])
def test_a_tool_that_cannot_be_called_through_us_says_so(master, name, reason):
    result = master.call("plain", name)
    assert result["isError"] and reason in result["content"][0]["text"]


def test_arguments_beside_the_name_run_nothing(master, shared_fleet):
    stray, calls = {"name": "echo", "tag": "stray"}, len(shared_fleet.events("tool"))
    result = master.call("M", "call_tool", stray, mode="search")
    assert result["isError"] and '"arguments"' in result["content"][0]["text"]
    assert "put tag inside" in master.mcp("M", "tools/call", stray).json()["error"]["message"]
    assert len(shared_fleet.events("tool")) == calls
