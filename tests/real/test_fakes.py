"""Holds the fake llama-server to the real one: it may say less, but nothing of another shape."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support.processes import free_port, until
from tests.support.router import FAKES

pytestmark = pytest.mark.engines

CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REQUESTS = {
    "health": ("/health", None),
    "an unknown path": ("/nothing", {}),
    "a chat": ("/v1/chat/completions", CHAT),
    "a stream": ("/v1/chat/completions", CHAT | {"stream": True}),
    "a stream with usage": (
        "/v1/chat/completions",
        CHAT | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    "a stream with running counts": (
        "/v1/chat/completions",
        CHAT | {"stream": True, "timings_per_token": True},
    ),
    "an image without a projector": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": [IMAGE]}]},
    ),
    "embeddings that are off": ("/v1/embeddings", {"input": "a"}),
    "the tools": ("/tools", None),
    "a tool call": ("/tools", {"tool": "S_echo", "params": {"a": 1}}),
    "a tool that fails": ("/tools", {"tool": "S_fail", "params": {}}),
    "an unknown tool": ("/tools", {"tool": "S_nothing", "params": {}}),
}


@pytest.fixture(scope="module")
def servers(shared_fleet, provided):
    """A client of the fake, and one of the real server."""
    home = shared_fleet.home
    (home / "servers.json").write_text(json.dumps({"mcpServers": {"S": shared_fleet.server()["definition"]}}))
    flags = ["--model", provided("MODEL", "a small GGUF"), "--mcp-servers-config", home / "servers.json"]
    programs = [sys.executable, FAKES / "llama.py", home], [provided("LLAMA_SERVER", "a llama-server")]
    clients = []
    for program in programs:
        port = free_port()
        listener = ["--host", "127.0.0.1", "--port", str(port), "--alias", "M", "--ctx-size", "512"]
        env = os.environ | {"LLAMA_API_KEY": "key"}
        shared_fleet.helper([*program, *flags, *listener], env=env, stderr=subprocess.DEVNULL)
        clients.append(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
    for client in clients:
        until(lambda client=client: is_ready(client), 60)
    yield clients
    for client in clients:
        client.close()


def is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success


def fields(value, path=""):
    """Yields the path and the type of each value in a JSON document."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def shape(client, path, body, key="key"):
    method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
    reply = client.request(method, path, json=body, headers=headers)
    events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    return reply.status_code, reply.headers["content-type"], set(fields(events or reply.json()))


@pytest.mark.parametrize("name", REQUESTS)
def test_the_fake_answers_as_the_real_server_does(servers, name):
    (*fake, fake_fields), (*real, real_fields) = (shape(client, *REQUESTS[name]) for client in servers)
    assert (fake, fake_fields - real_fields) == (real, set())


def test_the_fake_refuses_a_wrong_key_as_the_real_server_does(servers):
    fake, real = (shape(client, *REQUESTS["a chat"], key="wrong") for client in servers)
    assert fake == real
