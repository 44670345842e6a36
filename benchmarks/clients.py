"""Clients that send one request after another, check every reply, and charge it to some processes."""

import asyncio
import ctypes
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from tests.support.router import bearer, rpc_request

CHUNKS = 200


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    role: str
    proof: bytes  # what a right reply holds
    times: int = 1  # and how often


@dataclass(frozen=True)
class Outcome:
    cpu: float  # seconds for each request
    latency: float
    rate: float
    wakeups: float  # for each request: how often a thread of the processes was put on a core


def chat(model, size=0, **extra):
    messages = [{"role": "user", "content": "Say something." + " More words here." * (size // 17)}]
    body = json.dumps({"model": model, "messages": messages, **extra}).encode()
    return Request("/v1/chat/completions", body, "inference", b"neigh", extra.get("max_tokens", 1))


def ollama_stream(model):
    messages = [{"role": "user", "content": "Say something."}]
    body = json.dumps({"model": model, "messages": messages, "options": {"num_predict": CHUNKS}}).encode()
    return Request("/api/chat", body, "inference", b"neigh", CHUNKS)


def translated_stream(path, model):
    """Each event has its own number, and Responses repeats the whole text in several."""
    asked = {"messages": [{"role": "user", "content": "Say something."}], "max_tokens": CHUNKS}
    if path == "/v1/responses":
        asked = {"input": "Say something.", "max_output_tokens": CHUNKS, "store": False}
    body = json.dumps({"model": model, "stream": True, **asked}).encode()
    return Request(path, body, "inference", b'"neigh%d"' % (CHUNKS - 1))


def agent_request(path, model, size, **extra):
    """An agent's turn: 30 tools, and then calls whose results are this project's own source, up to `size`."""
    source = "".join(file.read_text() for file in sorted(Path(__file__).parents[1].glob("node/**/*.py")))
    pieces = (source[start : start + 1500] for start in range(0, len(source), 1500))
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in ("path", "url", "text")}}
    functions = [{"name": f"tool_{number}", "description": next(pieces)} for number in range(30)]
    turns, is_responses = [{"role": "user", "content": "Fix the bug."}], path == "/v1/responses"
    if is_responses:
        tools = [{"type": "function", **each, "parameters": schema} for each in functions]
    elif path == "/v1/messages":
        tools = [{**each, "input_schema": schema} for each in functions]
    else:
        tools = [{"type": "function", "function": {**each, "parameters": schema}} for each in functions]
    cap = "max_output_tokens" if is_responses else "max_tokens"
    asked = {"model": model, "stream": True, cap: 1, "pace": 0, "tools": tools, **extra}
    asked["input" if is_responses else "messages"] = turns
    while len(body := json.dumps(asked, ensure_ascii=False).encode()) < size:
        turns += _tool_turn(path, f"call_{len(turns)}", {"path": "a/b.py"}, next(pieces))
    return Request(path, body, "inference", b'"delta":"neigh0"' if is_responses else b'"neigh0"')


def _tool_turn(path, call_id, arguments, output):
    call = {"name": "tool_1", "arguments": json.dumps(arguments)}
    if path == "/v1/responses":
        result = {"type": "function_call_output", "call_id": call_id, "output": output}
        return [{"type": "function_call", "call_id": call_id, **call}, result]
    if path == "/v1/messages":
        use = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": arguments}
        result = {
            "type": "tool_result",
            "tool_use_id": call_id,
            "content": [{"type": "text", "text": output}],
        }
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    calls = [{"id": call_id, "type": "function", "function": call}]
    return [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": output},
    ]


def tool_call(path):
    body, _ = rpc_request("tools/call", {"name": "tool_3", "arguments": {"text": "neigh"}})
    return Request(path, json.dumps(body).encode(), "admin", b"neigh")


def tool_listing(path, size):
    return Request(path, json.dumps(rpc_request("tools/list")[0]).encode(), "admin", b'"inputSchema"', size)


def headers(role):
    accepted = "application/json, text/event-stream"
    mcp = {"Accept": accepted, "MCP-Protocol-Version": "2025-11-25"}
    credential = bearer(role)
    if role.startswith("hostler-session-"):
        credential = {"Cookie": f"hostler_session={role}", "Sec-Fetch-Site": "same-origin"}
    return {"Content-Type": "application/json", "Accept-Encoding": "identity", **mcp, **credential}


def session(url, *, closes=False):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0, force_close=closes))


async def send(http, request):
    async with http.post(request.path, data=request.body, headers=headers(request.role)) as response:
        body = await response.read()
    if response.status != 200 or body.count(request.proof) != request.times:
        raise SystemExit(f"a wrong reply from {response.url}: {response.status} {body[:300]}")


async def first_token(http, body, role="inference"):
    """Streams a chat. Returns the seconds until its first text, the text, and its last event."""
    began, first, text, event = time.perf_counter(), None, "", {}
    async with http.post(
        "/v1/chat/completions", json=body | {"stream": True}, headers=headers(role)
    ) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))
                first = first or (time.perf_counter() - began if text else None)
    if not event or "error" in event:
        raise SystemExit(f"a wrong reply from {response.url}: {response.status} {event}")
    return first or time.perf_counter() - began, text, event  # The first token may have been the last.


def cpu_seconds(processes):
    """By each process's CPU clock, as the times in /proc move in steps of 10 ms."""
    return sum(time.clock_gettime(_cpu_clock(process.pid)) for process in processes)


def _cpu_clock(pid):
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise SystemExit(f"process {pid} has ended")
    return clock.value


def wakeups(processes):
    threads = (
        file for process in processes for file in Path(f"/proc/{process.pid}").glob("task/*/schedstat")
    )
    total = 0
    for file in threads:
        with suppress(OSError):  # the thread has just ended
            total += int(file.read_text().split()[2])
    return total


def megabytes(process):
    return process.memory_info().rss / 1e6


def drive(url, requests, clients, seconds, processes=()):
    """Each client sends at least one request, and starts none after `seconds`."""
    latencies, turns = [], cycle(requests)

    async def client(http, number, deadline):
        await asyncio.sleep(number * 0.005 / clients)  # real clients do not march in step
        while True:
            began = time.perf_counter()
            await send(http, next(turns))
            latencies.append(time.perf_counter() - began)
            if time.perf_counter() > deadline:
                return

    async def run():
        async with session(url) as http:
            woken, cpu, began = wakeups(processes), cpu_seconds(processes), time.perf_counter()
            await asyncio.gather(*(client(http, number, began + seconds) for number in range(clients)))
            sent, elapsed = len(latencies), time.perf_counter() - began
            cpu, woken = cpu_seconds(processes) - cpu, wakeups(processes) - woken
            return Outcome(cpu / sent, median(latencies), sent / elapsed, woken / sent)

    return uvloop.run(run())
