"""Editing a key, and patterns that exclude."""

import json

import pytest

from tests.support.fleet import tool, toolset
from tests.support.processes import until
from tests.support.router import bearer


@pytest.fixture(scope="module")
def master(shared_fleet):
    server = shared_fleet.server(tools=[tool("read_notes"), tool("wipe_notes")])
    models = {"qwen": {"router_gpus": 0}, "billing": {"router_gpus": 0}, "notes.mcp.json": toolset(server)}
    master, _ = shared_fleet.cluster(models)
    shared_fleet.node("b", {"billing": {"contextsize": 1}})
    master.row(public_id="billing-2")
    return master


def edit(master, name, /, **changes):
    return master.http.patch(f"/router/v1/keys/{name}", json=changes, headers=bearer("admin"))


def models_of(master, key):
    return [model["id"] for model in master.get("/v1/models", key).json()["data"]]


def test_an_edit_keeps_the_secret_and_what_it_does_not_name(master):
    key = master.add_key("bot", "inference", models=["qwen"], requests_per_minute=1, expires="1d")
    assert [master.chat("qwen", key=key).status_code for _ in range(2)] == [200, 429]
    before = next(row for row in master.listed("keys") if row["name"] == "bot")
    after = edit(master, "bot", requests_per_minute=100).json()
    assert master.chat("qwen", key=key).status_code == 200 and "key" not in after
    assert all(after[field] == before[field] for field in ("allow", "models", "expires_at", "created_at"))
    cleared = edit(
        master, "bot", allow="inference,tools", models=None, requests_per_minute=None, expires=None
    )
    assert [cleared.json()[field] for field in ("models", "requests_per_minute", "expires_at")] == [None] * 3
    assert master.tool_names("notes", key=key) == ["read_notes", "wipe_notes"]
    assert "action=key_edit caller=admin key=bot requests_per_minute=100" in master.log


def test_an_edit_holds_for_a_secret_that_is_being_rotated_out_and_revives_none(master):
    ended = master.add_key("deploy")
    old = master.admin("keys/deploy/rotate", overlap="0").json()["key"]
    new = master.admin("keys/deploy/rotate").json()["key"]
    edit(master, "deploy", models="qwen").raise_for_status()
    assert models_of(master, old) == models_of(master, new) == ["qwen"]
    assert master.chat("qwen", key=ended).status_code == 401


def test_an_edit_renews_an_expired_key_but_not_a_revoked_one(master):
    key = master.add_key("intern", expires="1ms")
    until(lambda: master.chat("qwen", key=key).status_code == 401)
    assert edit(master, "intern", expires="1d").json()["state"] == "active"
    assert master.chat("qwen", key=key).status_code == 200
    master.revoke("intern")
    assert edit(master, "intern", expires="1d").status_code == 409
    assert [edit(master, name, expires="1d").status_code for name in ("admin", "nobody")] == [409, 404]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "nothing to change"),
        ({"name": "other"}, "name"),
        ({"allow": "admin"}, "patterns would not hold it"),
        ({"allow": "inference"}, "lacks the right `tools`"),
        ({"allow": None}, "allow"),
        ({"models": "!billing"}, "write *,!billing"),
        ({"models": "* !billing"}, "put a comma"),
        ({"models": "*,!"}, "excludes nothing"),
        ({"concurrency": 0}, "concurrency"),
        ({"concurrency": True}, "concurrency"),
    ],
    ids=str,
)
def test_an_edit_that_breaks_a_rule_changes_nothing(master, changes, cause):
    master.admin("keys", name="strict", allow="tools", tools="read_*")
    before = [row for row in master.listed("keys") if row["name"] == "strict"]
    reply = edit(master, "strict", **changes)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert [row for row in master.listed("keys") if row["name"] == "strict"] == before


def test_an_exclusion_wins_wherever_it_stands_and_covers_each_copy_of_the_model(master):
    for number, patterns in enumerate(("*,!billing", "! billing, *")):
        key = master.add_key(f"most-{number}", models=[patterns], tools=["!wipe_*", "*"])
        assert models_of(master, key) == ["qwen"]
        assert [master.chat(name, key=key).status_code for name in ("billing", "billing-2")] == [404, 404]
        assert master.tool_names("notes", key=key) == ["read_notes"]
        assert "Unknown tool" in master.try_call("notes", "wipe_notes", key=key).json()["error"]["message"]
        assert master.mcp("notes", "resources/list", key=key).json()["error"]["code"] == -32601


def test_the_command_edits_a_key_and_says_when_an_exclusion_matches_nothing(master):
    key = master.add_key("cli", concurrency=2, tokens_per_day=5)
    status, printed = master.command("key", "edit", "cli", "--models", "*,!Billing", "--concurrency", "8")
    assert status == 0 and "8 at once" in printed and "no model matches Billing" in printed
    flags = ["--models", "*", "--tokens-per-day", "none", "--expires", "never", "--json"]
    row = json.loads(master.command("key", "edit", "cli", *flags)[1])
    assert (row["models"], row["tokens_per_day"], row["concurrency"]) == (None, None, 8)
    assert master.chat("billing", key=key).status_code == 200
    assert (
        master.command("key", "edit", "cli")[0]
        == master.command("key", "edit", "cli", "--concurrency", "x")[0]
        == 1
    )
