"""Every route, tried with every right."""

import asyncio
import re

import pytest

from hostler_common.config.file import read_config
from hostler_common.config.reloading import LiveConfig
from hostler_master.api.app import route_table
from hostler_master.master import Master
from hostler_master.store.store import Store
from tests.support.people import Browser, McpClient, sign_on
from tests.support.router import KEYS, bearer

# The credentials that open each kind of route. A name with `yaml` in it is a key from the config.
RIGHTS = ("inference", "tools", "monitor", "admin")
KINDS = {right: {right, f"session {right}", f"personal {right}"} for right in RIGHTS}
INFERENCE = {"yaml inference", *KINDS["inference"]}
ADMIN = {"yaml admin", *KINDS["admin"]}
TOOLS = KINDS["tools"] | ADMIN
MONITOR = KINDS["monitor"] | ADMIN
NAMED = KINDS["inference"] | TOOLS | MONITOR
SESSIONS = {f"session {right}" for right in RIGHTS}
# No route takes these for a mere lack of a key. The first token is an admin's, and is good for one endpoint.
ENDED = {"token", "revoked", "signed out", "removed person's key"}
INVALID = {"none", "wrong", "cluster token", "session as a key", *ENDED}
VALID = NAMED | INFERENCE
EVERYONE = VALID | INVALID

# By route: who may use it under `secure`, and whether `trusted_lan` opens it. Add each new route here.
ROUTES = {
    route: (allowed, is_waived)
    for allowed, is_waived, routes in [
        (EVERYONE, True, "GET /, GET /ping, GET /ready, GET /ui, GET /ui/"),
        (EVERYONE, True, "GET /ui/app.js, GET /ui/style.css"),
        (EVERYONE, True, "GET /router/auth/login, GET /router/auth/callback, GET /router/oauth/authorize"),
        (EVERYONE, True, "POST /router/oauth/register, POST /router/oauth/revoke, POST /router/oauth/token"),
        (EVERYONE, True, "GET /router/auth/servers/{issuer_hash}/callback, GET /router/oauth/keys"),
        (
            EVERYONE,
            True,
            "GET /.well-known/oauth-authorization-server, GET /.well-known/openid-configuration",
        ),
        (EVERYONE, True, "GET /.well-known/oauth-protected-resource/router/mcp/{model:path}"),
        (SESSIONS, False, "POST /router/oauth/consent, GET /router/v1/me/keys, POST /router/v1/me/keys"),
        (SESSIONS, False, "DELETE /router/v1/me/keys/{name}, DELETE /router/v1/me/session"),
        (SESSIONS, False, "GET /router/v1/me/clients, DELETE /router/v1/me/clients/{client}"),
        (TOOLS | {"token"}, False, "POST /router/mcp/{model:path}"),
        (TOOLS, False, "GET /router/v1/me/secrets"),
        (TOOLS, False, "PUT /router/v1/me/secrets/{name}, DELETE /router/v1/me/secrets/{name}"),
        (TOOLS, False, "GET /router/v1/me/connections, POST /router/v1/me/connections"),
        (TOOLS, False, "DELETE /router/v1/me/connections/{connection}"),
        (ADMIN, False, "GET /router/v1/people, PATCH /router/v1/keys/{name}"),
        (ADMIN, False, "DELETE /router/v1/people/{name}, POST /router/v1/people/{name}/readmit"),
        (
            VALID | {"none", "signed out"},
            False,
            "GET /router/v1/dashboard/visitor, GET /router/v1/dashboard/models",
        ),
        (MONITOR, True, "GET /router/v1/dashboard/changes"),
        (MONITOR, False, "GET /router/v1/dashboard/keys"),
        (INFERENCE, True, "POST /v1/chat/completions, POST /v1/completions, POST /v1/embeddings"),
        (INFERENCE, True, "POST /v1/responses, POST /v1/responses/input_tokens, POST /infill"),
        (INFERENCE, True, "GET /v1/responses/{response_id}, DELETE /v1/responses/{response_id}"),
        (INFERENCE, True, "POST /v1/messages, POST /v1/messages/count_tokens"),
        (INFERENCE, True, "POST /v1/rerank, POST /v1/reranking, GET /v1/models, GET /v1/models/{model:path}"),
        (INFERENCE, True, "POST /api/v1/generate, POST /api/extra/generate/stream"),
        (INFERENCE, True, "POST /api/extra/tokencount, POST /api/extra/embeddings"),
        (INFERENCE, True, "POST /api/chat, POST /api/generate, POST /api/embed, POST /api/embeddings"),
        (INFERENCE, True, "POST /api/show, GET /api/tags, GET /api/ps, GET /api/version"),
        (TOOLS, False, "POST /router/mcp, POST /router/v1/tools/select, POST /router/v1/tools/feedback"),
        (MONITOR, True, "GET /metrics, GET /openapi.json, GET /router/v1/requests"),
        (MONITOR, True, "GET /router/v1/models, GET /router/v1/nodes, GET /router/v1/learning"),
        (NAMED, True, "GET /router/v1/usage"),
        (ADMIN, True, "POST /router/v1/load, POST /router/v1/unload, POST /router/v1/forget"),
        (ADMIN, True, "POST /router/v1/disable, POST /router/v1/enable, POST /router/v1/reload"),
        (ADMIN, True, "POST /router/v1/drain, POST /router/v1/resume, DELETE /router/v1/learning/{name}"),
        (ADMIN, True, "POST /router/v1/move-tools"),
        (ADMIN, False, "GET /router/v1/keys, POST /router/v1/keys"),
        (ADMIN, False, "DELETE /router/v1/keys/{name}, POST /router/v1/keys/{name}/rotate"),
        (ADMIN, False, "GET /router/v1/declarations, GET /router/v1/declarations/{name}"),
        (ADMIN, False, "PUT /router/v1/declarations/{name}, DELETE /router/v1/declarations/{name}"),
        (ADMIN, False, "GET /router/v1/examples, GET /router/v1/examples/{name}"),
        (ADMIN, False, "PUT /router/v1/examples/{name}, DELETE /router/v1/examples/{name}"),
        (ADMIN, False, "GET /router/v1/logs, GET /router/v1/dashboard/logs, POST /router/v1/shutdown"),
    ]
    for route in routes.split(", ")
}


