"""One key takes nothing from another: not a model, a slot, a place in the queue, or memory."""

import json
from contextlib import ExitStack

import pytest

from tests.support import wire
from tests.support.processes import until
from tests.support.router import bearer, content, rpc_request, tokens

MB = 2**20


@pytest.mark.parametrize("asker", ["greedy", "bob"])
def test_a_swap_that_waits_for_a_long_stream_closes_the_model_only_to_that_streams_key(fleet, asker):
    router = fleet.standalone({"m": {"parallelrequests": 4}, "n": {}}, limits={"swap_patience": 0.1})
    keys = {"greedy": router.add_key("greedy", priority="low"), "bob": router.add_key("bob")}
    stream = fleet.later(
        router.chat, "m", {"gate": "end"}, key=keys["greedy"], stream=True, max_tokens=100_000
    )
    fleet.wait_for("request")
    swap = fleet.later(router.chat, "n", key=keys[asker])
    # Once its own further requests wait, the patience has run out.
    until(
        lambda: fleet.later(router.chat, "m", key=keys["greedy"]) and router.rows(public_id="m")[0]["queued"]
    )
    for priority in ("high", "low"):
        assert content(router.chat("m", key=router.add_key(priority, priority=priority))) == "solo"
    fleet.open("end")
    assert stream.result().is_success and content(swap.result()) == "solo"


@pytest.mark.parametrize("concurrency", [1, None])
def test_another_key_passes_a_request_with_500_prompts_and_status_shows_them(fleet, concurrency):
    router = fleet.standalone({"M": {"parallelrequests": 1}})
    body = {
        "model": "M",
        "prompt": [f"p{n}" for n in range(500)],
        "script": [{"gate": "end"}, "x"],
        "tag": "batch",
    }
    key = router.add_key("greedy", concurrency=concurrency)
    batch = fleet.later(router.post, "/v1/completions", body, headers=bearer(key))
    router.row(queued=499)
    chat = fleet.later(router.chat, "M", key=router.add_key("ann"), tag="ann")
    router.row(queued=500)
    fleet.open("end")
    assert content(chat.result()) == "solo"
    assert [choice["index"] for choice in batch.result().json()["choices"]] == list(range(500))
    assert [event["tag"] for event in fleet.events("request")].index("ann") == 1
    assert router.used("greedy") == (1, 3500, 500, 0) and router.row(queued=0)


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_and_each_choice_is_answered_and_counted(fleet, stream):
    router = fleet.standalone({"M": {"parallelrequests": 2}})
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = router.post(
        "/v1/completions", {"model": "M", "prompt": ["a", [1, 2]], "n": 4, "seed": 5, **options}
    )
    events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")] or [
        reply.json()
    ]
    texts = sorted(
        (each["index"], each["text"]) for event in events for each in event["choices"] if each["text"]
    )
    assert texts == [(index, "solo") for index in range(8)] and reply.text.count("[DONE]") == stream
    usage = {"prompt_tokens": 14, "completion_tokens": 8, "total_tokens": 22}
    assert [event["usage"] for event in events if "usage" in event] == [usage]
    assert router.used("inference") == (1, 14, 8, 0)
    sent = [json.loads(event["raw"]) for event in fleet.events("request")]
    assert sorted(each["seed"] for each in sent if each["prompt"] == "a") == [5, 6, 7, 8]
    assert [each["n"] for each in sent if each["prompt"] == [[1, 2]]] == [1] * 4


def test_a_batch_that_fails_or_is_left_ends_whole_and_costs_what_has_run(fleet):
    router = fleet.standalone({"M": {"parallelrequests": 1}})
    body = {"model": "M", "prompt": ["word " * 400] * 50}
    assert router.post("/v1/completions", {**body, "status": 400}).status_code == 400
    assert router.chat("M", n=129).status_code == 400 and len(fleet.events("request")) <= 2
    with wire.send(
        router,
        {**body, "script": [{"gate": "never"}], "tag": "left"},
        "/v1/completions",
        router.add_key("ann"),
    ):
        router.row(queued=49)
        fleet.wait_for("request", tag="left")
    assert 500 <= until(lambda: router.used("ann")[1]) < 600
    assert router.row(queued=0, leases=0) and len(fleet.events("request", tag="left")) == 1


