"""The official conformance suite and the stock MCP clients, through a master and a node."""

import json
import re
import subprocess
from pathlib import Path

import fastmcp
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support.fleet import tool
from tests.support.relay import Relay
from tests.support.router import KEYS, MODERN, bearer

HERE = Path(__file__).parent
LEGACY = "2025-11-25"
BOTH_ERAS = [
    *("tools-list", "dns-rebinding-protection", "json-schema-2020-12", "server-sse-multiple-streams"),
    *(
        f"tools-call-{kind}"
        for kind in ("simple-text", "image", "audio", "embedded-resource", "mixed-content", "error")
    ),
]
SCENARIOS = {
    LEGACY: [*BOTH_ERAS, "server-initialize", "ping"],
    MODERN: [
        *BOTH_ERAS,
        "server-stateless",
        "http-header-validation",
        "http-custom-header-server-validation",
        "caching",
    ],
}

TEXT = {"type": "text", "text": "A simple text."}
IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
RESOURCE = {
    "type": "resource",
    "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "A resource."},
}
STRING = {"type": "string"}
# The suite looks for each of these keywords by name.
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": STRING}}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": STRING, "email": STRING},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
NEEDS_SAMPLING = {
    "code": -32021,
    "message": "It needs sampling",
    "data": {"requiredCapabilities": {"sampling": {}}},
}
FIXTURES = [
    *(
        tool(name, gives={"content": [TEXT]})
        for name in ("test_simple_text", "test_logging_tool", "test_streaming_elicitation")
    ),
    tool("test_image_content", gives={"content": [IMAGE]}),
    tool(
        "test_audio_content", gives={"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}]}
    ),
    tool("test_embedded_resource", gives={"content": [RESOURCE]}),
    tool("test_multiple_content_types", gives={"content": [TEXT, IMAGE, RESOURCE]}),
    tool("test_error_handling", gives={"content": [TEXT], "isError": True}),
    tool("test_missing_capability", raises=NEEDS_SAMPLING),
    tool("json_schema_2020_12_tool", inputSchema=SCHEMA),
    tool(
        "mirror",
        inputSchema={"type": "object", "properties": {"region": {**STRING, "x-mcp-header": "Region"}}},
    ),
]


@pytest.fixture(scope="module")
def master(shared_fleet):
    return shared_fleet.cluster({"M": shared_fleet.with_tools(shared_fleet.server(tools=FIXTURES))})[0]


@pytest.fixture
def url(master):
    return f"{master.url}/router/mcp?model=M"


@pytest.fixture
def node_js(provided):
    program = provided("NODE", "Node 22, after running `npm install` in tests/real")
    return lambda *arguments: subprocess.run([program, *arguments], cwd=HERE, capture_output=True, text=True)


def add_key(data):
    """The suite cannot send a key, and its two header scenarios drop the query. All else is left alone."""
    head = f"/router/mcp?model=M HTTP/1.1\r\nAuthorization: Bearer {KEYS['admin']}\r\n"
    return re.sub(rb"/router/mcp(\?model=M)? HTTP/1\.1\r\n", head.encode(), data)


@pytest.mark.parametrize(
    ("era", "scenario"), [(era, name) for era, names in SCENARIOS.items() for name in names]
)
def test_conformance(master, node_js, era, scenario):
    with Relay(master.settings["server"]["bind"], add_key) as relay:
        result = node_js(
            *("node_modules/@modelcontextprotocol/conformance/dist/index.js", "server"),
            *(
                "--url",
                f"http://{relay.address}/router/mcp?model=M",
                "--scenario",
                scenario,
                "--spec-version",
                era,
            ),
            *(["--expected-failures", "conformance-baseline.yml"] if scenario == "caching" else []),
        )
    assert result.returncode == 0 and "Passed:" in result.stdout, result.stdout + result.stderr


def test_the_typescript_client(url, node_js):
    result = node_js("client.mjs", url, KEYS["admin"])
    assert json.loads(result.stdout or "0") == [len(FIXTURES), TEXT["text"]], result.stderr


@pytest.mark.parametrize(("mode", "version"), [("auto", MODERN), ("legacy", LEGACY)])
async def test_the_python_client(url, mode, version):
    http = httpx2.AsyncClient(headers=bearer("admin"), timeout=60)
    async with http, mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client:
        assert client.protocol_version == version and len((await client.list_tools()).tools) == len(FIXTURES)
        assert (await client.call_tool("mirror", {"region": "é"})).structured_content == {"region": "é"}


async def test_the_fastmcp_client_in_search_mode(url):
    async with fastmcp.Client(f"{url}&mode=search", auth=KEYS["admin"]) as client:
        assert [tool.name for tool in await client.list_tools()] == ["call_tool", "search_tools"]
        found = (await client.call_tool("search_tools", {"query": "simple text"})).structured_content[
            "result"
        ]
        assert (await client.call_tool("call_tool", {"name": found[0]["name"]})).content[0].text == TEXT[
            "text"
        ]
