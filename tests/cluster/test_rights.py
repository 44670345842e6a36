"""Every route, tried with every right."""

import asyncio
import re

import pytest

from hostler_common.config.file import read_config
from hostler_common.config.reloading import LiveConfig
from hostler_master.api.app import route_table
from hostler_master.master import Master
from hostler_master.store.store import Store
from tests.support.router import KEYS, bearer

# The credentials that open each kind of route. A name with `yaml` in it is a key from the config.
INFERENCE = {"inference", "yaml inference"}
ADMIN = {"admin", "yaml admin"}
TOOLS = {"tools", *ADMIN}
MONITOR = {"monitor", *ADMIN}
NAMED = {"inference", "tools", *MONITOR}
INVALID = {"none", "wrong", "cluster token", "revoked"}
VALID = NAMED | INFERENCE
EVERYONE = VALID | INVALID

# By route: who may use it under `secure`, and whether `trusted_lan` opens it. Add each new route here.
ROUTES = {
    route: (allowed, is_waived)
    for allowed, is_waived, routes in [
        (EVERYONE, True, "GET /, GET /ping, GET /ready, GET /ui, GET /ui/"),
        (EVERYONE, True, "GET /ui/app.js, GET /ui/style.css"),
        (VALID | {"none"}, False, "GET /router/v1/dashboard/visitor, GET /router/v1/dashboard/models"),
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


@pytest.mark.parametrize("profile", ["secure", "trusted_lan"])
def test_every_route_admits_only_its_own_rights(fleet, profile):
    master = fleet.master(security={"profile": profile})
    keys = {
        right: master.add_key(f"only-{right}", right) for right in ("inference", "tools", "monitor", "admin")
    }
    keys |= {
        "yaml inference": KEYS["inference"],
        "yaml admin": KEYS["admin"],
        "cluster token": KEYS["cluster"],
    }
    keys |= {"none": None, "wrong": "wrong", "revoked": master.add_key("gone", "inference,admin")}
    master.revoke("gone").raise_for_status()
    assert set(keys) == EVERYONE
    attempts = [(route, name) for route in ROUTES for name in keys]
    stopping = [(route, name) for route, name in attempts if "shutdown" in route and name in ADMIN]
    for route, name in [*(attempt for attempt in attempts if attempt not in stopping), stopping[0]]:
        allowed, is_waived = ROUTES[route]
        is_admitted = name in allowed or (is_waived and profile == "trusted_lan" and name != "revoked")
        expected = None if is_admitted else 401 if name in INVALID else 403
        status = master.http.request(
            *route.split(), headers=bearer(keys[name]) if keys[name] else {}
        ).status_code
        assert (status if status in (401, 403) else None) == expected and status < 500, (route, name)
    assert master.wait() == 0
