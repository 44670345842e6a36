"""Java's and JavaScript's clients, directly and behind nginx with its default settings."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.nginx import start_nginx
from tests.support.router import KEYS, chat_body, tokens

pytestmark = pytest.mark.clients

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def urls(shared_fleet, provided):
    master, _ = shared_fleet.cluster({"M": {}})
    proxy = start_nginx(
        shared_fleet, provided("NGINX", "nginx"), f"location / {{ proxy_pass {master.url}; }}"
    )
    return f"{master.url}/v1", f"{proxy}/v1"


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
