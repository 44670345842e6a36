"""Named keys: their lives, and what their patterns hide."""

import json
import re
import shutil
import signal

import pytest

from tests.support.fleet import TOOL_HOSTS, tool
from tests.support.processes import hostler, until
from tests.support.router import KEYS, bearer, content, rpc_request

TOOLS = [tool("read_notes", "Reads notes"), tool("read_mail"), tool("wipe_notes", "Wipes notes")]


@pytest.fixture(scope="module")
def master(shared_fleet):
    server = shared_fleet.server(tools=TOOLS)
    models = {host: shared_fleet.with_tools(server, host=host, router_gpus=0) for host in TOOL_HOSTS}
    models |= {"qwen": {}, "secret": shared_fleet.with_tools(router_pinned=True), "secret-off": {}}
    models |= {"clash": shared_fleet.with_tools(server, shared_fleet.server("T", tools=TOOLS[2:]))}
    master, node = shared_fleet.cluster(models, logging={"format": "json"})
    (node.models / "secret-broken.kcpps").write_text("{")
    master.row(local_id="secret-broken")
    master.admin("disable", model="secret-off")
    return master


def error_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def test_the_command_prints_a_key_once_with_settings_that_work(master):
    def key_command(*arguments):
        result = hostler("key", *arguments, "--config", master.config)
        assert result.returncode == 0, result.stderr
        return result.stdout

    flags = ["--allow", "Inference, tools", "--models", "n*,typo", "--tools", "read_*", "--expires", "90d"]
    printed = key_command("add", "ann", *flags, "--concurrency", "2")
    key = re.search(r"OPENAI_API_KEY=(\S+)", printed)[1]
    pasted = json.loads(re.search(r"\{.*\}", printed)[0])["mcpServers"]["hostler"]
    listing = master.http.post(pasted["url"], json=rpc_request("tools/list")[0], headers=pasted["headers"])
    assert len(listing.json()["result"]["tools"]) == 2 and content(master.chat("node", key=key)) == "a"
    assert "no model matches typo" in printed and "stay open" not in printed
    assert "give a unit" in hostler("key", "add", "odd", "--expires", "90", "--config", master.config).stderr
    listed = key_command("list")
    assert re.search(r"ann +active +inference, tools +n\*, typo +read_\* +2 at once +2\d+-\S+ \S+ +2", listed)
    assert re.search(r"admin +in YAML", listed)
    rotated = re.search(r"hostler-key-\w+", key_command("rotate", "ann"))[0]
    assert key_command("revoke", "ann") == "revoked ann\n"
    assert [error_of(master.chat("node", key=one)) for one in (key, rotated)] == [(401, "key_revoked")] * 2

    def changes():
        lines = map(json.loads, master.log.split("\n")[:-1])
        return [(line["action"], line["caller"]) for line in lines if line.get("key") == "ann"]

    until(lambda: changes() == [(f"key_{verb}", "admin") for verb in ("add", "rotate", "revoke")])
    stored = (master.folder / "router-store/hostler.db").read_bytes().decode("latin-1")
    assert not any(secret[-40:] in listed + master.log + stored for secret in (key, rotated))


def test_a_key_that_fails_is_told_why(master):
    def message(key):
        reply = master.chat("node", key=key)
        return reply.status_code == 401 and reply.json()["error"]["message"]

    revoked, expired = master.add_key("bob"), master.add_key("cy", expires="100ms")
    master.revoke("bob")
    until(lambda: message(expired))
    for key, cause in ((revoked, "revoked"), (expired, "expired"), ("nonsense", "wrong")):
        assert cause in message(key) and "send" not in message(key)
    assert "send a key" in master.post("/v1/completions", {}, headers={}).text
    assert master.record_of(master.chat("node", key=revoked))["key"] == "bob"

    again = master.add_key("bob")
    assert not message(again) and "revoked" in message(revoked)
    assert master.admin("keys/cy/rotate").status_code == 409
    assert not message(master.admin("keys/cy/rotate", expires="1d").json()["key"])


