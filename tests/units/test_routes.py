"""Ordinary FastAPI routes behind the gate, on the real listener."""

import asyncio
import json
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from hostler_common.config.file import read_config
from hostler_common.config.reloading import LiveConfig
from hostler_common.errors import Conflict, Unavailable
from hostler_master.accounts.keyring import Keyring
from hostler_master.http.access import Right
from hostler_master.http.fastapi_bridge import add_routers
from hostler_master.http.gate import Gate
from hostler_master.http.port import HttpPort
from hostler_master.http.routes import RouteTable
from tests.support.processes import free_port
from tests.support.router import KEYS, bearer


@pytest.fixture
def feed():
    """What the stream sends next, and whether its generator has been closed."""
    return SimpleNamespace(items=asyncio.Queue(), closed=asyncio.Event())


def routers(feed):
    reading, writing = APIRouter(), APIRouter()

    @reading.get("/shelves/{shelf}/books/{book}")
    async def read(shelf: int, book: str, request: Request):
        return {"shelf": shelf, "book": book, "accept": request.headers["accept"]}

    @writing.api_route("/shelves/{shelf}/books/{book}", methods=["PUT", "DELETE"])
    async def write(book: str, request: Request):
        if book == "taken":
            raise Conflict("that book is taken")
        if book == "bug":
            raise KeyError("a private detail")
        return {"method": request.method, "body": (await request.body()).decode()}

    @reading.get("/feed")
    async def stream():
        async def events():
            try:
                while (item := await feed.items.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield f"data: {item}\n\n"
            finally:
                feed.closed.set()

        return StreamingResponse(events(), media_type="text/event-stream")

    @reading.get("/notes/{name}")
    async def any_note(name: str):
        return {"name": name}

    @writing.get("/notes/private")
    async def private_note():
        return {"private": True}

    return {Right.INFERENCE: reading, Right.ADMIN: writing}


@pytest.fixture
async def client(tmp_path, feed):
    settings = {
        "server": {"bind": f"127.0.0.1:{free_port()}"},
        "auth": {"inference_keys": [KEYS["inference"]], "admin_keys": [KEYS["admin"]]},
        "limits": {"max_control_body_mb": 0.001},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    config, table = read_config(tmp_path / "config.yaml").require_config(), RouteTable()
    add_routers(table, [(router, right) for right, router in routers(feed).items()], config.limits)
    live = LiveConfig(config)
    port = HttpPort(
        config,
        Gate(live, Keyring(config.auth), table, lambda record: None, partial(asyncio.sleep, 0)),
        lambda: None,
    )
    serving = asyncio.create_task(port.serve())
    url = f"http://{config.server.bind}"
    async with httpx.AsyncClient(base_url=url, headers=bearer("inference"), timeout=20) as client:
        yield client
    port.abort()
    await serving


async def test_a_path_has_parameters_and_each_of_its_methods_has_its_own_right(client):
    path = "/shelves/7/books/a%20b"
    reply = await client.get(path, headers={"Accept": "text/x"})
    assert reply.json() == {"shelf": 7, "book": "a b", "accept": "text/x"} and reply.headers["x-request-id"]
    for method in ("PUT", "DELETE"):
        assert (await client.request(method, path)).status_code == 403
        reply = await client.request(method, path, content="text", headers=bearer("admin"))
        assert reply.json() == {"method": method, "body": "text"}
    reply = await client.post(path)
    assert (reply.status_code, reply.headers["allow"]) == (405, "DELETE, GET, HEAD, PUT")


@pytest.mark.parametrize(
    "path", ["/feed/", "/feed%0A", "/Feed", "/shelves/7/books/", "/shelves/7/books/a%2Fb"]
)
async def test_no_other_spelling_reaches_a_route(client, path):
    assert (await client.get(path)).status_code == 404


async def test_every_failure_is_rendered_by_the_gate(client):
    replies = [
        await client.get("/shelves/seven/books/a"),
        await client.put("/shelves/7/books/taken", headers=bearer("admin")),
        await client.put("/shelves/7/books/a", content="x" * 2000, headers=bearer("admin")),
        await client.put("/shelves/7/books/bug", headers=bearer("admin")),
    ]
    assert [(reply.status_code, reply.json()["error"]["code"]) for reply in replies] == [
        (400, "invalid_request"),
        (409, "conflict"),
        (413, "request_too_large"),
        (500, "internal_error"),
    ]
    assert "private" not in replies[-1].text


async def test_a_stream_arrives_as_it_is_written(client, feed):
    async with client.stream("GET", "/feed") as reply:
        assert reply.headers["x-accel-buffering"] == "no"
        chunks = reply.aiter_text()
        for word in ("one", "two"):
            feed.items.put_nowait(word)
            assert await anext(chunks) == f"data: {word}\n\n"
        feed.items.put_nowait(None)
        assert [chunk async for chunk in chunks] == []


async def test_a_hang_up_ends_a_stream(client, feed):
    async with client.stream("GET", "/feed"):
        assert not feed.closed.is_set()
    await asyncio.wait_for(feed.closed.wait(), 20)


async def test_a_refusal_in_a_stream_is_its_last_event(client, feed):
    for item in ("one", Unavailable("the source is gone")):
        feed.items.put_nowait(item)
    first, last = (await client.get("/feed")).text.removesuffix("\n\n").split("\n\n")
    assert first == "data: one" and json.loads(last.removeprefix("data: "))["error"]["code"] == "unavailable"


async def test_a_request_runs_only_the_route_whose_right_was_checked(client):
    """The gate prefers the exact path, and FastAPI the route that was added first."""
    assert (await client.get("/notes/private")).status_code == 403
    assert (await client.get("/notes/private", headers=bearer("admin"))).status_code == 404
