"""Real coding agents, through a master and a node, on a server that only chats."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import COMMANDS
from tests.support.fleet import tool, toolset

pytestmark = [pytest.mark.agents, pytest.mark.timeout(240)]

CONTEXT = 65536


@pytest.fixture(scope="module")
def master(shared_fleet):
    """The server has less room than its file says, so that it refuses every agent's `max_tokens`."""
    fleet = shared_fleet
    server = fleet.server(tools=[tool("whoami", "Tells which node runs the tools")])
    model = fleet.chat_only("--context", 4096, "--unused", "{context}", context=CONTEXT)
    return fleet.cluster({"coder.model.yaml": model, "dev.mcp.json": toolset(server)})[0]


def settings_of(master, name, **limits):
    name = name.replace(" ", "-")
    return master.admin("keys", name=name, allow=["inference", "tools"], **limits).raise_for_status().json()


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agent_finishes_a_task_with_the_printed_settings(master, run, agent):
    key = settings_of(master, agent)
    result, work = run(agent, key["settings"])
    assert result.returncode == 0 and (work / "done.txt").read_text() == "neigh\n", result.stdout
    assert agent == "Aider" or "The tool ran on node a." in result.stdout, result.stdout
    failed = master.listed("requests", key=key["name"], failed=True)
    # An agent may exit while a request of its own, as for a title, still runs.
    assert [each for each in failed if each["path"].startswith("/v1") and each["status"] != 499] == []


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agent_stops_at_a_spent_daily_limit_and_says_why(master, run, agent):
    """Aider shows the cause at once, and retries for a minute."""
    key = settings_of(master, f"spent {agent}", tokens_per_day=1)
    master.chat("coder", key=key["key"]).raise_for_status()
    result, _ = run(agent, key["settings"], seconds=150 if agent == "Aider" else 45)
    assert "tokens_per_day" in " ".join(result.stdout.split()), result.stdout


@pytest.mark.parametrize("agent", ["Claude Code", "Qwen Code"])
def test_the_config_for_any_mcp_client_gives_it_the_tools(master, run, agent):
    settings = settings_of(master, f"plain {agent}")["settings"]
    servers = json.loads(next(step["text"] for step in settings if step["title"] == "For MCP clients"))
    own = next(step for step in settings if agent in step["title"])
    if agent == "Qwen Code":
        own["text"] = json.dumps(json.loads(own["text"]) | servers)
    else:
        own["text"] = own["text"].rpartition("\n")[0]
        settings.append({"title": "For Claude Code, in ~/project/.mcp.json", "text": json.dumps(servers)})
    result, _ = run(agent, settings)
    assert "The tool ran on node a." in result.stdout, result.stdout


@pytest.mark.parametrize("framework", ["openai-agents", "pydantic-ai"])
def test_a_framework_calls_an_mcp_tool_with_its_defaults(master, provided, framework):
    key = settings_of(master, framework)["key"]
    env = {"OPENAI_BASE_URL": f"{master.url}/v1", "OPENAI_API_KEY": key, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    python = provided("FRAMEWORKS", "a Python that has openai-agents and pydantic-ai")
    command = [
        python,
        Path(__file__).with_name("frameworks.py"),
        framework,
        f"{master.url}/router/mcp?model=dev",
    ]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert "The tool ran on node a." in result.stdout, result.stdout + result.stderr