async def test_every_route_is_in_the_table(fleet):
    router = fleet.router("solo", "standalone")
    router.write_config()
    config = read_config(router.config).require_config()
    served = route_table(Master(LiveConfig(config), Store(config), asyncio.Event()))
    names = {f"{route.method} {route.path}".replace("HEAD ", "GET ") for route in served}
    page_files = {name for name in names if re.fullmatch(r"GET /ui/.+\.(js|css)", name)}
    assert names == set(ROUTES) | page_files


def credentials_for(master, provider):
    """The headers of each kind of caller."""
    keys = {right: master.add_key(f"only-{right}", right) for right in RIGHTS}
    keys |= {
        "yaml inference": KEYS["inference"],
        "yaml admin": KEYS["admin"],
        "cluster token": KEYS["cluster"],
    }
    keys |= {"wrong": "wrong", "revoked": master.add_key("gone", "inference,admin")}
    master.revoke("gone").raise_for_status()
    for name, groups in {**{right: [right] for right in RIGHTS}, "all": RIGHTS, "left": RIGHTS}.items():
        provider.set_account(name, groups)
    people = {name: Browser(master.url, name).sign_in() for name in (*RIGHTS, "all", "left")}
    # A person's key has only its own rights, however many the person has.
    keys |= {f"personal {right}": people["all"].add_key(right, right) for right in RIGHTS}
    keys["removed person's key"] = people["left"].add_key(allow="inference,admin")
    master.http.delete("/router/v1/people/left", headers=bearer("admin")).raise_for_status()
    keys["token"] = McpClient(master.url, "M").tokens_from(people["all"])["access_token"]
    cookies = {f"session {right}": people[right].http.cookies["hostler_session"] for right in RIGHTS}
    keys["session as a key"], cookies["signed out"] = (
        cookies["session admin"],
        people["all"].http.cookies["hostler_session"],
    )
    people["all"].send("DELETE", "/router/v1/me/session").raise_for_status()
    sessions = {
        name: {"Cookie": f"hostler_session={each}", "Origin": master.url} for name, each in cookies.items()
    }
    return {"none": {}, **sessions, **{name: bearer(key) for name, key in keys.items()}}


@pytest.mark.parametrize("profile", ["secure", "trusted_lan"])
def test_every_route_admits_only_its_own_rights(fleet, provider, profile):
    auth = sign_on(provider, {right: {"allow": right} for right in RIGHTS})
    master = fleet.master(security={"profile": profile}, auth=auth)
    credentials = credentials_for(master, provider)
    assert set(credentials) == EVERYONE
    attempts = [(route, name) for route in ROUTES for name in credentials]
    stopping = [(route, name) for route, name in attempts if "shutdown" in route and name in ADMIN]
    others = sorted(
        (each for each in attempts if each not in stopping), key=lambda each: "me/session" in each[0]
    )
    for route, name in [*others, ("POST /router/v1/shutdown", "admin")]:
        allowed, is_waived = ROUTES[route]
        is_admitted = name in allowed or (is_waived and profile == "trusted_lan" and name not in ENDED)
        is_unknown = name in INVALID and (allowed is not SESSIONS or name in ("none", "signed out"))
        expected = None if is_admitted else 401 if is_unknown else 403
        method, path = route.replace("{model:path}", "M").split()
        master.http.cookies.clear()
        reply = master.http.request(method, path, headers=credentials[name])
        # These refuse in their own ways what is no browser's or no client's.
        is_own_refusal = "<html" in reply.text or "Missing client_id" in reply.text
        status = reply.status_code
        assert (status if status in (401, 403) and not is_own_refusal else None) == expected, (route, name)
        assert status < 500, (route, name)
    assert master.wait() == 0
