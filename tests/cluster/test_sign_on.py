"""Signing in at a provider, what groups give, and how access ends."""

import json

import httpx
import pytest

from tests.fakes.provider import CLIENT_SECRET, FakeProvider
from tests.support.fleet import tool, toolset
from tests.support.people import GROUPS, Browser, query_of, sign_on
from tests.support.processes import until
from tests.support.router import KEYS, content, tokens

MODELS = {name: {"router_gpus": 0} for name in ("qwen", "billing")}


@pytest.fixture(scope="module")
def idp():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture(scope="module")
def master(shared_fleet, idp):
    server = shared_fleet.server(tools=[tool("read_notes"), tool("wipe_notes")])
    groups = {
        **GROUPS,
        "interns": {"models": "*,!billing", "requests_per_minute": 3},
        "readers": {"allow": "tools", "models": "notes", "tools": "read_*"},
        "editors": {"allow": "tools", "models": "wiki"},
    }
    models = {**MODELS, "notes.mcp.json": toolset(server), "wiki.mcp.json": toolset(server)}
    origins = {"allowed_origins": ["https://chat.example.com"]}
    return shared_fleet.standalone(models, auth=sign_on(idp, groups), server=origins)


@pytest.fixture
def person(master, idp):
    def person(subject, *groups, **claims):
        idp.set_account(subject, list(groups), **claims)
        return Browser(master.url, subject)

    yield person
    idp.id_token_changes, idp.callback_changes = {}, {}


def chat(browser, model="qwen", **options):
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
    return browser.send("POST", "/v1/chat/completions", body, **options)


def state_of(master, name):
    return next((row["state"] for row in master.listed("people") if row["name"] == name), None)


def test_a_person_signs_in_chats_makes_a_key_and_signs_out(master, person):
    ann = person("ann", "staff").sign_in()
    cookie = next(each for each in ann.http.cookies.jar if each.name == "hostler_session")
    assert cookie.has_nonstandard_attr("HttpOnly") and cookie.get_nonstandard_attr("SameSite") == "lax"
    key = ann.add_key()
    assert content(chat(ann)) == content(master.chat("qwen", key=key)) == "solo"
    assert [(row["name"], bool(row["last_used_at"])) for row in ann.listed("me/keys")] == [
        ("ann:laptop", True)
    ]
    assert [(row["key"], row["requests"]) for row in ann.listed("usage")] == [("person:ann", 2)]
    assert master.chat("qwen", key=cookie.value).status_code == 401
    ann.send("DELETE", "/router/v1/me/session").raise_for_status()
    assert chat(ann, headers={**ann.headers, "Cookie": f"hostler_session={cookie.value}"}).status_code == 401
    assert master.chat("qwen", key=key).status_code == 200
    assert cookie.value not in master.log and CLIENT_SECRET not in master.log


def test_someone_in_no_listed_group_is_told_so_and_gets_nothing(master, person):
    eve = person("eve", "<b>contractors</b>", "Staff")
    reply = eve.try_to_sign_in()
    assert reply.status_code == 403 and "in no group that this router lists" in reply.text
    assert "&lt;b&gt;contractors" in reply.text and "contractors" not in master.log
    assert chat(eve).status_code == 401 and state_of(master, "eve") is None


def test_a_person_is_their_subject_and_never_their_address(master, person):
    claims = {"preferred_username": "sam", "email": "sam@example.com"}
    first, second = (person(subject, "staff", **claims).sign_in() for subject in ("1001", "1002"))
    first.add_key()
    assert second.listed("me/keys") == [] and state_of(master, "sam-2") == "active"
    assert second.send("DELETE", "/router/v1/me/keys/sam:laptop").status_code == 404
    renamed = person("1001", "staff", preferred_username="samuel", email="new@example.com").sign_in()
    assert [(row["name"], row["state"]) for row in renamed.listed("me/keys")] == [("sam:laptop", "active")]


