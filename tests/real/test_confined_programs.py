"""Real tool servers and engines in the sandbox."""

import json
import os
from pathlib import Path

import psutil
import pytest

from tests.support.router import KEYS, content

MODULES = Path(__file__).with_name("node_modules")
PASSWORD = "another-toolsets-password"


@pytest.mark.clients
@pytest.mark.parametrize("host", ["node", "backend"])
def test_the_filesystem_server_works_in_its_folders_and_finds_no_secret_there(
    fleet, provided, node_program, host
):
    home = fleet.home / "solo"
    env = {"HOME": str(home), "PATH": f"{node_program.parent}{os.pathsep}{os.environ['PATH']}"}
    router = fleet.router("solo", "standalone", env=env)
    (fleet.home / "node_modules").symlink_to(MODULES)  # where npx finds it with no registry
    (home / "notes").mkdir()
    arguments = ["-y", "@modelcontextprotocol/server-filesystem", "${workspaceFolder}", "${userHome}"]
    servers = {"files": {"command": "npx", "args": arguments}}
    if host == "node":
        router.write_model("dev.mcp.json", {"mcpServers": servers})
    else:
        arguments[-2:] = [str(router.models), str(home)]
        weights = str(provided("MODEL", "a GGUF file"))
        router.write_model("dev", {"model_param": weights, "mcp_enabled": True, "mcp_servers": servers})
        router.edit(llama={"binary_path": str(provided("LLAMA_SERVER", "a llama-server"))})
    other = {"db": {"command": "true", "env": {"PASSWORD": PASSWORD}}}
    router.write_model("other.mcp.json", {"mcpServers": other})
    key = router.start().add_key("ann", "tools")

    def call(tool, path, **more):
        name = tool if host == "node" else f"files_{tool}"
        return router.call("dev", name, {"path": str(path), **more}, key=key)

    assert not call("write_file", home / "notes/a.md", content="kept").get("isError")
    assert call("read_text_file", home / "notes/a.md")["content"][0]["text"] == "kept"
    for file in (router.config, router.models / "other.mcp.json", home / "router-store/hostler.db"):
        result = call("read_text_file", file)
        assert result["isError"] and "EACCES" in str(result)
        assert not any(secret in str(result) for secret in (PASSWORD, *KEYS.values()))
    for file in (router.models / "new.mcp.json", router.models / "other.mcp.json", router.config):
        assert call("write_file", file, content=json.dumps({"mcpServers": {}}))["isError"]
    assert not (router.models / "new.mcp.json").exists() and KEYS["admin"] in router.config.read_text()


@pytest.mark.processes
@pytest.mark.engines
@pytest.mark.parametrize("build", ["LLAMA_SERVER", "OLD_LLAMA_SERVER"])
def test_llama_server_opens_no_port(fleet, provided, build):
    model = {"model_param": str(provided("MODEL", "a GGUF file")), "contextsize": 256, "threads": 1}
    router = fleet.standalone({"M": model}, llama={"binary_path": str(provided(build, "a llama-server"))})
    assert content(router.chat("M", max_tokens=2))
    children = psutil.Process(router.process.pid).children(recursive=True)
    assert children and not [port for child in children for port in child.net_connections("inet")]
