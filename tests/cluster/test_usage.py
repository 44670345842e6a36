"""What each key has used, the limits on it, and whose turn it is."""

import csv
import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import openai
import pytest

from tests.support import wire
from tests.support.processes import hostler, until
from tests.support.router import bearer, chat_body, rpc_request, tokens, write_atomically


@pytest.fixture(scope="module")
def master(shared_fleet):
    cpu = {"router_gpus": 0}
    models = {
        "llama": shared_fleet.with_tools(**cpu),
        "kobold": {"backend_mode": "kobold", **cpu},
        "=1+1": cpu,
    }
    return shared_fleet.cluster(models, logging={"format": "json"})[0]


def assert_used(master, name, expected):
    until(lambda: master.used(name)[0] >= expected[0])
    assert master.used(name) == expected


@pytest.mark.parametrize("model", ["llama", "kobold"])
def test_a_stream_is_counted_and_only_a_client_that_asks_gets_its_usage(master, model):
    key = master.add_key(f"ann-{model}")
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=key) as client:
        for options, usages in (({}, []), ({"include_usage": False}, []), ({"include_usage": True}, [10])):
            extra = {"script": ["a", "b", "c"], **({"stream_options": options} if options else {})}
            chunks = list(client.chat.completions.create(**chat_body(model), stream=True, extra_body=extra))
            assert [chunk.usage.total_tokens for chunk in chunks if not chunk.choices] == usages
            assert hasattr(chunks[-1], "timings") == (model == "llama")
    master.chat(model, "a", key=key)
    assert_used(master, f"ann-{model}", (4, 28, 10, 0))
    assert not any(row["tokens_estimated"] for row in master.listed("requests", key=f"ann-{model}"))
    assert master.metric("tokens_total", key=f"ann-{model}", model=model, kind="completion") == 10


def test_a_client_that_leaves_at_the_last_event_has_not_hung_up(master):
    with master.stream("llama", "a", key=master.add_key("prompt-leaver"), gate_after_done="never") as reply:
        assert "data: [DONE]" in reply.iter_lines()  # the OpenAI client reads no further
    record = master.record_of(reply)
    assert (record["status"], record["tokens_estimated"]) == (200, False)


def test_a_cancelled_stream_is_estimated(master):
    key = master.add_key("bob")
    with master.stream("llama", *"abcde", {"gate": "never"}, key=key, padding="word " * 400) as reply:
        assert "".join(token for token, _ in zip(tokens(reply.iter_lines()), "abcd", strict=False)) == "abcd"
    record = master.record_of(reply)
    assert (record["status"], record["tokens_estimated"]) == (499, True)
    assert 500 <= record["prompt_tokens"] <= 600 and 5 <= record["completion_tokens"] <= 6
    assert master.used("bob") == (1, record["prompt_tokens"], record["completion_tokens"], 0)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/chat"])
def test_a_cut_stream_is_counted_by_the_engines_running_counts(fleet, path):
    router = fleet.router("solo", "standalone", {"M": {}})
    router.behave(total_slots=2)
    messages = [{"role": "user", "content": json.dumps([*"abc", {"gate": "never"}])}]
    body = {"model": "M", "messages": messages, "stream": True, "padding": "word " * 400}
    with router.start().http.stream("POST", path, json=body, headers=bearer("inference")) as reply:
        assert "timings" not in next(line for line in reply.iter_lines() if '"c"' in line)
    assert not router.record_of(reply)["tokens_estimated"] and router.used("inference") == (1, 7, 3, 0)


def test_a_client_that_leaves_before_the_reply_pays_for_its_prompt_unless_it_was_still_waiting(fleet):
    router = fleet.standalone({"M": {"parallelrequests": 1}})
    ann, bob = (router.add_key(name, tokens_per_day=100) for name in ("ann", "bob"))
    body = chat_body("M", {"gate": "never"}, padding="漢" * 20_000)
    with wire.send(router, body, role=ann):
        fleet.wait_for("request")
        with wire.send(router, body, role=bob):
            router.row(queued=1)
        assert_used(router, "bob", (1, 0, 0, 0))
    assert until(lambda: router.used("ann")[1]) == pytest.approx(20_000, rel=0.1)
    assert [router.chat("M", key=key).status_code for key in (ann, bob)] == [429, 200]


def test_removing_a_key_from_the_yaml_moves_no_usage(fleet):
    router = fleet.standalone({"M": {}}, auth={"inference_keys": ["first-key", "second-key"]})
    for keys, is_restart in (
        (["second-key"], False),
        (["third-key", "second-key"], False),
        (["third-key"], True),
    ):
        router.edit(auth={"inference_keys": keys})
        if is_restart:
            router.stop()
            router.start()
        router.admin("reload").raise_for_status()
        assert all(router.chat("M", key=key).is_success for key in keys)
    assert {row["key"]: row["requests"] for row in router.listed("usage")} == {
        "inference-2": 2,
        "inference-3": 2,
    }