def test_a_rotation_overlaps_and_one_without_overlap_ends_every_earlier_secret(master):
    first = master.add_key("dee", models=["node"])
    second = master.admin("keys/dee/rotate", overlap="1h").json()["key"]
    assert [master.chat("node", key=key).status_code for key in (first, second)] == [200, 200]
    third = master.admin("keys/dee/rotate", overlap="0").json()["key"]
    assert [master.chat("node", key=key).status_code for key in (first, second, third)] == [401, 401, 200]
    assert master.chat("qwen", key=third).status_code == 404
    assert until(lambda: master.used("dee")[0] == 3)


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"name": "admin"}, 409, "built-in"),
        ({"name": "=cmd()"}, 400, "must start with a letter"),
        ({"allow": []}, 400, "is empty"),
        ({"allow": ["chat"]}, 400, "'inference'"),
        ({"models": []}, 400, "leave it out"),
        ({"tools": ["a"]}, 400, "lacks the right"),
        ({"allow": ["admin"], "models": ["a"]}, 400, "an admin can make any key"),
        ({"expires": "soon"}, 400, "such as"),
        ({"expires": "9" * 400}, 400, "at most"),
        ({"concurrency": 0}, 400, "concurrency"),
        ({"tokens_per_day": True}, 400, "tokens_per_day"),
        ({"rpm": 5}, 400, "rpm"),
    ],
)
def test_a_key_that_could_not_be_obeyed_is_refused(master, changes, status, cause):
    reply = master.admin("keys", **{"name": "odd", "allow": ["inference"], **changes})
    assert reply.status_code == status and cause in reply.text
    assert "odd" not in [key["name"] for key in master.listed("keys")]


