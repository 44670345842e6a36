"""Upstream MCP servers that ask for OAuth. Each owner connects for themselves."""

import pytest

from tests.fakes.provider import CLIENT_ID, CLIENT_SECRET
from tests.support.fleet import tool
from tests.support.people import Browser, link_in, text_of
from tests.support.processes import until


def start(fleet, provider, **entry):
    servers = {
        "cloud": {"url": provider.mcp_url, **entry},
        "local": fleet.server(tools=[tool("echo")])["definition"],
    }
    master, _ = fleet.cluster({"dev.mcp.json": {"mcpServers": servers}})
    keys = [master.add_key(name) for name in ("ann", "bob")]
    return master, *(Owner(master, name, key) for name, key in zip(("ann", "bob"), keys, strict=True))


class Owner(Browser):
    def __init__(self, master, name, key):
        super().__init__(master.url, name, key)
        self.master, self.key = master, key

    def call(self, name="account"):
        return self.master.call("dev", name, key=self.key)

    def connect_by_link(self):
        self.connect(link=link_in(self.call()))
        return self


@pytest.mark.parametrize("entry", [{}, {"oauth": True}, {"scope": "person"}], ids=str)
def test_each_owner_connects_once_and_sees_only_their_own(fleet, provider, entry):
    master, ann, bob = start(fleet, provider, **entry)
    ann.connect_by_link()
    assert text_of(ann.call()) == "ann" and link_in(bob.call())
    assert master.tool_names("dev", key=bob.key) == ["echo", "set_up_dev_cloud"]
    bob.connect_by_link()
    assert [text_of(each.call()) for each in (ann, bob, ann)] == ["ann", "bob", "ann"]
    assert master.tool_names("dev", key=bob.key) == ["account", "echo", "files_of_bob", "publish"]
    assert master.search("dev", "files of ann", key=ann.key) == ["files_of_ann"]
    assert master.search("dev", "files of ann", key=bob.key) == ["files_of_bob"]
    assert "Unknown tool" in master.try_call("dev", "files_of_ann", key=bob.key).text
    assert master.row(public_id="dev")["tool_errors"] == {}
    for router in fleet.routers:
        router.stop()
    for router in fleet.routers:
        router.start()
    master.row(public_id="dev", available=True)
    assert text_of(ann.call()) == "ann"
    stored = (master.folder / "router-store/hostler.db").read_bytes().decode("latin-1")
    assert not any(token in text for token in provider.access_tokens for text in (stored, master.log))


def test_the_dashboard_lists_a_server_before_any_call_and_can_disconnect_it(fleet, provider):
    _, ann, bob = start(fleet, provider)
    [row] = until(lambda: ann.listed("me/connections"))
    assert (row["name"], row["host"], row["is_connected"]) == ("cloud", "127.0.0.1", False)
    ann.connect(id=row["id"])
    assert [each.listed("me/connections")[0]["is_connected"] for each in (ann, bob)] == [True, False]
    assert text_of(ann.call()) == "ann"
    ann.send("DELETE", f"/router/v1/me/connections/{row['id']}").raise_for_status()
    assert link_in(ann.call()) and provider.access_tokens == {}


def test_a_link_and_an_authorization_work_only_for_whoever_asked(fleet, provider):
    _, ann, bob = start(fleet, provider)
    link = link_in(ann.call())
    assert bob.send("POST", "/router/v1/me/connections", {"link": link}).status_code == 403
    assert ann.send("POST", "/router/v1/me/connections", {"link": link[:-5]}).status_code == 400
    # Ann passes on the address at which Bob would sign in to his own account, to get his token.
    address = ann.send("POST", "/router/v1/me/connections", {"link": link}).json()["url"]
    assert bob.follow(address).status_code == 403
    bob.send("POST", "/router/v1/me/connections", {"link": link_in(bob.call())}).raise_for_status()
    assert bob.follow(address).status_code == 400
    assert link_in(ann.call()) and link_in(bob.call()) and provider.access_tokens == {}