@pytest.mark.parametrize("deleted", ["router-store/hostler.db", "router-store"])
def test_a_store_that_is_deleted_under_a_running_master_loses_nothing(fleet, deleted):
    router = fleet.standalone({"M": {}})
    router.chat("M", key=router.add_key("ann"))
    router.stop()
    path = router.start().folder / deleted
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    router.stop()
    assert router.start().used("ann") == (1, 7, 1, 0)
    assert (router.folder / "router-store/hostler.db").stat().st_mode & 0o777 == 0o600


def test_each_tool_call_counts_and_a_refused_request_spends_nothing(master):
    key = master.add_key("cy")
    calls = [rpc_request("tools/call", {"name": name})[0] for name in ("echo", "echo", "fail", "missing")]
    master.post("/router/mcp?model=llama", calls, headers=bearer(key))
    master.mcp("llama", "initialize", key=key)
    master.chat("missing", key=key)
    master.chat("llama", key=key, status=400)
    assert_used(master, "cy", (5, 0, 0, 3))


def test_a_call_whose_client_gives_up_is_still_counted_and_named(master, shared_fleet):
    key, call = (
        master.add_key("gus"),
        rpc_request("tools/call", {"name": "wait", "arguments": {"gate": "no"}})[0],
    )
    with wire.send(master, call, "/router/mcp?model=llama", key):
        shared_fleet.wait_for("tool", name="wait")
    record = until(lambda: master.listed("requests", key="gus"))[0]
    assert (record["tool"], record["status"], master.used("gus")) == ("wait", 499, (1, 0, 0, 1))


def test_a_key_sees_its_own_usage_and_the_command_keeps_names_as_text(master):
    key = master.add_key("007", "inference")
    master.record_of(master.chat("=1+1", key=key))
    master.record_of(master.chat("=1+1"))
    own = {
        "key": "007",
        "model": "=1+1",
        "requests": 1,
        "prompt_tokens": 7,
        "completion_tokens": 1,
        "tool_calls": 0,
    }
    assert master.listed("usage", key) == [own]
    assert master.get("/router/v1/usage", key, key="inference").status_code == 403
    for query in ({"by": "colour"}, {"since": "yesterday"}, {"keys": "ann"}):
        assert master.get("/router/v1/usage", **query).status_code == 400

    def usage(*flags):
        return hostler("usage", "--url", master.url, *flags, env={"HOSTLER_ADMIN_TOKEN": key}).stdout

    assert json.loads(usage("--json")) == [own]
    assert usage().splitlines()[1].split() == ["007", "=1+1", "1", "7", "1", "0"]
    header, row = csv.reader(usage("--csv", "--by", "Key,model,day").splitlines())
    assert (
        header[:4] == ["key", "model", "day", "requests"]
        and row[:2] == ["'007", "'=1+1"]
        and len(row[2]) == 10
    )


def test_requests_a_minute_count_each_message_of_a_batch_and_no_handshake(master):
    key = master.add_key("dee", requests_per_minute=3)
    assert master.chat("llama", key=key).is_success and master.mcp("llama", "ping", key=key).is_success
    batch = [rpc_request("tools/call", {"name": "echo"})[0]] * 3
    answers = master.post("/router/mcp?model=llama", batch, headers=bearer(key)).json()
    assert [answer.get("error", {}).get("code") for answer in answers] == [None, None, 429]
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=key, max_retries=0) as client:
        with pytest.raises(openai.RateLimitError, match="requests_per_minute") as refusal:
            client.chat.completions.create(**chat_body("llama"))
        assert 1 <= int(refusal.value.response.headers["retry-after"]) <= 60 and client.models.list()
    assert master.chat("llama").is_success