@pytest.mark.parametrize(
    "changes",
    [
        {"aud": "another-client"},
        {"aud": ["hostler", "another-client"], "azp": "another-client"},
        {"iss": "https://other.example.com"},
        {"alg": "none"},
        {"alg": "HS256"},
        {"key": "someone else's"},
        {"exp": 1_000_000},
        {"nonce": "another"},
        {"sub": "someone-else"},
    ],
    ids=str,
)
def test_a_wrong_id_token_signs_nobody_in(master, person, idp, changes):
    mallory, idp.id_token_changes = person("mallory", "staff"), changes
    reply = mallory.try_to_sign_in()
    assert reply.status_code == 503 and "ID token" in reply.text
    assert chat(mallory).status_code == 401 and state_of(master, "mallory") is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"state": "é"}, "for another sign-in"),
        ({"iss": "https://other.example.com"}, "another issuer"),
        ({"iss": ""}, "another issuer"),
        ({"code": "guessed"}, "refused the sign-in"),
        ({"error": "access_denied"}, "access_denied"),
    ],
    ids=str,
)
def test_a_wrong_callback_signs_nobody_in(master, person, idp, changes, cause):
    mallory, idp.callback_changes = person("mallory", "staff"), changes
    assert cause in mallory.try_to_sign_in().text
    assert chat(mallory).status_code == 401 and state_of(master, "mallory") is None


def test_a_callback_works_once_and_only_in_the_browser_that_began(master, person):
    person("cid", "staff").sign_in()
    cid, victim = person("cid", "staff"), person("dora", "staff")
    callback = cid.follow(f"{master.url}/router/auth/login", stop_at="/router/auth/callback?")
    assert "began no sign-in" in victim.follow(callback).text
    victim.http.get(f"{master.url}/router/auth/login")
    assert "for another sign-in" in victim.follow(callback).text
    login_cookie = dict(cid.http.cookies)
    assert cid.follow(callback).status_code == 200
    victim.http.cookies = login_cookie
    assert "refused the sign-in" in victim.follow(callback).text and chat(victim).status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "https://evil.example.com"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "https://chat.example.com"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "none"},
    ],
    ids=str,
)
def test_another_page_can_change_nothing_with_a_session(master, person, headers):
    root = person("root", "staff", "admins").sign_in()
    for method, path, body in (
        ("POST", "/router/v1/me/keys", {"name": "stolen"}),
        ("POST", "/router/v1/keys", {"name": "stolen", "allow": "admin"}),
        ("PUT", "/router/v1/me/secrets/TOKEN", {"value": "theirs"}),
        ("POST", "/router/mcp/notes", {}),
        ("DELETE", "/router/v1/me/session", None),
    ):
        assert root.send(method, path, body, headers=headers).status_code == 403, path
    assert chat(root, headers=headers).status_code == 403 and chat(root).status_code == 200


def test_limits_go_by_person_over_all_their_keys_and_sessions(master, person):
    ivy = person("ivy", "interns").sign_in()
    keys = [ivy.add_key(name, "inference") for name in ("one", "two")]
    assert [master.chat("qwen", key=key).status_code for key in keys] == [200, 200]
    assert chat(ivy).status_code == 200
    refused = master.chat("qwen", key=ivy.add_key("three", "inference"))
    assert refused.status_code == 429 and "person:ivy, over all their keys" in refused.text


def test_a_persons_key_stays_within_their_rights(master, person):
    ian = person("ian", "interns").sign_in()
    for wanted, status in (({"allow": "admin"}, 403), ({"allow": "tools"}, 403), ({"concurrency": 99}, 400)):
        assert ian.send("POST", "/router/v1/me/keys", {"name": "wide", **wanted}).status_code == status
    issued = ian.send("POST", "/router/v1/me/keys", {"name": "wide", "models": "*,bill*"}).json()
    assert master.chat("billing", key=issued["key"]).status_code == 404
    assert "billing" not in json.dumps(issued) and "no model matches bill*" in issued["notes"][0]
    with_key = Browser(master.url, "ian", issued["key"])
    assert with_key.send("POST", "/router/v1/me/keys", {"name": "wider"}).status_code == 403
    assert master.admin("keys/ian:wide/rotate").status_code == 409  # An admin could then act as Ian.
    ian.send("DELETE", "/router/v1/me/keys/wide").raise_for_status()
    assert master.chat("qwen", key=issued["key"]).status_code == 401