def test_a_token_that_expires_or_is_refused_is_refreshed_once(fleet, provider):
    provider.access_seconds = 1
    master, ann, _ = start(fleet, provider)
    ann.connect_by_link()
    provider.access_seconds = 3600
    until(lambda: text_of(ann.call()) == "ann" and provider.refreshes)
    assert provider.refreshes == ["ann"]
    provider.access_tokens.clear()
    calls = [fleet.later(ann.call) for _ in range(8)]
    assert [text_of(call.result()) for call in calls] == ["ann"] * 8 and provider.refreshes == ["ann"] * 2
    fleet.routers[1].stop()
    master.row(public_id="dev", available=False)
    fleet.routers[1].start()
    master.row(public_id="dev", available=True)
    provider.access_tokens.clear()
    assert "account" in master.tool_names("dev", key=ann.key) and provider.refreshes == ["ann"] * 3


def test_a_call_whose_refusal_is_late_is_not_cut_off_by_anothers(fleet, provider):
    master, ann, _ = start(fleet, provider)
    assert text_of(ann.connect_by_link().call()) == "ann"
    provider.access_tokens.clear()
    late = fleet.later(master.call, "dev", "account", {"late": True}, key=ann.key)
    until(lambda: provider.late_calls)
    early = fleet.later(ann.call)
    until(lambda: provider.refreshes)
    provider.late_answer.set()
    assert [text_of(call.result()) for call in (early, late)] == ["ann"] * 2 and provider.refreshes == ["ann"]


def test_an_outage_of_the_servers_sign_in_loses_no_connection_and_no_other_tool(fleet, provider):
    master, ann, _ = start(fleet, provider)
    assert text_of(ann.connect_by_link().call()) == "ann"
    provider.access_tokens.clear()
    provider.is_down = True
    refused = master.try_call("dev", "account", key=ann.key)
    assert refused.status_code == 503 and "out of reach" in refused.text
    assert not ann.call("echo").get("isError") and "echo" in master.tool_names("dev", key=ann.key)
    provider.is_down = False
    until(lambda: '"ann"' in master.try_call("dev", "account", key=ann.key).text)


def test_a_grant_that_the_server_has_ended_asks_to_connect_again(fleet, provider):
    _, ann, _ = start(fleet, provider)
    assert text_of(ann.connect_by_link().call()) == "ann"
    provider.access_tokens.clear()
    provider.delete_account("ann")
    link = link_in(ann.call())
    provider.set_account("ann", [])
    ann.connect(link=link)
    assert text_of(ann.call()) == "ann"


def test_a_tool_that_needs_another_scope_gets_a_link_that_asks_for_it(fleet, provider):
    _, ann, _ = start(fleet, provider)
    link = link_in(ann.connect_by_link().call("publish"))
    assert text_of(ann.call()) == "ann"
    ann.connect(link=link)
    assert text_of(ann.call("publish")) == "ann"


def test_a_server_without_registration_takes_the_client_in_its_entry(fleet, provider):
    provider.takes_registrations = False
    master, ann, _ = start(fleet, provider)
    refused = ann.send("POST", "/router/v1/me/connections", {"link": link_in(ann.call())})
    assert refused.status_code == 400 and f"must register {master.url}/router/auth/servers/" in refused.text
    entry = {"url": provider.mcp_url, "oauth": {"clientId": CLIENT_ID, "clientSecret": CLIENT_SECRET}}
    fleet.routers[1].write_model("dev.mcp.json", {"mcpServers": {"cloud": entry}})
    until(lambda: master.tool_names("dev", key=ann.key) == ["set_up_dev_cloud"])
    until(lambda: ann.send("POST", "/router/v1/me/connections", {"link": link_in(ann.call())}).is_success)
    assert text_of(ann.connect_by_link().call()) == "ann"
    provider.access_tokens.clear()
    assert text_of(ann.call()) == "ann"
    shown = [
        master.get(f"/router/v1/{route}").text for route in ("models", "me/connections", "dashboard/changes")
    ]
    assert not any(CLIENT_SECRET in text for text in (*shown, *(each.log for each in fleet.routers)))


@pytest.mark.parametrize("entry", [{"oauth": False}, {"headers": {"Authorization": "Bearer stale"}}], ids=str)
def test_a_server_that_is_not_to_use_oauth_reports_its_401(fleet, provider, entry):
    master, ann, _ = start(fleet, provider, **entry)
    assert master.tool_names("dev", key=ann.key) == ["echo"]
    assert "answered HTTP 401" in until(lambda: master.row(public_id="dev")["tool_errors"])["cloud"]