def test_tokens_a_day_stop_inference_and_not_tools(master):
    key = master.add_key("eve", tokens_per_day=16)
    replies = [master.chat("llama", key=key) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429] and "tokens_per_day" in replies[2].text
    headers, error = replies[2].headers, replies[2].json()["error"]
    assert "retry-after" not in headers and headers["x-should-retry"] == "false"
    assert error["code"] == error["type"] == "insufficient_quota"
    assert 1 <= int(headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 86_400
    assert master.call("llama", "echo", key=key)


def test_concurrency_is_given_back_however_a_request_ends(master, shared_fleet):
    key = master.add_key("fay", concurrency=1)
    with wire.send(master, chat_body("llama", {"gate": "never"}, tag="fay"), role=key):
        shared_fleet.wait_for("request", tag="fay")
        assert (
            master.chat("llama", key=key).status_code
            == master.try_call("llama", "echo", key=key).status_code
            == 429
        )
    until(lambda: master.chat("llama", key=key).is_success)
    assert master.chat("missing", key=key).status_code == 404
    with openai.OpenAI(base_url=f"{master.url}/v1", api_key=key, max_retries=0) as client:
        for _ in range(20):
            assert list(client.chat.completions.create(**chat_body("llama"), stream=True))


def test_a_request_is_explained_by_its_headers_the_history_and_the_command(fleet):
    master, _ = fleet.cluster({"M": {}}, logging={"format": "json"})
    key = master.add_key("ann")
    moving = fleet.later(master.chat, "M", {"gate": "end"}, "private words", key=key, stream=True)
    backend = fleet.wait_for("request")["pid"]
    fleet.node("bü", {"M": {}})
    os.kill(backend, signal.SIGKILL)
    fleet.wait_for("request", 2)
    fleet.open("end")
    reply, record = moving.result(), master.record_of(moving.result())
    timing = dict(part.split(";dur=") for part in reply.headers["server-timing"].split(", "))
    assert (
        reply.headers["x-hostler-node"] == "b%C3%BC" and abs(float(timing["load"]) - record["load_ms"]) <= 1
    )
    assert 0 < record["load_ms"] <= record["first_token_ms"] <= record["ms"]
    attempts = [(attempt["node"], attempt["error_code"]) for attempt in record["attempts"]]
    assert attempts == [("a", "backend_error"), ("bü", None)] and master.used("ann") == (1, 7, 1, 0)
    explained = hostler("requests", record["id"], "--config", master.config).stdout
    assert all(text in explained for text in ("ann", "7 prompt, 1 completion", "hung up before", "attempt 2"))

    for node in ("a", "bü"):
        master.admin("drain", node_id=node)
    refused = master.chat("M", key=key)
    line = master.logged(refused)
    assert (line["caller"], line["error"]) == ("ann", "unavailable") and "drained" in line["error_message"]
    assert [row["error"] for row in master.listed("requests", key="ann", failed=True)] == [
        line["error_message"]
    ]
    assert "private" not in master.log + master.get("/router/v1/requests").text


@pytest.mark.processes
def test_a_stop_loses_nothing_even_with_the_store_down_and_a_crash_only_the_last_seconds(fleet):
    fleet.shorten(lone_store_poll=0.2)
    router = fleet.standalone({"M": {}})
    key, store = router.add_key("ann", tokens_per_day=24), router.folder / "router-store"

    def stored_requests():
        with closing(sqlite3.connect(store / "hostler.db")) as database:
            return database.execute("SELECT sum(requests) FROM hostler_usage").fetchone()[0]

    router.chat("M", key=key)
    router.stop()
    assert stored_requests() == 1
    router.start().chat("M", key=key)
    until(lambda: stored_requests() == 2, 10)
    router.stop(signal.SIGKILL)

    router.start()
    shutil.copy(store / "hostler.db", store / "aside.db")
    write_atomically(store / "hostler.db", "not a database" * 100)
    assert router.chat("M", key=key).is_success and router.get("/router/v1/usage").status_code == 503
    router.stop()
    (store / "aside.db").rename(store / "hostler.db")
    assert router.start().chat("M", key=key).status_code == 429
    assert router.used("ann") == (3, 21, 3, 0) and not list(store.glob("unsaved*"))


@pytest.mark.parametrize("slots", ["in its file", "from the backend", "of an embedder"])
def test_colleagues_pass_a_batch_job(fleet, slots):
    path, settings = {
        "in its file": ("/v1/chat/completions", {"parallelrequests": 1}),
        "from the backend": ("/v1/chat/completions", {}),
        "of an embedder": ("/v1/embeddings", {"model_param": None, "embeddingsmodel": fleet.weights("e")}),
    }[slots]
    router = fleet.router("solo", "standalone", {"M": settings})
    router.behave(total_slots=None if slots == "in its file" else 1, load_gate="loaded")
    router.start()
    keys = {"batch": router.add_key("batch"), "ann": router.add_key("ann")}
    keys["boss"] = router.add_key("boss", priority="high")
    replies = []
    for name, count in (("batch", 40), ("ann", 1), ("boss", 1)):
        body, headers = chat_body("M", tag=name), bearer(keys[name])
        replies += [fleet.later(router.post, path, body, headers=headers) for _ in range(count)]
        router.row(leases=len(replies))
    fleet.open("loaded")
    assert [reply.result().text for reply in replies if not reply.result().is_success] == []
    order = [event["tag"] for event in fleet.events("request")]
    # Two run at once, so one may reach the backend late. In order of arrival, these would be last.
    assert max(order.index("boss"), order.index("ann")) < 20, order
