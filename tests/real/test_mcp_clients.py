"""The official conformance suite and the stock MCP clients, through a master and a node."""

import json
import re

import fastmcp
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support.fleet import tool
from tests.support.relay import Relay
from tests.support.router import KEYS, MODERN, bearer

LEGACY = "2025-11-25"
BOTH_ERAS = [
    *("tools-list", "dns-rebinding-protection", "json-schema-2020-12", "server-sse-multiple-streams"),
    *(
        f"tools-call-{kind}"
        for kind in (
            "simple-text",
            "image",
            "audio",
            "embedded-resource",
            "mixed-content",
            "error",
            "with-progress",
        )
    ),
    *(f"prompts-get-{kind}" for kind in ("simple", "with-args", "embedded-resource", "with-image")),
    *(f"resources-{kind}" for kind in ("list", "read-text", "read-binary", "templates-read")),
    *("prompts-list", "completion-complete"),
]
SCENARIOS = {
    LEGACY: [*BOTH_ERAS, "server-initialize", "ping"],
    MODERN: [
        *BOTH_ERAS,
        "server-stateless",
        "http-header-validation",
        "http-custom-header-server-validation",
        "caching",
        "sep-2164-resource-not-found",
        "input-required-result-basic-elicitation",
        "input-required-result-result-type",
        "input-required-result-unsupported-methods",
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
ASK_NAME = {
    "method": "elicitation/create",
    "params": {"message": "Who?", "requestedSchema": {"type": "object", "properties": {"name": STRING}}},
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
    tool("test_tool_with_progress", steps=3),
    tool("test_input_required_result_elicitation", asks={"user_name": ASK_NAME}),
]
OFFERS = {
    "capabilities": ["tools", "prompts", "resources", "completions"],
    "prompts": [
        {"name": "test_simple_prompt", "description": "Simple"},
        {"name": "test_prompt_with_arguments", "description": "With arguments"},
        {"name": "test_prompt_with_embedded_resource", "description": "Embedded", "gives": [RESOURCE, TEXT]},
        {"name": "test_prompt_with_image", "description": "An image", "gives": [IMAGE, TEXT]},
    ],
    "resources": [
        {"uri": f"test://static-{kind}", "name": kind, "description": kind, "gives": content}
        for kind, content in (
            ("text", {"mimeType": "text/plain", "text": "A text."}),
            ("binary", {"mimeType": "image/png", "blob": "AAAA"}),
        )
    ],
    "resourceTemplates": [
        {"uriTemplate": "test://template/{id}/data", "name": "data", "gives": {"text": "Data for 123"}}
    ],
}


@pytest.fixture(scope="module")
def master(shared_fleet):
    server = shared_fleet.server(tools=FIXTURES, offers=OFFERS, mode="modern")
    return shared_fleet.cluster({"M": shared_fleet.with_tools(server)})[0]


@pytest.fixture
def url(master):
    return f"{master.url}/router/mcp?model=M"


def add_key(data):
    """The suite cannot send a key, and its two header scenarios drop the query. All else is left alone."""
    head = f"/router/mcp?model=M HTTP/1.1\r\nAuthorization: Bearer {KEYS['admin']}\r\n"
    return re.sub(rb"/router/mcp(\?model=M)? HTTP/1\.1\r\n", head.encode(), data)


@pytest.mark.parametrize("era", SCENARIOS)
@pytest.mark.clients
def test_conformance(master, node_js, tmp_path, era):
    """One run of an era's whole set is much quicker than a run of each scenario."""
    with Relay(master.settings["server"]["bind"], add_key) as relay:
        run = node_js(
            *(
                "node_modules/@modelcontextprotocol/conformance/dist/index.js",
                "server",
                "--requirements",
                era,
            ),
            *("--url", f"http://{relay.address}/router/mcp?model=M", "--output-dir", tmp_path),
        )
    for scenario in SCENARIOS[era]:
        files = list(tmp_path.glob(f"server-{scenario}-2*/checks.json"))
        assert files, f"{scenario} did not run: {run.stdout[-2000:]} {run.stderr}"
        checks = json.loads(files[0].read_text())
        assert [check for check in checks if check["status"] == "FAILURE"] == []
        # With no session to open streams on, that one has nothing to check.
        assert (
            any(check["status"] == "SUCCESS" for check in checks) or scenario == "server-sse-multiple-streams"
        )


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
