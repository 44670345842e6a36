"""People, with two masters on one real PostgreSQL server, behind one address."""

import httpx
import pytest

from tests.support.fleet import tool, toolset
from tests.support.people import Browser, McpClient, link_in, sign_on, text_of
from tests.support.processes import Forked, until
from tests.support.router import bearer

PUBLIC_URL = "http://llm.example.test/ai"


class InTurn(httpx.BaseTransport):
    """A proxy at PUBLIC_URL that gives each request to the other master."""

    def __init__(self, masters):
        self._masters, self._count = masters, 0
        self._inner = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    def handle_request(self, request):
        if not str(request.url).startswith(PUBLIC_URL):
            return self._inner.handle_request(request)
        self._count += 1
        url = self._masters[self._count % 2].url + str(request.url).removeprefix(PUBLIC_URL)
        return self._inner.handle_request(
            httpx.Request(request.method, url, headers=request.headers, content=request.read())
        )


@pytest.fixture
def masters(postgres, fleet, provider):
    settings = {"cluster": {"store_url": postgres.url}, "server": {"public_url": PUBLIC_URL}}
    auth = sign_on(provider, recheck="200ms")
    masters = [fleet.router(name, "master", launch=Forked, auth=auth, **settings) for name in ("m1", "m2")]
    for started in [fleet.later(master.start) for master in masters]:
        started.result()
    hub = fleet.server("hub", tools=[tool("environment")], env={"TOKEN": "${secret:T}"})
    fleet.node(
        "a",
        {
            "dev.mcp.json": toolset(hub),
            "cloud.mcp.json": {"mcpServers": {"cloud": {"url": provider.mcp_url}}},
        },
    )
    return masters


@pytest.fixture
def ann(masters):
    browser = Browser(PUBLIC_URL, "ann")
    browser.http = httpx.Client(transport=InTurn(masters), timeout=60)
    return browser.sign_in()


def tokens_seen(masters, key):
    return [master.call_json("dev", "environment", key=key)["TOKEN"] for master in masters]


def test_what_one_master_issues_the_other_takes_at_once_and_a_removal_reaches_both(masters, ann, provider):
    key = ann.add_key()
    assert all(master.call("dev", "environment", key=key)["isError"] for master in masters)
    ann.set_secret("T", "first")
    assert tokens_seen(masters, key) == ["first"] * 2
    ann.set_secret("T", "second")
    until(lambda: tokens_seen(masters, key) == ["second"] * 2)

    client = McpClient(masters[0].url, "dev")
    client.url, client.resource = PUBLIC_URL, f"{PUBLIC_URL}/router/mcp/dev"
    code, client.url = client.code_from(ann), masters[1].url
    tokens = client.exchange(code).json()
    assert all(client.ask(tokens, f"{master.url}/router/mcp/dev").is_success for master in masters)

    # A refresh token that came twice would end her grant at the provider.
    until(lambda: len(provider.checks) > 10)
    assert tokens_seen(masters, key) == ["second"] * 2
    masters[0].http.delete("/router/v1/people/ann", headers=bearer("admin")).raise_for_status()
    for master in masters:
        until(lambda master=master: master.mcp("dev", "ping", key=key).status_code == 401)
        until(lambda master=master: "revoked" in client.ask(tokens, f"{master.url}/router/mcp/dev").text)


def test_an_upstream_token_is_refreshed_once_between_them(fleet, masters, ann, provider):
    key = ann.add_key()
    ann.connect(link=link_in(masters[0].call("cloud", "account", key=key)))
    assert [text_of(master.call("cloud", "account", key=key)) for master in masters] == ["ann"] * 2
    for round_number in (1, 2, 3):
        for token, grant in list(provider.access_tokens.items()):
            if "resource" in grant:
                del provider.access_tokens[token]
        calls = [fleet.later(master.call, "cloud", "account", key=key) for master in masters * 6]
        assert [text_of(call.result()) for call in calls] == ["ann"] * 12
        assert len(provider.refreshes) == round_number


def test_people_and_their_secrets_work_while_the_database_is_down(masters, ann, postgres):
    key = ann.add_key()
    ann.set_secret("T", "kept")
    assert tokens_seen(masters, key) == ["kept"] * 2
    postgres.stop()
    until(lambda: all(master.get("/router/v1/nodes").json()["store_error"] for master in masters))
    assert tokens_seen(masters, key) == ["kept"] * 2 and ann.listed("me/keys")
    assert ann.send("PUT", "/router/v1/me/secrets/T", {"value": "new"}).status_code == 503
    postgres.start()
