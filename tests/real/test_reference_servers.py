"""The official reference servers in one pasted file, used by the official clients of both eras."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import mcp
import mcp_types
import psutil
import pytest
from mcp.client.streamable_http import streamable_http_client

from tests.support.processes import free_port, until
from tests.support.router import KEYS, MODERN, bearer

pytestmark = pytest.mark.clients

LEGACY = "2025-11-25"
both_eras = pytest.mark.parametrize("version", [LEGACY, MODERN])

ASKING_SERVER = """
import mcp_types as types
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("asking")

@server.tool()
def greet(context: Context) -> str | types.InputRequiredResult:
    if context.input_responses:
        return "Hello, " + context.input_responses["who"].content["name"]
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    form = types.ElicitRequestFormParams(message="Who?", requested_schema=schema)
    return types.InputRequiredResult(input_requests={"who": types.ElicitRequest(params=form)})

server.run()
"""


def script(name):
    return str(Path(__file__).parent / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js")


@pytest.fixture(scope="module")
def master(shared_fleet, node_program):
    home, node = shared_fleet.home, str(node_program)
    for name in ("docs", "code"):
        (home / name).mkdir()
        (home / name / "a.txt").write_text(name)
    servers = {
        "everything": {"command": node, "args": [script("everything")]},
        "docs": {"command": node, "args": [script("filesystem"), str(home / "docs")], "prefix": "docs_"},
        "code": {"command": node, "args": [script("filesystem"), str(home / "code")]},
        "memory": {
            "command": node,
            "args": [script("memory")],
            "env": {"MEMORY_FILE_PATH": str(home / "shared/graph")},
        },
        "asking": {"command": sys.executable, "args": ["-c", ASKING_SERVER]},
    }
    models = {"dev.mcp.json": {"mcpServers": servers}} | {name: {"router_toolsets": ["dev"]} for name in "AB"}
    master, _ = shared_fleet.cluster(models)
    master.admin("load", model="dev").raise_for_status()
    return master


def assert_used_everything(seen, version):
    assert seen["version"] == version and seen["progress"] == [1, 2] and seen["completion"] == ["Engineering"]
    assert {"echo", "read_text_file", "docs_read_text_file", "read_graph"} < set(seen["tools"])
    assert (
        "args-prompt" in seen["prompts"]
        and "Oslo" in seen["prompt"]
        and seen["linked"].startswith("Resource 2")
    )
    assert {uri.partition(":")[0] for uri in seen["resources"]} == {"demo", "memory"} and seen[
        "templates"
    ] == 2


def test_two_models_share_one_run_of_each_server(master, shared_fleet):
    master.call(
        "A", "create_entities", {"entities": [{"name": "Bay", "entityType": "horse", "observations": []}]}
    )
    assert (
        "Bay" in master.ask("B", "resources/read", {"uri": "memory://knowledge-graph"})["contents"][0]["text"]
    )
    for model, prefix, folder in (("A", "docs_", "docs"), ("B", "", "code")):
        path = {"path": str(shared_fleet.home / folder / "a.txt")}
        assert master.call(model, f"{prefix}read_text_file", path)["content"][0]["text"] == folder
    gzipped = master.call("A", "gzip-file-as-resource", {"data": "data:text/plain,hay"})["content"][0]
    assert master.ask("B", "resources/read", {"uri": gzipped["uri"]})["contents"][0]["blob"]
    assert (
        "only as a task" in master.call("A", "simulate-research-query", {"topic": "x"})["content"][0]["text"]
    )
    children = psutil.Process(shared_fleet.routers[-1].process.pid).children(recursive=True)
    assert sum("server-" in " ".join(child.cmdline()) for child in children) == 4


@both_eras
def test_the_typescript_clients(master, node_js, version):
    era = "modern" if version == MODERN else "legacy"
    run = node_js("client.mjs", f"{master.url}/router/mcp?model=A", KEYS["admin"], era)
    assert run.returncode == 0, run.stderr
    assert_used_everything(json.loads(run.stdout), version)


@both_eras
async def test_the_python_client(master, version):
    progress = []

    async def on_progress(done, total, message):
        progress.append(done)

    async def on_question(context, params):
        return mcp_types.ElicitResult(action="accept", content={"name": "Ann"})

    http = httpx2.AsyncClient(headers=bearer("admin"), timeout=60)
    transport = streamable_http_client(f"{master.url}/router/mcp?model=B", http_client=http)
    mode = "auto" if version == MODERN else "legacy"
    async with http, mcp.Client(transport, mode=mode, elicitation_callback=on_question) as client:
        slow = {"duration": 0.2, "steps": 2}
        await client.call_tool("trigger-long-running-operation", slow, progress_callback=on_progress)
        link = (await client.call_tool("get-resource-links", {"count": 2})).content[-1]
        reference = mcp_types.PromptReference(name="completable-prompt")
        seen = {
            "version": client.protocol_version,
            "tools": [tool.name for tool in (await client.list_tools()).tools],
            "prompts": [prompt.name for prompt in (await client.list_prompts()).prompts],
            "resources": [resource.uri for resource in (await client.list_resources()).resources],
            "templates": len((await client.list_resource_templates()).resource_templates),
            "prompt": (await client.get_prompt("args-prompt", {"city": "Oslo"})).messages[0].content.text,
            "linked": (await client.read_resource(link.uri)).contents[0].text,
            "completion": (
                await client.complete(reference, {"name": "department", "value": "E"})
            ).completion.values,
            "progress": progress,
        }
        greeting = (await client.call_tool("greet")).content[0].text
    assert_used_everything(seen, version)
    assert greeting == "Hello, Ann" if version == MODERN else "asks for more input" in greeting


@contextmanager
def everything_over(node_program, transport, port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # The server takes only a port, and would listen on every interface.
    on_loopback = (
        "data:text/javascript,import net from 'net';const listen=net.Server.prototype.listen;"
        "net.Server.prototype.listen=function(port,done){return listen.call(this,port,'127.0.0.1',done)}"
    )
    command = [node_program, "--import", on_loopback, script("everything"), transport]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, "PORT": str(port)}, **quiet) as server:
        try:
            until(is_listening, 60)
            yield
        finally:
            server.kill()


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
def test_the_first_call_after_a_servers_restart_works(fleet, node_program, transport, path):
    port = free_port()
    router = fleet.standalone(
        {"web.mcp.json": {"mcpServers": {"web": {"url": f"http://127.0.0.1:{port}{path}"}}}}
    )
    for word in ("before", "after"):
        with everything_over(node_program, transport, port):
            assert router.call("web", "echo", {"message": word})["content"][0]["text"] == f"Echo: {word}"
