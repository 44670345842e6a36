"""The master as the authorization server of MCP clients."""

import json
import socket
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import trustme

from hostler_master.oauth import client_documents
from tests.fakes.provider import FakeProvider
from tests.support.fleet import toolset
from tests.support.people import GROUPS, REDIRECT, Browser, McpClient, query_of, sign_on
from tests.support.router import bearer, rpc_request


@pytest.fixture(scope="module")
def master(shared_fleet):
    with FakeProvider() as provider:
        for name, group in (("ann", "staff"), ("bob", "staff"), ("rex", "staff"), ("ivy", "interns")):
            provider.set_account(name, [group])
        models = {f"{name}.mcp.json": toolset(shared_fleet.server()) for name in ("dev", "my wiki")}
        yield shared_fleet.standalone(models, auth=sign_on(provider, {**GROUPS, "interns": None}))


@pytest.fixture
def ann(master):
    return Browser(master.url, "ann")


@pytest.fixture
def client(master):
    return McpClient(master.url, "dev")


def error_of(reply):
    return reply.status_code, reply.json()["error"]


def test_a_401_leads_to_the_metadata_and_a_key_still_works(master):
    refused = master.http.post("/router/mcp/my wiki?mode=search", json={})
    address = f"{master.url}/.well-known/oauth-protected-resource/router/mcp/my%20wiki"
    assert refused.status_code == 401
    assert refused.headers["www-authenticate"] == f'Bearer resource_metadata="{address}", scope="tools"'
    resource = httpx.get(address).json()
    assert (resource["resource"], resource["authorization_servers"]) == (
        f"{master.url}/router/mcp/my%20wiki",
        [master.url],
    )
    server = master.http.get("/.well-known/oauth-authorization-server").json()
    assert server["issuer"] == master.url and server["code_challenge_methods_supported"] == ["S256"]
    listing = master.post("/router/mcp/my wiki", rpc_request("tools/list")[0], headers=bearer("admin"))
    assert listing.json()["result"]["tools"] == master.tools("my wiki")
    weak = master.post("/router/mcp/dev", {})
    assert weak.status_code == 403 and 'error="insufficient_scope"' in weak.headers["www-authenticate"]


def test_a_token_is_good_for_its_own_endpoint_alone(master, ann, client):
    answer = query_of(ann.consent(client.authorization_url(scope="openid offline_access")))
    assert (answer["state"], answer["iss"]) == ("s 1", master.url)
    tokens = client.exchange(answer["code"]).json()
    assert (
        client.ask(tokens).status_code
        == client.ask(tokens, f"{client.resource}?mode=search").status_code
        == 200
    )
    for path in (
        "/router/mcp/my wiki",
        "/router/mcp?model=dev",
        "/router/v1/tools/select",
        "/v1/chat/completions",
    ):
        assert client.ask(tokens, master.url + path).status_code == 401, path
    assert client.ask(tokens, f"{client.resource}?model=my wiki").status_code == 400
    assert client.ask({"access_token": tokens["refresh_token"]}).status_code == 401
    assert not any(secret in master.log for secret in (answer["code"], tokens["access_token"]))


def test_the_consent_page_shows_a_clients_words_as_text_and_can_be_denied(master, ann, client):
    client.client_id = client.register(
        client_name="<script>x</script>", redirect_uris=["https://app.example.com/cb"]
    ).json()["client_id"]
    page = ann.follow(client.authorization_url(redirect_uri="https://app.example.com/cb"))
    assert "&lt;script&gt;x" in page.text and "<script" not in page.text and "app.example.com" in page.text
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert query_of(ann.answer(page, "deny").headers["location"]) == {
        "error": "access_denied",
        "state": "s 1",
        "iss": master.url,
    }


def test_only_the_session_that_was_asked_can_consent_and_only_from_the_page(master, ann, client):
    page, bob = ann.follow(client.authorization_url()), Browser(master.url, "bob").sign_in()
    assert bob.answer(page).status_code == 400
    assert ann.answer(page, headers={"Origin": "https://evil.example.com"}).status_code == 403
    assert ann.answer(page).status_code == 303
    assert "has the right `tools`" in Browser(master.url, "ivy").follow(client.authorization_url()).text


