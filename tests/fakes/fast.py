"""The benchmarks' backend: llama-server's replies, and an MCP server, at the least cost.

With --port it serves HTTP, and its MCP server is at /mcp/N, with N tools. Without, it speaks MCP on stdio.
A streamed chat has `max_tokens` events, `pace` seconds apart, of `width` characters each.
"""

import argparse
import asyncio
import sys
from functools import cache

import msgspec
import uvloop
from aiohttp import web

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--port", type=int)
parser.add_argument("--alias", default="chat")
parser.add_argument("--parallel", type=int, default=0)
parser.add_argument("--tools", type=int, default=5)
parser.add_argument("--help", action="store_true")
options, _ = parser.parse_known_args()
encode, decode = msgspec.json.encode, msgspec.json.decode

HEAD = {"id": "chatcmpl-1", "created": 1, "model": options.alias, "system_fingerprint": "b1"}
USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "What to look for, in plain words"},
        "limit": {"type": "integer", "description": "The most records to give back"},
    },
    "required": ["text"],
}


@cache
def catalog(size):
    description = "Finds the records of kind {} that match a text, and gives the newest first."
    return [
        {"name": f"tool_{n}", "description": description.format(n), "inputSchema": SCHEMA}
        for n in range(size)
    ]


def answer_mcp(message, size):
    match message.get("method"):
        case _ if "id" not in message:
            return None
        case "initialize":
            server = {"name": "fast", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": server}
        case "tools/list":
            result = {"tools": catalog(size)}
        case "tools/call":
            result = {"content": [{"type": "text", "text": message["params"]["arguments"]["text"]}]}
        case _:
            return encode({"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "no"}})
    return encode({"jsonrpc": "2.0", "id": message["id"], "result": result})


def reply(body):
    return web.Response(body=encode(body), content_type="application/json")


def event(delta, finish=None, **extras):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    chunk = {**HEAD, "object": "chat.completion.chunk", "choices": [choice], **extras}
    return b"data: " + encode(chunk) + b"\n\n"


async def mcp(request):
    body = answer_mcp(decode(await request.read()), int(request.match_info["size"]))
    return web.Response(status=200 if body else 202, body=body, content_type="application/json")


async def health(_):
    return reply({"status": "ok"})


async def list_models(_):
    return reply({"data": [{"id": options.alias, "object": "model"}]})


async def properties(_):
    return reply({"total_slots": options.parallel})


async def list_tools(_):
    def entry(tool):
        function = {"name": tool["name"], "description": tool["description"], "parameters": SCHEMA}
        return {"tool": tool["name"], "type": "mcp", "definition": {"type": "function", "function": function}}

    return reply(list(map(entry, catalog(options.tools))))


async def call_tool(request):
    return reply({"plain_text_response": decode(await request.read())["params"]["text"]})


async def chat(request):
    body = decode(await request.read())
    if not body.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": "neigh"}, "finish_reason": "stop"}
        return reply({**HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    padding = "." * body.get("width", 0)
    for number in range(body["max_tokens"]):
        await response.write(event({"content": f"neigh{number}{padding}"}))
        await asyncio.sleep(body.get("pace", 0.005))
    timings = {"cache_n": 0, "prompt_n": 9, "predicted_n": body["max_tokens"]}
    await response.write_eof(event({}, "stop", timings=timings) + b"data: [DONE]\n\n")
    return response


if options.help or "--list-devices" in sys.argv:
    print("/props --ctx-size N --mcp-servers-config PATH")
elif options.port:
    app = web.Application()
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/v1/models", list_models),
            web.get("/props", properties),
            web.get("/tools", list_tools),
            web.post("/tools", call_tool),
            web.post("/v1/chat/completions", chat),
            web.post("/mcp/{size}", mcp),
        ]
    )
    listener = {"host": "127.0.0.1", "port": options.port, "backlog": 2048, "shutdown_timeout": 0.1}
    quiet = {"access_log": None, "print": None, "handler_cancellation": True}
    web.run_app(app, loop=uvloop.new_event_loop(), **listener, **quiet)
else:
    for line in sys.stdin.buffer:
        if answer := answer_mcp(decode(line), options.tools):
            sys.stdout.buffer.write(answer + b"\n")
            sys.stdout.flush()