def test_a_name_is_given_once_and_a_key_pasted_for_one_is_not_logged(master, shared_fleet):
    adding = [shared_fleet.later(master.admin, "keys", name="duplicate", allow="inference") for _ in range(4)]
    replies = sorted((one.result() for one in adding), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [200, 409, 409, 409]
    key = replies[0].json()["key"]
    for reply in (master.revoke(key), master.chat(key)):
        assert reply.is_client_error and key not in json.dumps(
            [master.logged(reply), master.record_of(reply)]
        )


def test_a_model_outside_the_patterns_answers_as_one_that_never_existed(master):
    key = master.add_key("eve", "inference,tools,monitor", models=["qwen*"])
    headers = bearer(key)

    def answers(model):
        replies = [
            master.chat(model, key=key),
            master.post(f"/api/chat?model={model}", {}, headers=headers),
            master.get(f"/v1/models/{model}", key),
            master.post("/api/show", {"model": model}, headers=headers),
            master.post("/router/v1/tools/select", {"model": model, "query": "x"}, headers=headers),
            master.post(f"/router/mcp?model={model}", [rpc_request("tools/list")[0]], headers=headers),
            *(master.mcp(model, method, key=key) for method in ("initialize", "tools/list")),
            master.try_call(model, "echo", key=key),
        ]
        return [(reply.status_code, reply.text.replace(model, "M")) for reply in replies]

    assert {status for status, _ in answers("qwen-missing")} == {404}
    for hidden in ("secret", "secret-off", "secret-broken"):
        assert answers(hidden) == answers("qwen-missing")
    assert master.chat("secret").is_success  # it is pinned, and now has the only GPU
    assert "secret" in master.chat("qwen").text
    crowded_out = master.chat("qwen", key=key)
    assert crowded_out.status_code == 503 and "secret" not in crowded_out.text
    assert "secret" not in json.dumps(master.record_of(crowded_out))
    for path in ("/v1/models", "/api/tags", "/router/v1/models", "/router/v1/usage", "/metrics"):
        assert "qwen" in (text := master.get(path, key).text) and "secret" not in text
    for path in ("/api/ps", "/router/v1/nodes", "/router/v1/requests?key=inference"):
        assert (
            "secret"
            in master.http.get(path, headers=bearer("admin" if "router" in path else "inference")).text
        )
        assert "secret" not in master.http.get(path, headers=headers).text
    master.admin("unload", model="secret")


def test_patterns_apply_to_the_id_that_a_name_resolves_to(fleet):
    master, (a, b) = fleet.replicas("ab", {"M": {}}, "M")
    a.write_model("M", {"contextsize": 1})
    master.row(public_id="M-2")
    own, by_alias = master.add_key("own", models=["M"]), master.add_key("alias", models=["*-2"])
    assert [master.chat("M-2", key=key).status_code for key in (own, by_alias)] == [404, 200]
    b.write_model("M", {"contextsize": 1})
    master.row(aliases=["M-2"])
    assert [master.chat("M-2", key=key).status_code for key in (own, by_alias)] == [200, 404]


@pytest.mark.parametrize("host", TOOL_HOSTS)
def test_a_tool_outside_the_patterns_answers_as_one_that_never_existed(master, host):
    prefix = TOOL_HOSTS[host][1]
    key, hidden = master.add_key(f"fay-{host}", tools=[f"{prefix}read_*"]), f"{prefix}wipe_notes"
    visible = [f"{prefix}read_mail", f"{prefix}read_notes"]

    def select(**body):
        return master.post("/router/v1/tools/select", {"model": host, **body}, headers=bearer(key))

    def answers(name):
        call = rpc_request("tools/call", {"name": name})[0]
        replies = [
            master.try_call(host, name, key=key),
            master.try_call(host, name, key=key, modern=True),
            master.try_call(host, "call_tool", {"name": name}, key=key, mode="search"),
            master.post(f"/router/mcp?model={host}", [call], headers=bearer(key)),
            master.mcp(host, "tools/list", key=key, mode="search", always_visible=name),
            select(query="x", always_include=[name]),
        ]
        assert all('"error"' in reply.text for reply in replies)
        return [(reply.status_code, reply.text.replace(name, "T")) for reply in replies]

    assert master.tool_names(host, key=key) == visible and hidden in master.tool_names(host)
    assert answers(hidden) == answers(f"{prefix}read_missing")
    found = master.call_json(host, "search_tools", {"query": "wipe notes"}, key=key, mode="search")
    assert [one["name"] for one in found] == visible[1:]
    assert [one["name"] for one in select(query="wipe notes", max_tools=1).json()["tools"]] == visible[1:]
    assert [one["name"] for one in select(query="zzz").json()["tools"]] == visible
    assert "content" in master.call(host, visible[0], key=key)


def test_a_clash_of_hidden_tools_does_not_exist_either(master):
    key = master.add_key("gus", tools=["read_*"])
    assert "wipe_notes" in master.mcp("clash", "tools/list").json()["error"]["message"]
    assert len(master.tools("clash", key=key)) == 2 and master.call("clash", "read_mail", key=key)


def test_an_open_route_stays_open_and_the_admin_is_told(fleet):
    router = fleet.standalone({"A": {}, "B": {}}, security={"profile": "trusted_lan"})
    issued = router.admin("keys", name="ann", allow=["inference"], models=["A"]).json()
    assert "stay open" in issued["notes"][0]
    assert [router.chat("B", key=key).status_code for key in (issued["key"], "any")] == [404, 200]
    router.revoke("ann")
    assert router.chat("B", key=issued["key"]).json()["error"]["code"] == "key_revoked"


@pytest.mark.processes
def test_keys_outlast_a_crash_and_a_deleted_store(fleet):
    router = fleet.standalone({"M": {}}, auth={"inference_keys": [KEYS["inference"], "second-key"]})
    kept, revoked = router.add_key("kept"), router.add_key("revoked")
    router.revoke("revoked")
    shutil.rmtree(router.folder / "router-store")
    until(lambda: router.admin("keys", name="later", allow="tools").is_success)
    router.stop(signal.SIGKILL)
    router.start()
    assert (
        router.chat("M", key=kept).is_success and error_of(router.chat("M", key=revoked))[1] == "key_revoked"
    )
    assert router.record_of(router.chat("M", key="second-key"))["key"] == "inference-2"


def test_a_new_key_comes_with_settings_for_the_url_that_was_given(master):
    body, url = {"name": "proxied", "allow": "inference"}, "https://llm.example.com/prefix"
    issued = master.post("/router/v1/keys", body, params={"url": f"{url}/"}, headers=bearer("admin")).json()
    assert issued["settings"][0] == {
        "title": "For OpenAI clients",
        "text": f"export OPENAI_BASE_URL={url}/v1\nexport OPENAI_API_KEY={issued['key']}",
    }