@pytest.mark.parametrize(
    "changes",
    [
        {"redirect_uri": "http://127.0.0.1:33418/other"},
        {"redirect_uri": "http://127.0.0.1:33418/callback?next=x"},
        {"redirect_uri": "https://evil.example.com/callback"},
        {"redirect_uri": "http://127.0.0.1:1@evil.example.com/callback"},
        {"resource": "https://other.example.com/router/mcp/dev"},
        {"code_challenge": None},
        {"code_challenge": "short"},
        {"code_challenge_method": "plain"},
        {"response_type": "token"},
        {"client_id": "unknown"},
    ],
    ids=str,
)
def test_a_wrong_authorization_request_sends_the_browser_nowhere(master, ann, client, changes):
    reply = ann.sign_in().http.get(client.authorization_url(**changes))
    assert reply.status_code == 400 and "location" not in reply.headers and "<form" not in reply.text


def test_a_client_on_loopback_may_use_any_port(ann, client):
    redirect = "http://127.0.0.1:50123/callback"
    code = query_of(ann.consent(client.authorization_url(redirect_uri=redirect)))["code"]
    assert client.exchange(code).status_code == 400
    assert client.exchange(code, redirect_uri=redirect).status_code == 200


@pytest.mark.parametrize(
    ("uri", "status"),
    [
        ("cursor://anysphere.cursor-mcp/oauth/callback", 201),
        ("https://claude.ai/api/mcp/auth_callback", 201),
        ("http://localhost:8787/callback", 201),
        ("http://app.example.com/callback", 400),
        ("javascript:alert(1)", 400),
        ("data:text/html,x", 400),
        ("https://app.example.com/callback#part", 400),
        ("https://app.example.com/" + "x" * 2000, 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_client_can_register_only_a_safe_redirect(client, uri, status):
    assert client.register(redirect_uris=[uri]).status_code == status


def test_a_code_needs_its_own_verifier_redirect_resource_and_client(master, ann, client):
    code = client.code_from(ann)
    for changes, error in (
        ({"code_verifier": "x" * 43}, "invalid_grant"),
        ({"redirect_uri": "http://127.0.0.1:33418/other"}, "invalid_request"),
        ({"resource": f"{master.url}/router/mcp/my%20wiki"}, "invalid_target"),
        ({"client_id": McpClient(master.url, "dev").client_id}, "invalid_grant"),
    ):
        assert error_of(client.exchange(code, **changes)) == (400, error), changes
    assert error_of(client.refresh({"refresh_token": code})) == (400, "invalid_grant")
    assert client.exchange(code).status_code == 200


def test_a_code_that_comes_twice_ends_its_tokens(ann, client):
    tokens = client.exchange(code := client.code_from(ann)).json()
    assert error_of(client.exchange(code)) == (400, "invalid_grant")
    assert client.ask(tokens).status_code == 401 and error_of(client.refresh(tokens)) == (
        400,
        "invalid_grant",
    )


def test_a_refresh_token_that_comes_twice_ends_its_successors(ann, client):
    first = client.tokens_from(ann)
    second = client.refresh(first).json()
    assert (client.ask(first).status_code, client.ask(second).status_code) == (401, 200)
    assert error_of(client.refresh(first)) == (400, "invalid_grant")
    assert client.ask(second).status_code == 401 and error_of(client.refresh(second)) == (
        400,
        "invalid_grant",
    )


def test_of_many_exchanges_at_once_at_most_one_gets_tokens(shared_fleet, ann, client):
    code = client.code_from(ann)
    replies = [shared_fleet.later(client.exchange, code) for _ in range(8)]
    assert sorted(reply.result().status_code for reply in replies)[1:] == [400] * 7


def test_a_client_with_a_secret_must_show_it(ann, client):
    registered = client.register(token_endpoint_auth_method=None).json()
    client.client_id = registered["client_id"]
    code = client.code_from(ann)
    assert error_of(client.exchange(code, client_secret="guess")) == (401, "invalid_client")
    assert client.exchange(code, client_secret=registered["client_secret"]).status_code == 200


def test_tokens_and_codes_expire(fleet, provider):
    fleet.shorten(access_token=0)
    master = fleet.standalone({"dev.mcp.json": toolset(fleet.server())}, auth=sign_on(provider))
    ann, client = Browser(master.url, "ann"), McpClient(master.url, "dev")
    tokens = client.tokens_from(ann)
    expired = client.ask(tokens)
    assert "has expired" in expired.text and 'error="invalid_token"' in expired.headers["www-authenticate"]
    assert client.refresh(tokens).status_code == 200
    master.stop()
    fleet.shorten(authorization_code=0)
    master.timings = fleet.timings
    master.start()
    assert error_of(client.exchange(client.code_from(ann))) == (400, "invalid_grant")


def test_a_person_the_client_or_an_admin_can_end_a_grant(master, client):
    rex, bob = Browser(master.url, "rex"), Browser(master.url, "bob").sign_in()
    first, second, third, fourth = (client.tokens_from(rex) for _ in range(4))
    listed = rex.listed("me/clients")
    assert [(row["name"], row["model"]) for row in listed] == [("Editor", "dev")] * 4
    assert bob.send("DELETE", f"/router/v1/me/clients/{listed[0]['id']}").status_code == 404
    rex.send("DELETE", f"/router/v1/me/clients/{listed[0]['id']}").raise_for_status()
    client.post("revoke", token=second["refresh_token"]).raise_for_status()
    client.post("revoke", token=third["access_token"]).raise_for_status()
    assert [client.ask(each).status_code for each in (first, second, third, fourth)] == [401, 401, 401, 200]
    master.http.delete("/router/v1/people/rex", headers=bearer("admin")).raise_for_status()
    assert client.ask(fourth).status_code == 401 and error_of(client.refresh(fourth)) == (
        400,
        "invalid_grant",
    )


def test_for_a_client_that_names_no_resource_the_person_chooses_the_model(master, ann, client):
    page = ann.follow(client.authorization_url(resource=None))
    assert '<option value="my wiki">' in page.text and ann.answer(page, model="other").status_code == 400
    code = query_of(ann.answer(page, model="dev").headers["location"])["code"]
    tokens = client.exchange(code, resource="").json()
    assert [
        client.ask(tokens, f"{master.url}/router/mcp/{name}").status_code for name in ("dev", "my wiki")
    ] == [200, 401]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_a_clients_metadata_is_never_fetched_from_a_private_address(master, ann, host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = McpClient(master.url, "dev", f"https://{host}:{listener.getsockname()[1]}/client.json")
        reply = ann.follow(client.authorization_url())
        assert reply.status_code == 400 and "public address" in reply.text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture
def documents(monkeypatch):
    """A server of client documents on loopback, which the master is made to take for a public one."""
    authority, served = trustme.CA(), {}
    trusting, serving = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").configure_cert(serving)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in served else 302)
            self.send_header("Location", "/good.json")
            self.end_headers()
            self.wfile.write(json.dumps(served.get(self.path)).encode())

        def log_message(self, *_):
            pass

    async def tls_context():
        return trusting

    monkeypatch.setattr(client_documents, "is_public", lambda host: True)
    monkeypatch.setattr(client_documents, "tls_context", tls_context)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = serving.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", served
        server.shutdown()


def test_a_client_may_be_known_by_its_metadata_document(master, ann, documents):
    origin, served = documents
    good = {"client_id": f"{origin}/good.json", "client_name": "Agent", "redirect_uris": [REDIRECT]}
    served |= {"/good.json": good, "/other.json": good, "/large.json": {**good, "more": "x" * 20_000}}
    client = McpClient(master.url, "dev", good["client_id"])
    assert "Agent (127.0.0.1)" in ann.follow(client.authorization_url()).text
    assert client.ask(client.refresh(client.tokens_from(ann)).json()).status_code == 200
    assert ann.follow(client.authorization_url(redirect_uri="https://evil.example.com/")).status_code == 400
    for name, cause in (("other", "another client ID"), ("large", "over 16 KiB"), ("moved", "HTTP 302")):
        assert cause in ann.follow(client.authorization_url(client_id=f"{origin}/{name}.json")).text