def test_groups_add_up_and_none_widens_what_another_gives(master, person):
    key = person("max", "interns", "readers", "editors").sign_in().add_key()
    assert master.tool_names("notes", key=key) == ["read_notes"]
    assert master.tool_names("wiki", key=key) == ["read_notes", "wipe_notes"]
    assert "Unknown tool" in master.try_call("notes", "wipe_notes", key=key).text
    boss = person("boss", "interns", "admins").sign_in()
    assert boss.listed("keys") and chat(boss, "billing").status_code == 404
    assert [chat(boss).status_code for _ in range(3)] == [200, 200, 429]


def test_usage_can_be_read_by_group(fleet, provider):
    master = fleet.standalone(MODELS, auth=sign_on(provider))
    provider.set_account("bob", ["staff", "admins", "unlisted"])
    for name, chats in (("ann", 1), ("bob", 2)):
        browser = Browser(master.url, name).sign_in()
        assert all(chat(browser).is_success for _ in range(chats))
    master.chat("qwen").raise_for_status()
    by_group = {row["group"]: row["requests"] for row in master.listed("usage", by="group")}
    assert by_group == {"": 1, "admins": 2, "staff": 3}
    assert [row["key"] for row in master.listed("usage", group="admins")] == ["person:bob"]
    assert master.get("/router/v1/usage", group="Staff").status_code == 404
    assert "staff,3," in master.command("usage", "--by", "group", "--csv")[1]


def test_removing_a_person_ends_all_that_they_have_and_keeps_them_out(master, person):
    rex = person("rex", "staff").sign_in()
    key = rex.add_key()
    rex.set_secret("TOKEN", "of-rex")
    with master.stream("qwen", "one", {"gate": "never"}, key=key) as reply:
        stream = tokens(reply.iter_lines())
        assert next(stream) == "one"
        assert master.command("person", "remove", "rex") == (0, "removed rex\n")
        assert next(stream)["code"] == "key_revoked"
    assert master.chat("qwen", key=key).status_code == chat(rex).status_code == 401
    assert "has removed rex" in rex.try_to_sign_in().text
    assert "removed" in master.command("person", "list")[1]
    master.command("person", "readmit", "rex")
    assert master.chat("qwen", key=key).status_code == chat(rex).status_code == 401
    assert rex.sign_in().listed("me/secrets") == [] and master.chat("qwen", key=key).status_code == 401
    assert master.chat("qwen", key=rex.add_key()).status_code == 200


def test_the_provider_demotes_and_removes_people_without_their_signing_in(fleet, provider):
    groups = {**GROUPS, "interns": {"models": "qwen"}}
    master = fleet.standalone(MODELS, auth=sign_on(provider, groups, recheck="50ms"))
    ann = Browser(master.url, "ann").sign_in()
    key = ann.add_key()
    until(lambda: len(provider.checks) > 3)
    assert master.chat("billing", key=key).status_code == 200
    provider.set_account("ann", ["interns"])
    until(lambda: master.chat("billing", key=key).status_code == 404)
    assert (
        master.chat("qwen", key=key).status_code == 200
        and master.mcp("qwen", "ping", key=key).status_code == 403
    )
    provider.set_account("ann", [])
    until(lambda: master.chat("qwen", key=key).status_code == chat(ann).status_code == 403)
    provider.delete_account("ann")
    until(lambda: state_of(master, "ann") == "must sign in")
    assert master.chat("qwen", key=key).json()["error"]["code"] == "sign_in_needed"
    provider.set_account("ann", ["staff"])
    ann.sign_in()
    assert master.chat("billing", key=key).status_code == 200


def test_keys_work_while_the_provider_is_down_also_after_a_restart(fleet, provider):
    master = fleet.standalone(MODELS, auth=sign_on(provider, recheck="50ms"))
    ann = Browser(master.url, "ann").sign_in()
    key = ann.add_key()
    master.stop()
    provider.is_down = True
    master.start()
    until(lambda: provider.failed_requests > 3)
    assert master.chat("qwen", key=key).status_code == chat(ann).status_code == 200
    assert "answered HTTP 503" in Browser(master.url, "bob").try_to_sign_in().text
    assert master.log.count("people keep the access that they have") == 1
    provider.delete_account("ann")
    provider.is_down = False
    until(lambda: master.chat("qwen", key=key).status_code == 401)


