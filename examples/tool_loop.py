"""A tool loop through Hostler, with the stock `mcp` and `openai` clients.

export HOSTLER_URL=http://127.0.0.1:8080 HOSTLER_ADMIN_TOKEN=... HOSTLER_INFERENCE_TOKEN=...
python examples/tool_loop.py MODEL "How many saddles are in the north warehouse?"
"""

import asyncio
import json
import os
import sys
from urllib.parse import urlencode

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from openai import AsyncOpenAI

MAX_ROUNDS = 8


async def answer(url, admin_key, inference_key, model, messages):
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {admin_key}"}, timeout=600)
    transport = streamable_http_client(f"{url}/router/mcp?{urlencode({'model': model})}", http_client=http)
    async with (
        http,
        Client(transport) as mcp,
        AsyncOpenAI(base_url=f"{url}/v1", api_key=inference_key) as llm,
    ):
        # 1. List the model's tools, and keep those that fit the question.
        catalog = (await mcp.list_tools()).tools
        question = {"model": model, "query": messages[-1]["content"]}
        fitting = (await http.post(f"{url}/router/v1/tools/select", json=question)).raise_for_status()
        names = [tool["name"] for tool in fitting.json()["tools"]]
        print(f"sending {len(names)} of {len(catalog)} tools: {', '.join(names)}")

        # 2. Describe them as OpenAI functions. With "format": "openai", select does this too.
        tools = [
            {
                "type": "function",
                "function": {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                },
            }
            for tool in catalog
            if tool.name in names
        ]

        for _ in range(MAX_ROUNDS):
            # 3. Ask the model.
            reply = await llm.chat.completions.create(
                model=model, messages=messages, tools=tools, temperature=0, max_tokens=1000
            )
            message = reply.choices[0].message
            # 6. An answer without tool calls ends the loop.
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                # 4. Run each call. Ask your user for approval here, if the tool needs it.
                result = await mcp.call_tool(call.function.name, json.loads(call.function.arguments))
                text = "\n".join(part.text for part in result.content if part.type == "text")
                print(f"{call.function.name}({call.function.arguments}) gave {text}")
                # 5. Add its result to the conversation.
                messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
    raise RuntimeError(f"the model gave no answer in {MAX_ROUNDS} rounds")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    url = os.environ.get("HOSTLER_URL", "http://127.0.0.1:8080")
    keys = os.environ["HOSTLER_ADMIN_TOKEN"], os.environ["HOSTLER_INFERENCE_TOKEN"]
    print(asyncio.run(answer(url, *keys, sys.argv[1], [{"role": "user", "content": sys.argv[2]}])))
