"""An API that is added through its seam alone, with bodies that are not JSON, as audio has them."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hostler_common.apis.base import Api, ApiRoute
from hostler_common.apis.registry import ROUTES
from hostler_node.engines.unknown_server import UnknownServer
from tests.support.router import bearer

SOUND = b'\xef\xbb\xbfRIFF\xff\x00{"model": "theirs"}'


class Sounds(Api):
    title = "Sounds"
    routes = (ApiRoute("/v1/sounds", None, None, is_json=False),)
    reply_headers = ("content-disposition",)


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", self.headers["Content-Type"])
        self.send_header("Content-Disposition", "attachment")
        self.send_header("Set-Cookie", "private=1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    do_GET = do_POST


@pytest.fixture(scope="module")
def router(shared_fleet):
    api = Sounds()
    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        patch.setitem(ROUTES, "/v1/sounds", (api, api.routes[0]))
        patch.setattr(UnknownServer, "apis", (*UnknownServer.apis, api))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        external = {"engine": "external", "url": f"http://127.0.0.1:{server.server_port}/v1"}
        yield shared_fleet.cluster({"M.model.yaml": external, "llama": {}})[0]
        server.shutdown()


def send(router, model):
    headers = bearer("inference") | {"Content-Type": "audio/wav"}
    return router.http.post("/v1/sounds", params={"model": model}, content=SOUND, headers=headers)


def test_a_body_and_its_content_type_pass_untouched_both_ways(router):
    reply = send(router, "M")
    assert (reply.content, reply.headers["content-type"]) == (SOUND, "audio/wav")


def test_only_the_headers_that_the_api_lists_reach_the_client(router):
    headers = send(router, "M").headers
    assert (headers.get("content-disposition"), headers.get("set-cookie")) == ("attachment", None)


def test_an_engine_that_lacks_the_api_is_not_loaded_for_it(router, shared_fleet):
    reply = send(router, "llama")
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "route_not_supported")
    assert shared_fleet.loads() == []