def test_a_wrong_client_secret_is_named_and_signs_nobody_out(fleet, provider):
    master = fleet.standalone(MODELS, auth=sign_on(provider, recheck="50ms"))
    key = Browser(master.url, "ann").sign_in().add_key()
    master.edit(auth={"oidc": {"client_secret": "mistyped-secret"}})
    master.admin("reload").raise_for_status()
    assert "check client_id and client_secret" in Browser(master.url, "bob").try_to_sign_in().text
    until(lambda: "people keep the access" in master.log)
    assert master.chat("qwen", key=key).status_code == 200 and "mistyped-secret" not in master.log


def test_a_reload_changes_what_groups_give_and_another_issuer_is_other_people(fleet, provider, idp):
    master = fleet.standalone(MODELS, auth=sign_on(provider))
    key = Browser(master.url, "ann").sign_in().add_key()
    master.edit(auth={"oidc": {"groups": {"staff": {"models": "qwen"}}}})
    master.admin("reload").raise_for_status()
    assert [master.chat(name, key=key).status_code for name in MODELS] == [200, 404]
    master.edit(auth={"oidc": {"issuer": idp.url}})
    master.admin("reload").raise_for_status()
    idp.set_account("ann", ["staff"])
    assert Browser(master.url, "ann").sign_in().listed("me/keys") == []
    assert master.chat("qwen", key=key).status_code == 403


def test_sign_on_closes_the_routes_that_a_router_without_keys_leaves_open(fleet, provider):
    master = fleet.standalone(MODELS, auth={**sign_on(provider), "inference_keys": []})
    assert master.post("/v1/chat/completions", {"model": "qwen"}, headers={}).status_code == 401
    master.settings["auth"].pop("oidc")
    master.write_config()
    assert "routes would be open to anyone" in master.admin("reload").text


def test_a_session_expires(fleet, provider):
    fleet.shorten(session=1)
    master = fleet.standalone(MODELS, auth=sign_on(provider))
    ann = Browser(master.url, "ann").sign_in()
    headers = {**ann.headers, "Cookie": f"hostler_session={ann.http.cookies['hostler_session']}"}
    until(lambda: "session has expired" in chat(ann, headers=headers).text)


def test_a_provider_that_gives_no_refresh_token_is_asked_twice_and_then_warned_of(fleet, provider):
    provider.gives_refresh_tokens = False
    master = fleet.standalone(MODELS, auth=sign_on(provider))
    assert chat(Browser(master.url, "ann").sign_in()).status_code == 200
    assert "gave no refresh token for ann" in master.log


def test_addresses_and_cookies_follow_the_public_url_and_not_the_host_header(fleet, provider):
    master = fleet.standalone(
        auth=sign_on(provider), server={"public_url": "HTTPS://LLM.example.com:443/ai/"}
    )
    reply = httpx.get(f"{master.url}/router/auth/login", headers={"Host": "evil.example.com"})
    assert (
        query_of(reply.headers["location"])["redirect_uri"]
        == "https://llm.example.com/ai/router/auth/callback"
    )
    cookie = reply.headers["set-cookie"]
    assert cookie.startswith("__Secure-hostler_login=") and "Path=/ai/;" in cookie and "; Secure" in cookie
    assert "https://llm.example.com/ai/v1" in master.admin("keys", name="bot", allow="inference").text


def test_without_a_provider_there_is_no_sign_in(fleet):
    master = fleet.standalone()
    assert "Sign-on is off" in master.http.get("/router/auth/login").text
    assert master.http.get("/.well-known/oauth-authorization-server").status_code == 404
    assert master.http.post("/router/mcp/M").headers["www-authenticate"] == "Bearer"
    assert master.get("/router/v1/dashboard/visitor", KEYS["admin"]).json()["sign_in_url"] is None