@pytest.mark.parametrize(("path", "results"), [("/v1/embeddings", "data"), ("/api/embed", "embeddings")])
def test_many_inputs_are_embedded_a_few_at_a_time(fleet, path, results):
    router = fleet.standalone({"M": {"model_param": None, "embeddingsmodel": fleet.weights("e")}})
    assert len(router.post(path, {"model": "M", "input": ["a"] * 40}).json()[results]) == 40
    assert sorted(len(json.loads(event["raw"])["input"]) for event in fleet.events("request")) == [8, 16, 16]


@pytest.mark.parametrize("role", ["standalone", "cluster"])
@pytest.mark.parametrize("way", ["slow calls", "unfinished uploads"])
def test_a_key_cannot_hold_the_whole_memory_budget_and_revoking_it_ends_all_that_it_runs(fleet, role, way):
    models, limits = {"M": fleet.with_tools()}, {"memory_budget_mb": 8, "read_timeout": 60}
    master = (
        fleet.cluster(models, limits=limits)[0]
        if role == "cluster"
        else fleet.standalone(models, limits=limits)
    )
    key, path = master.add_key("greedy", "tools"), "/router/mcp?model=M"
    master.call("M", "echo")
    with ExitStack() as sockets:

        def is_refused_after_more():
            params = {"name": "wait", "arguments": {"gate": "never", "padding": "x" * 100_000}}
            data = json.dumps(rpc_request("tools/call", params)[0]).encode()
            head = wire.head(path, key, f"Content-Length: {len(data) + (way == 'unfinished uploads')}")
            for _ in range(10):
                sockets.enter_context(wire.connect(master)).sendall(head + data)
            return master.try_call("M", "echo", params, key=key).status_code == 503

        until(is_refused_after_more)
        assert content(master.chat("M", padding="x" * 300_000))
        node_id = master.nodes()[0]["node_id"]
        assert all(master.admin(verb, node_id=node_id).is_success for verb in ("drain", "resume"))
        master.revoke("greedy").raise_for_status()
        until(lambda: master.rows(leases=0) and 401 in [row["status"] for row in master.listed("requests")])
        until(lambda: master.chat("M", padding="x" * 7 * MB).is_success)  # Only a body that is alone fits.


def test_results_that_a_key_leaves_unread_count_against_its_share(fleet):
    router = fleet.standalone({"M": fleet.with_tools()}, limits={"memory_budget_mb": 32})
    key, path = router.add_key("greedy", "tools"), "/router/mcp?model=M"
    call = rpc_request("tools/call", {"name": "big", "arguments": {"size": 7 * MB}})[0]
    with ExitStack() as sockets:
        statuses = [wire.status(sockets.enter_context(wire.send(router, call, path, key))) for _ in range(5)]
        assert statuses == [200, 200, 200, 200, 503]
        assert len(router.call("M", "big", {"size": 7 * MB})["content"][0]["text"]) == 7 * MB
    until(lambda: router.try_call("M", "echo", key=key).is_success)
    with ExitStack() as sockets:
        call["params"] = {"name": "wait", "arguments": {"gate": "end", "echo": "x" * 300_000}}
        late = sockets.enter_context(wire.send(router, call, path, key))
        fleet.wait_for("tool", name="wait")
        call["params"] = {"name": "big", "arguments": {"size": 7 * MB}}
        assert {wire.status(sockets.enter_context(wire.send(router, call, path, key))) for _ in range(4)} == {
            200
        }
        fleet.open("end")
        assert wire.status(late) == 502


