"""People at a browser, as far as HTTP goes, and the providers that they sign in at."""

import base64
import hashlib
import html
import re
import secrets
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx

from tests.fakes.provider import CLIENT_ID, CLIENT_SECRET
from tests.support.processes import free_port, until
from tests.support.router import bearer, rpc_request

GROUPS = {"staff": {"allow": "inference,tools"}, "admins": {"allow": "admin"}}
REDIRECT = "http://127.0.0.1:33418/callback"


def sign_on(provider, groups=None, **settings):
    """The `auth` section for a master."""
    client = {"issuer": provider.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    return {"oidc": {**client, "groups": groups or GROUPS, **settings}}


def query_of(url):
    return dict(parse_qsl(urlsplit(str(url)).query))


def text_of(result):
    return result["content"][0]["text"]


def link_in(result):
    assert result["isError"], result
    return re.search(r"/ui/#connect=(\S+)", text_of(result))[1]


class RealProvider:
    """`oidc-provider`, with the fake's controls. `site` is the master's URL."""

    def __init__(self, fleet, node_program, site):
        port, script = free_port(), Path(__file__).parents[1] / "real/provider.mjs"
        self.url = f"http://127.0.0.1:{port}"
        self.mcp_url = f"{self.url}/mcp"
        self.process = fleet.helper(
            [node_program, script, str(port), CLIENT_SECRET, f"{site}/router/auth/callback"]
        )
        until(self._is_up, 60)

    def _is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/jwks")

    def set_account(self, subject, groups):
        claims = {"groups": groups, "preferred_username": subject, "email": f"{subject}@example.com"}
        httpx.put(f"{self.url}/accounts/{subject}", json=claims).raise_for_status()

    def delete_account(self, subject):
        httpx.delete(f"{self.url}/accounts/{subject}").raise_for_status()


class Browser:
    """One person's cookies. With a `key`, it is a dashboard that has been unlocked with that."""

    def __init__(self, url, subject, key=None):
        self.url, self.subject = url, subject
        self.http = httpx.Client(timeout=60, verify=False, limits=httpx.Limits(max_keepalive_connections=0))
        origin = "{0.scheme}://{0.netloc}".format(urlsplit(url))
        self.headers = {"Origin": origin, **(bearer(key) if key else {})}

    def follow(self, url, stop_at="\0"):
        """Follows redirects, and fills in the provider's form. Gives the last reply, or `stop_at`."""
        reply = self.http.get(url)
        while True:
            if reply.is_redirect:
                if stop_at in str(target := reply.next_request.url):
                    return str(target)
                reply = self.http.get(target)
            elif 'name="login"' in reply.text:
                reply = self.http.post(reply.url, data={"login": self.subject})
            else:
                return reply

    def try_to_sign_in(self):
        return self.follow(f"{self.url}/router/auth/login")

    def sign_in(self):
        reply = self.try_to_sign_in()
        assert (reply.status_code, str(reply.url)) == (200, f"{self.url}/ui/"), reply.text
        return self

    def send(self, method, path, body=None, **options):
        """Sends a request as the dashboard's own script would."""
        return self.http.request(method, self.url + path, json=body, **{"headers": self.headers, **options})

    def listed(self, route, **query):
        return self.send("GET", f"/router/v1/{route}", params=query).raise_for_status().json()["data"]

    def add_key(self, name="laptop", allow="inference,tools", **settings):
        reply = self.send("POST", "/router/v1/me/keys", {"name": name, "allow": allow, **settings})
        assert reply.status_code == 200, reply.text
        return reply.json()["key"]

    def set_secret(self, name, value):
        self.send("PUT", f"/router/v1/me/secrets/{name}", {"value": value}).raise_for_status()

    def connect(self, **wanted):
        """Connects an upstream server, given its `id` or an error's `link`."""
        begun = self.send("POST", "/router/v1/me/connections", wanted)
        assert begun.status_code == 200, begun.text
        reply = self.follow(begun.json()["url"])
        assert (reply.status_code, reply.url.fragment) == (200, "account"), reply.text

    def consent(self, url, answer="allow", **fields):
        """Opens a client's authorization URL, and gives the URL that the browser is then sent to."""
        reply = self.answer(self.follow(url), answer, **fields)
        assert reply.status_code == 303, reply.text
        return reply.headers["location"]

    def answer(self, page, answer="allow", headers=None, **fields):
        assert page.status_code == 200, page.text
        action, request = (
            html.unescape(re.search(pattern, page.text)[1])
            for pattern in ('action="(.*?)"', 'name="request" value="(.*?)"')
        )
        form = {"request": request, "answer": answer, **fields}
        return self.http.post(action, data=form, headers=self.headers if headers is None else headers)


class McpClient:
    """An MCP client's side of OAuth, a step at a time, so that a test can get any of them wrong."""

    def __init__(self, url, model, client_id=None):
        self.url, self.resource = url, f"{url}/router/mcp/{model}"
        self.verifier = secrets.token_urlsafe(48)
        self.client_id = client_id or self.register().raise_for_status().json()["client_id"]

    def register(self, **changes):
        metadata = {
            "client_name": "Editor",
            "redirect_uris": [REDIRECT],
            "token_endpoint_auth_method": "none",
        }
        return httpx.post(f"{self.url}/router/oauth/register", json=metadata | changes, verify=False)

    def authorization_url(self, **changes):
        challenge = base64.urlsafe_b64encode(hashlib.sha256(self.verifier.encode()).digest()).rstrip(b"=")
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": REDIRECT,
            "state": "s 1",
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
            "resource": self.resource,
        }
        given = {name: value for name, value in (query | changes).items() if value is not None}
        return str(httpx.URL(f"{self.url}/router/oauth/authorize", params=given))

    def code_from(self, browser):
        return query_of(browser.consent(self.authorization_url()))["code"]

    def exchange(self, code, **changes):
        form = {"code": code, "code_verifier": self.verifier, "redirect_uri": REDIRECT}
        return self.post("token", grant_type="authorization_code", **form | changes)

    def refresh(self, tokens, **changes):
        return self.post(
            "token", grant_type="refresh_token", refresh_token=tokens["refresh_token"], **changes
        )

    def tokens_from(self, browser):
        return self.exchange(self.code_from(browser)).raise_for_status().json()

    def post(self, endpoint, url=None, **form):
        form = {"client_id": self.client_id, "resource": self.resource, **form}
        return httpx.post(f"{url or self.url}/router/oauth/{endpoint}", data=form, verify=False)

    def ask(self, tokens, url=None):
        body, _ = rpc_request("tools/list")
        return httpx.post(
            url or self.resource, json=body, headers=bearer(tokens["access_token"]), verify=False
        )
