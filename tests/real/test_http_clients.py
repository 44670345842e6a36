"""Java's and JavaScript's clients, directly and behind nginx with its default settings."""

import json
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.processes import free_port, until
from tests.support.router import KEYS, chat_body, tokens

pytestmark = pytest.mark.clients

HERE = Path(__file__).parent
# Nothing but `proxy_pass` bears on a request. The rest keeps nginx inside its folder.
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t;
  fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; }} }}
}}
"""


@pytest.fixture(scope="module")
def urls(shared_fleet, provided):
    master, _ = shared_fleet.cluster({"M": {}})
    port, config = free_port(), shared_fleet.home / "nginx.conf"
    config.write_text(NGINX.format(port=port, url=master.url))
    shared_fleet.helper([provided("NGINX", "nginx"), "-p", shared_fleet.home, "-c", config, "-e", "stderr"])

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    until(listens)
    return f"{master.url}/v1", f"http://127.0.0.1:{port}/v1"


@pytest.mark.parametrize("client", ["java", "fetch", "openai"])
def test_it_chats_and_gets_each_token_as_it_comes(shared_fleet, provided, node_program, urls, client):
    if client == "java":
        command = [provided("JAVA", "java, from a JDK"), "-XX:TieredStopAtLevel=1", HERE / "Chat.java"]
    else:
        command = [node_program, HERE / "chat.mjs", client]
    bodies = chat_body("M", "whole"), chat_body("M", "one", {"gate": "GATE"}, "two", stream=True)
    arguments = [KEYS["inference"], *map(json.dumps, bodies), *urls]
    process = shared_fleet.helper([*command, *arguments], stdout=subprocess.PIPE, text=True)
    with process.stdout as lines:
        for position, _ in enumerate(urls, 3):
            whole = next(line for line in lines if line.startswith("{"))
            assert json.loads(whole)["choices"][0]["message"]["content"] == "whole"
            assert next(tokens(lines)) == "one"
            shared_fleet.open(f"{client}{position}")
            assert next(tokens(lines)) == "two"
        assert not list(tokens(lines))
    assert process.wait() == 0