def test_one_upload_as_large_as_the_budget_keeps_out_no_other_key_and_no_admin(fleet):
    router = fleet.standalone({"M": {}}, limits={"memory_budget_mb": 4, "read_timeout": 60})
    key = router.add_key("greedy")
    head = wire.head("/v1/chat/completions", key, f"Content-Length: {4 * MB}")
    with ExitStack() as sockets:

        def holds_it_all():  # A probe that comes before the upload has been read makes that fail.
            sockets.enter_context(wire.connect(router)).sendall(head + b" " * (4 * MB - 1))
            return router.admin("reload").is_success and router.chat("M", key=key).status_code == 503

        until(holds_it_all)
        assert content(router.chat("M")) and router.admin("load", model="M").is_success


@pytest.mark.parametrize("how", ["revoke", "rotate"])
def test_a_stream_ends_with_its_keys_revocation_and_is_counted(fleet, how):
    router = fleet.standalone({"M": {}})
    with router.stream("M", "a", {"gate": "never"}, key=router.add_key("ann"), tag="ann") as reply:
        assert next(events := tokens(reply.iter_lines())) == "a"
        (
            router.revoke("ann") if how == "revoke" else router.admin("keys/ann/rotate", overlap=0)
        ).raise_for_status()
        assert [event["code"] for event in events] == ["key_revoked"]
    fleet.wait_for("hang_up", tag="ann")
    assert router.record_of(reply)["status"] == 401 and router.used("ann")[2] > 0


def test_an_admin_key_that_revokes_itself_gets_its_answer(fleet):
    router = fleet.standalone()
    headers = bearer(router.add_key("boss", "admin"))
    assert router.http.delete("/router/v1/keys/boss", headers=headers).json()["state"] == "revoked"


@pytest.mark.parametrize("host", ["llama", "kobold"])
def test_another_keys_call_passes_many_on_a_backend_that_runs_one_at_a_time(fleet, host):
    router = fleet.standalone({"M": fleet.with_tools(host=host)})
    name, key = "S_wait" if host == "llama" else "wait", router.add_key("greedy")
    calls = [
        fleet.later(router.call, "M", name, {"gate": "end", "tag": "greedy"}, key=key) for _ in range(20)
    ]
    leases = 20 + (host == "kobold")  # The running call has a second lease where it cannot be cancelled.
    until(lambda: router.nodes(active=leases))
    calls.append(fleet.later(router.call, "M", name, {"gate": "end", "tag": "ann"}))
    until(lambda: router.nodes(active=leases + 1))
    fleet.open("end")
    assert all(call.result() for call in calls)
    assert [event["tag"] for event in fleet.events("tool")].index("ann") <= 2


@pytest.fixture
def sharing(fleet):
    """A model whose four slots share 1,000 tokens."""
    router = fleet.router("solo", "standalone", {"M": {}})
    router.behave(total_slots=4, n_ctx=1000)
    return router.start()


def test_requests_wait_until_their_tokens_fit_and_short_ones_need_not(fleet, sharing):
    long = [fleet.later(sharing.chat, "M", {"gate": "end"}, "a", padding="word " * 400) for _ in range(2)]
    sharing.row(queued=1)
    fleet.wait_for("request")
    assert content(sharing.chat("M", key=sharing.add_key("ann"))) == "solo"
    assert len(fleet.events("request")) == 2
    fleet.open("end")
    assert [content(each.result()) for each in long] == ["a", "a"] and not fleet.events("context_is_full")


def test_a_stream_that_its_backend_fails_is_not_recorded_as_a_success(fleet):
    router = fleet.standalone({"M": {}})
    with router.stream("M", "a", {"context_is_full": True}) as reply:
        assert "Context size" in list(tokens(reply.iter_lines()))[-1]["message"]
    record = router.record_of(reply)
    assert (record["status"], record["error_code"]) == (502, "backend_status") and "Context" not in record[
        "error"
    ]
