"""The demo's stand-in for a language model: `python -m hostler_cli.demo_engine PORT`.

It is an OpenAI-compatible server that follows three rules, and counts each word as a token:
it repeats a tool's result, or else calls the first tool that it is offered, or else repeats the user.
"""

import asyncio
import json
import re
import secrets
import sys
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

WORD_SECONDS = 0.02
MAX_WORDS = 200

Json = dict[str, Any]


def reply_to(messages: list[Json], tools: list[Json]) -> Json:
    said = _text_of(messages[-1])
    if messages[-1]["role"] == "tool":
        return {"content": f"The tool said: {said}"}
    if not tools:
        return {"content": f"I am a parrot, not a language model. You said: {said}"}
    function = tools[0]["function"]
    call = {
        "name": function["name"],
        "arguments": json.dumps(_arguments(function.get("parameters", {}), said)),
    }
    return {"tool_calls": [{"index": 0, "id": secrets.token_hex(8), "type": "function", "function": call}]}


def _text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def _arguments(schema: Json, said: str) -> Json:
    """Makes up each required argument from the words and numbers of the question."""
    numbers = [json.loads(number) for number in re.findall(r"(?:0|[1-9]\d{0,15})(?:\.\d+)?", said)]
    arguments: Json = {}
    for name in schema.get("required", []):
        wanted = schema["properties"][name]
        if choices := wanted.get("enum"):
            arguments[name] = next((choice for choice in choices if str(choice) in said.lower()), choices[0])
        elif wanted.get("type") in ("integer", "number"):
            arguments[name] = numbers.pop(0) if numbers else 1
        else:
            arguments[name] = numbers if wanted.get("type") == "array" else said
    return arguments


async def _chat(request: web.Request) -> web.StreamResponse:
    try:
        body = await request.json()
        reply = reply_to(body["messages"], body.get("tools") or [])
        prompt_words = sum(len(_text_of(message).split()) for message in body["messages"])
    except (LookupError, TypeError, ValueError, AttributeError):
        error = {"message": "the body needs `messages`, as in OpenAI's API", "type": "invalid_request_error"}
        return web.json_response({"error": error}, status=400)
    words = re.findall(r"\S+\s*", reply.get("content", ""))[:MAX_WORDS]
    deltas = [{"content": word} for word in words] or [reply]
    print(f"chat: {prompt_words} words in, {len(deltas)} out", flush=True)
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": body.get("model")}
    end = {"index": 0, "finish_reason": "stop" if words else "tool_calls"}
    usage = {"prompt_tokens": prompt_words, "completion_tokens": len(deltas)}
    usage["total_tokens"] = sum(usage.values())
    if not body.get("stream"):
        message = {"role": "assistant", **reply, "content": "".join(words)}
        choices = [{**end, "message": message}]
        return web.json_response({**head, "object": "chat.completion", "choices": choices, "usage": usage})
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": each}]} for each in [{"role": "assistant"}, *deltas]
    ]
    chunks.append({"choices": [{**end, "delta": {}}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return await _stream(request, [{**head, "object": "chat.completion.chunk", **chunk} for chunk in chunks])


async def _stream(request: web.Request, chunks: list[Json]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        for chunk in chunks:
            await asyncio.sleep(WORD_SECONDS)
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
    return response


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": "parrot", "object": "model"}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", _chat), web.get("/v1/models", _models)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
