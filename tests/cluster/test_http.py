"""HTTP as real clients and proxies send it."""

import gzip
import json
import zlib
from http.client import HTTPResponse

import pytest

from tests.support import wire
from tests.support.router import bearer, chat_body, content, tokens

CHAT = "/v1/chat/completions"
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA")
ORIGINS = {
    "app://notes.example": "app://notes.example",
    "chrome-extension://abcdef/": "chrome-extension://abcdef",
    "safari-web-extension://1A2B-3C": "safari-web-extension://1A2B-3C",
    "file://": "file://",
    "HTTPS://App.Example:443/": "https://app.example",
    "http://bücher.example:3000": "http://xn--bcher-kva.example:3000",
    "http://[::1]:80": "http://[::1]",
}


@pytest.fixture(scope="module")
def router(shared_fleet):
    settings = {"server": {"allowed_origins": list(ORIGINS)}, "limits": {"max_inference_body_mb": 2}}
    return shared_fleet.standalone({"M": {}}, **settings)


def read_reply(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()


@pytest.mark.parametrize("framing", ["with its head", "after its head", "in chunks"])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_stays_usable(router, framing):
    body = json.dumps(chat_body("M", "served")).encode()
    with wire.connect(router) as connection:
        for _ in range(2):
            if framing == "in chunks":
                head = wire.head(CHAT, "inference", *H2C, "Transfer-Encoding: chunked")
                connection.sendall(head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
            elif framing == "with its head":
                connection.sendall(wire.head(CHAT, "inference", *H2C, f"Content-Length: {len(body)}") + body)
            else:
                waits = (f"Content-Length: {len(body)}", "Expect: 100-continue")
                connection.sendall(wire.head(CHAT, "inference", *H2C, *waits))
                assert wire.status(connection) == 100
                connection.sendall(body)
            status, reply = read_reply(connection)
            assert (status, json.loads(reply)["choices"][0]["message"]["content"]) == (200, "served")
    assert "upgrade" not in router.log.lower()


def test_connect_is_refused(router):
    with wire.connect(router) as connection:
        connection.sendall(b"CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: 127.0.0.1:1\r\n\r\n")
        assert wire.status(connection) == 400


def test_an_http_1_0_stream_has_no_chunks_and_is_not_held_back(router, shared_fleet):
    body = json.dumps(chat_body("M", "one", {"gate": "old"}, "two", stream=True)).encode()
    with wire.connect(router) as connection, connection.makefile("r") as lines:
        head = wire.head(CHAT, "inference", f"Content-Length: {len(body)}", "Connection: keep-alive")
        connection.sendall(head.replace(b"HTTP/1.1", b"HTTP/1.0") + body)
        headers = "".join(iter(lines.readline, "\n"))
        assert "transfer-encoding" not in headers and "connection: close" in headers
        assert lines.readline().startswith("data: {") and next(tokens(lines)) == "one"
        shared_fleet.open("old")
        rest = lines.read()
    assert list(tokens(rest.splitlines())) == ["two"] and rest.endswith("}\n\ndata: [DONE]\n\n")


def test_every_get_route_answers_head(router):
    routes = router.get("/openapi.json").json()["paths"]
    paths = [path.replace("{model}", "M") for path, methods in routes.items() if "get" in methods]
    for path in (*paths, "/ui", "/ui/app.js", "/openapi.json"):
        for key in ("admin", "inference", "wrong"):
            got, head = (router.http.request(method, path, headers=bearer(key)) for method in ("GET", "HEAD"))
            assert (head.status_code, head.content) == (got.status_code, b"")
            assert head.headers["content-type"] == got.headers["content-type"]
    assert len(paths) > 10 and router.http.head(CHAT, headers=bearer("inference")).status_code == 405


def send_encoded(router, data, coding, path=CHAT, key="inference"):
    return router.http.post(path, content=data, headers=bearer(key) | {"Content-Encoding": coding})


def test_a_gzip_body_is_served_on_every_kind_of_route(router):
    long = json.dumps(chat_body("M", "served", padding="x" * 1_500_000)).encode()
    assert content(send_encoded(router, gzip.compress(long), "GZIP")) == "served"
    assert send_encoded(
        router, gzip.compress(b'{"model": "M"}'), "gzip", "/router/v1/load", "admin"
    ).is_success
    assert content(send_encoded(router, long, "UTF-8")) == "served"


@pytest.mark.parametrize(
    ("data", "coding", "status"),
    [
        (gzip.compress(b" " * 2_200_000), "gzip", 413),
        (gzip.compress(b'{"model": "M"}')[:-9], "gzip", 400),
        (gzip.compress(b" " * 2_200_000)[:-4] + b"\1\0\0\0", "gzip", 400),
        (gzip.compress(b'{"model": "M"}') + gzip.compress(b" " * 99), "gzip", 400),
        (b"\x1f\x8b\x08" + b"\xff" * 40, "gzip", 400),
        (b'{"model": "M"}', "gzip", 400),
        (zlib.compress(b'{"model": "M"}'), "deflate", 415),
        (b"\x28\xb5\x2f\xfd", "zstd", 415),
    ],
    ids=["bomb", "cut", "false size", "two streams", "damaged", "not packed", "deflate", "zstd"],
)
def test_any_other_encoded_body_gets_its_cause(router, data, coding, status):
    reply = send_encoded(router, data, coding)
    assert reply.status_code == status and ("Content-Encoding" in reply.text or "limits." in reply.text)


def test_an_unpacked_body_counts_against_the_memory_budget(fleet):
    master = fleet.master(limits={"memory_budget_mb": 1})
    reply = send_encoded(master, gzip.compress(b" " * 1_500_000), "gzip")
    assert reply.status_code == 503 and "memory_budget_mb" in reply.text


@pytest.mark.parametrize("text", [rb"\ud83d", rb"a\udc00b", b"\xed\xa0\xbd", b"\xff"])
def test_broken_unicode_is_a_400_on_every_route_with_a_body(router, text):
    routes = router.get("/openapi.json").json()["paths"]
    asked = [
        (method, path.replace("{name}", "x"), "inference" if path.startswith("/api/") else "admin")
        for path, methods in routes.items()
        for method, operation in methods.items()
        if "requestBody" in operation and path != "/router/v1/me/keys"  # That takes no key.
    ]
    for method, path, key in (*asked, ("post", CHAT, "inference"), ("post", "/api/chat", "inference")):
        for field in (b"model", b"node_id", b"name", text):
            body = b'{"%s": "%s"}' % (field, text)
            assert router.http.request(method, path, content=body, headers=bearer(key)).status_code == 400
    assert len(asked) > 10


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", CHAT),
        ("/v1/v1/chat/completions", CHAT),
        ("/api/v1/chat/completions", CHAT),
        ("/v1/chat/completions/chat/completions", CHAT),
        ("/v1//Chat/Completions/", CHAT),
        ("/v1/chat%2Fcompletions", CHAT),
        ("/v1/%63hat/completions", CHAT),
        ("/v1/v1/messages", "/v1/messages"),
        ("/v1/api/chat", "/api/chat"),
        ("/api/api/tags", "/api/tags"),
        ("/models/M", "/v1/models/{model}"),
        ("/mcp", "/router/mcp"),
        ("/router/v1/%6beys/ann/rotate", "/router/v1/keys/{name}/rotate"),
        ("/router/v1/keys/ann/%72otate", "/router/v1/keys/{name}/rotate"),
        ("/router/v1/keys/ann%2Frotate", "/router/v1/keys/{name}/rotate"),
        ("/v1/audio/speech", None),
    ],
)
def test_a_near_miss_is_a_404_that_names_the_path_meant(router, path, meant):
    with wire.send(router, chat_body("M"), path) as connection:
        status, reply = read_reply(connection)
    assert status == 404 and (f"did you mean {meant}?".encode() in reply if meant else b"mean" not in reply)


@pytest.mark.parametrize("origin", ORIGINS.values())
def test_any_real_origin_can_be_listed(router, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for reply in (
        router.http.options(CHAT, headers={"Origin": origin, **asking}),
        router.post(CHAT, chat_body("M"), headers={"Origin": origin, **bearer("inference")}),
    ):
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin", ["app://notes.example.evil", "app://notesXexample", "http://notes.example", "null"]
)
def test_no_other_origin_is_let_in(router, origin):
    reply = router.post(CHAT, chat_body("M"), headers={"Origin": origin, **bearer("inference")})
    assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
    assert ("allowed_origins" in reply.text) == (origin != "null")


def test_an_apps_origin_does_not_vouch_for_a_host_name(fleet):
    keyless = {"auth": {"inference_keys": [], "admin_keys": []}, "mcp": {"enabled": False}}
    router = fleet.standalone(server={"allowed_origins": ["app://a.example", "http://b.example"]}, **keyless)
    statuses = [router.http.get("/v1/models", headers={"Host": f"{n}.example"}).status_code for n in "ab"]
    assert statuses == [403, 200]
