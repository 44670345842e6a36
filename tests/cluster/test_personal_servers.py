"""Servers that run once for each owner: their secrets, folders, bounds and ends."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.fleet import tool, toolset
from tests.support.people import Browser, sign_on, text_of
from tests.support.processes import is_alive, until
from tests.support.router import bearer

TOOLS = [tool(name) for name in ("environment", "whoami", "wait", "fail", "crash", "try")]


def personal(fleet, name="mine", **definition):
    return fleet.server(name, tools=TOOLS, **definition or {"scope": "person"})


def set_secret(master, key, name, value):
    return master.http.put(f"/router/v1/me/secrets/{name}", json={"value": value}, headers=bearer(key))


def two_keys(master):
    return master.add_key("ann"), master.add_key("bob")


def pid_of(master, key, model="dev"):
    return master.call_json(model, "whoami", key=key)["pid"]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_secret_is_the_callers_own_and_nobody_falls_back_on_anothers(fleet, transport):
    if transport == "stdio":
        server, seen_as = personal(fleet, "hub", env={"TOKEN": "Bearer ${secret:HUB}"}), "TOKEN"
    else:
        server = fleet.http_server("hub", tools=TOOLS, headers={"Authorization": "Bearer ${secret:HUB}"})
        seen_as = "authorization"
    master, node = fleet.cluster({"dev.mcp.json": toolset(server, fleet.server(tools=[tool("echo")]))})
    ann, bob = two_keys(master)
    set_secret(master, ann, "HUB", "of-ann-7f3a\n").raise_for_status()
    assert master.call_json("dev", "environment", key=ann)[seen_as] == "Bearer of-ann-7f3a"

    assert master.tool_names("dev", key=bob) == ["echo", "set_up_dev_hub"]
    for name in ("environment", "set_up_dev_hub"):
        reply = master.try_call("dev", name, key=bob)
        refused = reply.json()["result"]
        assert refused["isError"] and f"needs your own HUB. Set it at {master.url}/ui/#account" in text_of(
            refused
        )
    assert master.record_of(reply)["error_code"] == "setup_needed"
    assert master.call("dev", "echo", key=bob) and master.used("bob") == (4, 0, 0, 1)

    set_secret(master, bob, "HUB", "of-bob-91c2").raise_for_status()
    assert "is set up" in text_of(master.call("dev", "set_up_dev_hub", key=bob))
    seen = [fleet.later(master.call_json, "dev", "environment", key=key) for key in (ann, bob) * 5]
    assert [each.result()[seen_as] for each in seen] == ["Bearer of-ann-7f3a", "Bearer of-bob-91c2"] * 5
    assert "of-ann" not in text_of(master.call("dev", "fail", key=ann))

    set_secret(master, ann, "HUB", "newer-c4d5")
    assert master.call_json("dev", "environment", key=ann)[seen_as] == "Bearer newer-c4d5"
    assert master.listed("me/secrets", ann) == [{"name": "HUB", "is_set": True, "servers": ["hub"]}]
    master.http.delete("/router/v1/me/secrets/HUB", headers=bearer(ann)).raise_for_status()
    assert master.call("dev", "environment", key=ann)["isError"]

    shown = [master.get(f"/router/v1/{route}").text for route in ("models", "requests", "keys")]
    stored = [
        file.read_bytes().decode("latin-1")
        for each in (master, node)
        for file in (each.folder / "router-store").rglob("*")
        if file.is_file()
    ]
    assert not any(
        secret in text for text in (*shown, *stored, master.log, node.log) for secret in ("of-ann", "of-bob")
    )


def test_a_secret_outlasts_a_restart_and_a_rotation_and_ends_with_its_key(fleet):
    master = fleet.standalone({"dev.mcp.json": toolset(personal(fleet, env={"TOKEN": "${secret:T}"}))})
    set_secret(master, master.add_key("bot"), "T", "of-bot")
    key = master.admin("keys/bot/rotate").json()["key"]
    master.stop()
    master.start()
    assert master.call_json("dev", "environment", key=key)["TOKEN"] == "of-bot"
    pid = pid_of(master, key)
    master.revoke("bot")
    until(lambda: not is_alive(pid))
    with closing(sqlite3.connect(master.folder / "router-store/hostler.db")) as store:
        assert store.execute("SELECT * FROM hostler_secrets").fetchall() == []
    assert master.call("dev", "whoami", key=master.add_key("bot"))["isError"]


def test_a_stored_secret_that_is_copied_to_another_owner_opens_for_nobody(fleet):
    master = fleet.standalone({"dev.mcp.json": toolset(personal(fleet, env={"TOKEN": "${secret:T}"}))})
    ann, bob = two_keys(master)
    for key in (ann, bob):
        set_secret(master, key, "T", key[-8:])
    master.stop()
    with closing(sqlite3.connect(master.folder / "router-store/hostler.db")) as store, store:
        store.execute(
            "UPDATE hostler_secrets SET value = (SELECT value FROM hostler_secrets ORDER BY rowid LIMIT 1)"
        )
    master.start()
    assert master.call_json("dev", "environment", key=ann)["TOKEN"] == ann[-8:]
    assert master.call("dev", "environment", key=bob)["isError"]


def test_a_secret_that_cannot_be_used_is_refused_with_the_cause(fleet):
    server = fleet.http_server(
        "hub", tools=TOOLS, mode="locked", headers={"Authorization": "Bearer ${secret:T}"}
    )
    master = fleet.standalone({"dev.mcp.json": toolset(server)})
    ann, bob = two_keys(master)
    for name, value in (("T", " "), ("T", "a\0b"), ("T", "x" * 20_000), ("a b", "x"), ("T%0A", "x")):
        assert set_secret(master, ann, name, value).status_code in (400, 404)
    set_secret(master, bob, "T", "right")
    set_secret(master, ann, "T", "two\nlines")
    assert "T must be printable ASCII on one line" in master.try_call("dev", "whoami", key=ann).text
    set_secret(master, ann, "T", "wrong")
    assert "hub has refused your own T" in text_of(master.call("dev", "whoami", key=ann))
    assert pid_of(master, bob) and master.row(public_id="dev")["tool_errors"] == {}
    set_secret(master, ann, "T", "right")
    assert pid_of(master, ann)


def test_a_secret_goes_only_to_the_node_that_runs_the_call(fleet):
    models = {"dev.mcp.json": toolset(personal(fleet, env={"TOKEN": "${secret:T}"}))}
    master, _ = fleet.cluster(models)
    fleet.node("b", models)
    set_secret(master, key := master.add_key("ann"), "T", "of-ann")
    set_secret(master, key, "OTHER", "for-no-server")
    assert "for-no-server" not in json.dumps(master.call_json("dev", "environment", key=key))
    assert [event["token"] for event in fleet.events("server")] == ["of-ann"]


def test_each_owner_has_a_process_and_a_folder_that_no_other_can_reach(fleet):
    env = {"OWN": "${personFolder}", "TOKEN": "${secret:T}"}
    shared = fleet.server("common", tools=[tool("try")], prefix="shared_")
    master = fleet.standalone({"dev.mcp.json": toolset(personal(fleet, env=env), shared)})
    ann, bob = two_keys(master)
    set_secret(master, ann, "T", "of-ann")
    own = master.call_json("dev", "environment", key=ann)
    note = f"{own['OWN']}/note"
    assert master.call_json("dev", "try", {"attempts": [["create", note]]}, key=ann) == [["create", note]]
    set_secret(master, bob, "T", own["OWN"])  # A path in a server's `env` is one that it may usually write.
    attempts = [
        *(
            ["read", note],
            ["create", f"{own['OWN']}/planted"],
            ["create", f"{own['XDG_CACHE_HOME']}/planted"],
        ),
        *(["create", f"{own['TMPDIR']}/planted"], ["read", f"/proc/{pid_of(master, ann)}/environ"]),
    ]
    assert master.call_json("dev", "shared_try", {"attempts": attempts}, key=ann) == []
    # Many servers keep their data in one of these, where it would be every owner's.
    attempts += [
        ["create", f"{folder}/hostler-test-note"]
        for folder in (
            "/tmp",
            "$HOME/.cache",
            "$HOME/.npm",
            fleet.server()["definition"]["args"][1].rpartition("/")[0],
        )
    ]
    assert master.call_json("dev", "try", {"attempts": attempts}, key=bob) == []
    assert pid_of(master, ann) == pid_of(master, ann) != pid_of(master, bob)
    master.stop()
    master.start()
    assert master.call_json("dev", "try", {"attempts": [["read", note]]}, key=ann) == [["read", note]]


def test_a_personal_servers_output_and_failure_are_its_owners_alone(fleet):
    models = {
        "dev.mcp.json": toolset(personal(fleet)),
        "bad.mcp.json": toolset(personal(fleet, "bad", mode="exit", env={"TOKEN": "${secret:T}"})),
    }
    master = fleet.standalone(models)
    ann, bob = two_keys(master)
    other = pid_of(master, bob)
    assert master.try_call("dev", "crash", {"tag": "private words"}, key=ann).status_code == 502
    assert pid_of(master, ann) and pid_of(master, bob) == other
    set_secret(master, ann, "T", "of-ann-7f3a")
    failed = master.mcp("bad", "tools/list", key=ann)
    assert failed.status_code == 502 and "cannot start with [redacted]" in failed.text
    shown = [master.get(f"/router/v1/{route}").text for route in ("models", "requests")]
    shown += [master.get("/router/v1/logs", model=name).text for name in ("dev", "bad")]
    assert not any(
        words in text for text in (*shown, master.log) for words in ("private words", "cannot start")
    )


def test_a_server_that_did_not_start_tells_its_owner_why_beside_those_that_did(fleet):
    unset = personal(fleet, "hub", env={"TOKEN": "${secret:HUB}"})
    servers = toolset(personal(fleet, "bad", mode="exit", scope="person"), unset, personal(fleet))
    master = fleet.standalone({"dev.mcp.json": servers})
    ann = master.add_key("ann")
    assert {"set_up_dev_bad", "set_up_dev_hub", "whoami"} <= set(master.tool_names("dev", key=ann))
    why = master.try_call("dev", "set_up_dev_bad", key=ann)
    assert why.status_code == 502 and "cannot start with" in why.text and pid_of(master, ann)


def test_a_slow_first_start_is_waited_for_while_no_other_server_is_of_use(fleet):
    unset = personal(fleet, "hub", env={"TOKEN": "${secret:HUB}"})
    servers = toolset(personal(fleet, mode="slow", scope="person"), unset)
    master = fleet.standalone({"dev.mcp.json": servers}, limits={"tool_start_timeout": "50ms"})
    ann, bob = two_keys(master)
    early = master.try_call("dev", "whoami", key=ann)
    assert early.status_code == 503 and "mine is still starting" in early.text
    master.edit(limits={"tool_start_timeout": 2})
    master.admin("reload").raise_for_status()
    listing = fleet.later(master.tool_names, "dev", key=bob)
    until(lambda: master.log.count("slow to start") == 2)
    fleet.open("server")
    assert "whoami" in listing.result()


def test_personal_servers_are_bounded_and_the_longest_idle_gives_way(fleet):
    master = fleet.standalone({"dev.mcp.json": toolset(personal(fleet))}, limits={"max_personal_servers": 2})
    ann, bob, cid = (master.add_key(name) for name in ("ann", "bob", "cid"))
    first, second = pid_of(master, ann), pid_of(master, bob)
    pid_of(master, ann)
    pid_of(master, cid)
    assert is_alive(first) and not is_alive(second)
    assert "whoami" in master.tool_names("dev", key=bob) and len(fleet.events("server")) == 3

    busy = [fleet.later(master.call, "dev", "wait", {"gate": "go"}, key=key) for key in (ann, cid)]
    fleet.wait_for("tool", 2, name="wait")
    master.edit(limits={"tool_start_timeout": "20ms"})
    master.admin("reload").raise_for_status()
    full = master.try_call("dev", "whoami", key=bob)
    assert full.status_code == 503 and "limits.max_personal_servers" in full.text
    master.edit(limits={"tool_start_timeout": 10})
    master.admin("reload").raise_for_status()
    waiting = fleet.later(pid_of, master, bob)
    fleet.open("go")
    assert all(call.result() for call in (*busy, waiting)) and len(fleet.survivors()) == 2


def test_more_owners_than_places_are_all_served(fleet):
    servers = personal(fleet), personal(fleet, "other", scope="person", prefix="other_")
    master = fleet.standalone({"dev.mcp.json": toolset(*servers)}, limits={"max_personal_servers": 3})
    calls = [fleet.later(pid_of, master, master.add_key(f"key-{number}")) for number in range(8)]
    assert len({call.result() for call in calls}) == 8 and len(fleet.survivors()) <= 3


def test_an_idle_server_stops_and_a_busy_one_does_not(fleet):
    master = fleet.standalone(
        {"dev.mcp.json": toolset(personal(fleet))}, limits={"personal_idle_timeout": "100ms"}
    )
    ann, bob = two_keys(master)
    busy = fleet.later(master.call, "dev", "wait", {"gate": "go"}, key=ann)
    fleet.wait_for("tool", name="wait")
    idle = pid_of(master, bob)
    until(lambda: not is_alive(idle))
    fleet.open("go")
    assert not busy.result().get("isError") and pid_of(master, bob) != idle


def test_an_edit_restarts_only_the_personal_servers_that_it_changes(fleet):
    server = personal(fleet)
    master = fleet.standalone({"dev.mcp.json": toolset(server)})
    pid = pid_of(master, key := master.add_key("ann"))
    server["definition"] |= {"prefix": "my_"}
    master.write_model("dev.mcp.json", toolset(server))
    until(lambda: "my_whoami" in master.tool_names("dev", key=key))
    assert master.call_json("dev", "my_whoami", key=key)["pid"] == pid
    server["definition"] |= {"env": {"MODE": "new"}}
    master.write_model("dev.mcp.json", toolset(server))
    until(lambda: not is_alive(pid))
    pid = master.call_json("dev", "my_whoami", key=key)["pid"]
    (master.models / "dev.mcp.json").unlink()
    until(lambda: not is_alive(pid))


def test_a_personal_server_serves_prompts_and_is_ranked_through_a_model_that_uses_its_toolset(fleet):
    offers = {"capabilities": ["tools", "prompts"], "prompts": [{"name": "greet", "gives": "hi"}]}
    server = fleet.server("mine", tools=[tool("whoami", "Tells the process")], offers=offers, scope="Person")
    models = {"dev.mcp.json": toolset(server), "M": {"router_toolsets": ["dev"]}}
    master = fleet.standalone(models, limits={"personal_idle_timeout": "100ms"})
    key = master.add_key("ann")
    assert (
        "prompts" in master.ask("M", "initialize", {"protocolVersion": "2025-11-25"}, key=key)["capabilities"]
    )
    assert fleet.events("server") == [] and master.search("M", "which process", key=key) == ["whoami"]
    until(lambda: not fleet.survivors())
    assert [prompt["name"] for prompt in master.ask("M", "prompts/list", key=key)["prompts"]] == ["greet"]
    assert master.ask("M", "resources/list", key=key) == {"resources": []}


def test_a_backend_is_never_left_to_share_a_personal_server(fleet):
    servers = personal(fleet), personal(fleet, "hub", env={"TOKEN": "${secret:T}"})
    master = fleet.standalone({"M": fleet.with_tools(*servers, host="llama")})
    errors = master.row(public_id="M")["tool_errors"]
    assert all('"router_mcp_host": "node"' in errors[name] for name in ("mine", "hub"))


def test_a_persons_keys_share_a_process_which_ends_with_them_also_on_a_node_that_was_away(fleet, provider):
    master, node = (
        fleet.master(auth=sign_on(provider)),
        fleet.node("a", {"dev.mcp.json": toolset(personal(fleet))}),
    )
    ann, bob = (Browser(master.url, name).sign_in() for name in ("ann", "bob"))
    pid, other = pid_of(master, ann.add_key("one")), pid_of(master, bob.add_key())
    assert pid_of(master, ann.add_key("two")) == pid != other
    ann.send("DELETE", "/router/v1/me/keys/one").raise_for_status()
    master.command("person", "remove", "ann")
    people = node.folder / "router-store/people"
    until(lambda: not is_alive(pid) and len(list(people.glob("removed-*"))) == 1)
    assert is_alive(other)
    node.stop()
    master.command("person", "remove", "bob")
    node.start()
    until(lambda: len(list(people.glob("removed-*"))) == 2)
