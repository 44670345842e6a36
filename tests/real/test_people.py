"""The official MCP clients with only a URL, at a real provider, with real servers that act as each person."""

import asyncio
import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.real.test_reference_servers import script
from tests.support.nginx import start_nginx
from tests.support.people import Browser, RealProvider, link_in, sign_on, text_of
from tests.support.processes import until

pytestmark = pytest.mark.clients


@pytest.fixture(params=["", "/llm"], ids=["direct", "behind a prefix"])
def site(fleet, node_program, provided, request):
    """The URL that people are given, and the provider."""
    master = fleet.router("master", "master")
    url = master.url
    if prefix := request.param:
        url = (
            start_nginx(fleet, provided("NGINX", "nginx"), f"location {prefix}/ {{ proxy_pass {url}/; }}")
            + prefix
        )
    provider = RealProvider(fleet, node_program, url)
    for name in ("ann", "bob"):
        provider.set_account(name, ["staff"])
    master.start(auth=sign_on(provider, recheck="1s"), server={"public_url": url} if prefix else {})
    memory = {"command": str(node_program), "args": [script("memory")]}
    memory["env"] = {"MEMORY_FILE_PATH": "${personFolder}/memory.jsonl"}
    fleet.node("a", {"dev.mcp.json": {"mcpServers": {"memory": memory, "cloud": {"url": provider.mcp_url}}}})
    return url, provider


@asynccontextmanager
async def python_client(url, browser):
    """Gives a function that calls a tool."""

    async def open_url(address):
        opened.append(
            asyncio.create_task(asyncio.to_thread(lambda: browser.http.get(browser.consent(address))))
        )

    opened, http = [], httpx2.AsyncClient(auth=BrowserAuth("Python client", open_url=open_url), timeout=60)
    async with http, mcp.Client(streamable_http_client(url, http_client=http)) as client:

        async def call(name, **arguments):
            return (await client.call_tool(name, arguments)).model_dump(by_alias=True)

        yield call
    await asyncio.gather(*opened)


@asynccontextmanager
async def typescript_client(url, browser, node_program, era):
    command = [node_program, Path(__file__).with_name("oauth-client.mjs"), url, era]
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    async def answer_to(line):
        process.stdin.write(f"{line}\n".encode())
        return await process.stdout.readline()

    async def call(name, **arguments):
        return json.loads(await answer_to(json.dumps({"name": name, "arguments": arguments})))

    try:
        address = (await process.stdout.readline()).decode().strip()
        process.stdin.write(f"{await asyncio.to_thread(browser.consent, address)}\n".encode())
        yield call
    finally:
        process.stdin.close()
        await process.wait()


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_two_people_use_the_same_servers_at_once_and_each_sees_only_their_own(site, node_program, era):
    (url, provider), both_have_written = site, asyncio.Barrier(2)
    ann, bob = Browser(url, "ann"), Browser(url, "bob")

    async def work(client, browser):
        name = browser.subject
        async with client as call:
            link = link_in(await call("account"))
            await asyncio.to_thread(browser.connect, link=link)
            await call("create_entities", entities=[{"name": name, "entityType": "note", "observations": []}])
            await both_have_written.wait()
            for _ in range(5):
                assert text_of(await call("account")) == name
                assert [
                    each["name"] for each in json.loads(text_of(await call("read_graph")))["entities"]
                ] == [name]

    endpoint = f"{url}/router/mcp/dev"
    async with asyncio.timeout(90), asyncio.TaskGroup() as tasks:
        tasks.create_task(work(python_client(endpoint, ann), ann))
        tasks.create_task(work(typescript_client(endpoint, bob, node_program, era), bob))

    first = ann.send("GET", "/router/v1/me/clients").json()["data"]
    assert [(row["name"], row["model"]) for row in first] == [("Python client", "dev")]
    provider.delete_account("bob")
    await asyncio.to_thread(until, lambda: bob.send("GET", "/router/v1/me/keys").status_code == 401)
    assert ann.listed("me/keys") == []


def test_the_memory_server_shares_nothing_when_its_entry_only_says_scope_person(fleet, node_program):
    """Left to itself it writes beside its own script, which is the same for everyone."""
    entry = {"command": str(node_program), "args": [script("memory")], "scope": "person"}
    master = fleet.standalone({"dev.mcp.json": {"mcpServers": {"memory": entry}}})
    ann, bob = master.add_key("ann"), master.add_key("bob")
    note = {"entities": [{"name": "of-ann", "entityType": "note", "observations": []}]}
    assert "EACCES" in text_of(master.call("dev", "create_entities", note, key=ann))
    assert "of-ann" not in text_of(master.call("dev", "read_graph", key=bob))
