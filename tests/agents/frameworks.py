"""`frameworks.py NAME MCP_URL` asks the model `coder` one question through an agent framework."""

import asyncio
import os
import sys

QUESTION = "Call whoami."
HEADERS = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}


async def with_openai_agents(url):
    from agents import Agent, Runner
    from agents.mcp import MCPServerStreamableHttp

    async with MCPServerStreamableHttp(
        {"url": url, "headers": HEADERS}, client_session_timeout_seconds=60
    ) as server:
        result = Runner.run_streamed(Agent("helper", model="coder", mcp_servers=[server]), QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def with_pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset

    return (await Agent("openai:coder", toolsets=[MCPToolset(url, headers=HEADERS)]).run(QUESTION)).output


ask = {"openai-agents": with_openai_agents, "pydantic-ai": with_pydantic_ai}[sys.argv[1]]
print(asyncio.run(ask(sys.argv[2])))
