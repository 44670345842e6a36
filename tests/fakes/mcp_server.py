"""An MCP server of the legacy era, over stdio or HTTP, that can misbehave on request."""

import argparse
import json
import os
import sys
import threading
import time
from itertools import count
from pathlib import Path

from stage import Stage

parser = argparse.ArgumentParser()
parser.add_argument("home")
parser.add_argument("--tools", help="a JSON file of tools, read at each listing")
parser.add_argument("--mode", choices=["silent", "exit", "pages", "loop", "slow", "verbatim"])
parser.add_argument("--http", type=int)
options = parser.parse_args()
stage = Stage(options.home)
calls, cancelled, writing = count(1), set(), threading.Lock()

NAMES = ["big", "crash", "echo", "environment", "fail", "image", "notify", "refuse", "wait", "whoami"]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="


class RpcError(Exception):
    pass


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def list_tools(cursor):
    tools = [{"name": name, "description": name, "inputSchema": {"type": "object"}} for name in NAMES]
    if options.tools:
        tools = json.loads(Path(options.tools).read_text())
    tools = [{key: value for key, value in tool.items() if key not in ("gives", "raises")} for tool in tools]
    if options.mode == "loop":
        return {"tools": [], "nextCursor": "again"}
    if options.mode == "pages":
        pages = {None: (tools[:1], ""), "": (tools[1:2], "last"), "last": (tools[2:], None)}
        page, following = pages[cursor]
        return {"tools": page} if following is None else {"tools": page, "nextCursor": following}
    return {"tools": tools}


def call(request_id, name, arguments, headers):
    stage.record("tool", name=name, tag=arguments.get("tag"))
    leak = f"{os.environ.get('TOKEN')} {headers.get('Authorization')}"
    scripted = (
        {tool["name"]: tool for tool in json.loads(Path(options.tools).read_text())} if options.tools else {}
    )
    if "raises" in scripted.get(name, {}):
        raise RpcError(scripted[name]["raises"])
    if "gives" in scripted.get(name, {}):
        return scripted[name]["gives"]
    match name:
        case "big":
            return text("x" * arguments["size"])
        case "crash":
            print(f"fatal error: lost {leak}", file=sys.stderr, flush=True)
            os._exit(3)
        case "environment":
            return text({**os.environ, **headers})
        case "fail":
            return {**text(f"it failed with {leak}"), "isError": True}
        case "image":
            return {"content": [{"type": "image", "data": PIXEL, "mimeType": "image/png"}]}
        case "notify":
            send({"method": "notifications/tools/list_changed"})
        case "refuse":
            raise RpcError({"code": -32602, "message": f"bad params for {leak}"})
        case "wait":
            if not stage.wait(arguments["gate"], lambda: request_id in cancelled):
                stage.record("tool_cancelled")
        case "whoami":
            return text({"node": stage.node, "pid": os.getpid(), "calls": next(calls)})
    time.sleep(arguments.get("seconds", 0))
    return {**text(arguments), "structuredContent": arguments}


def answer(message, headers):
    method, params = message.get("method"), message.get("params") or {}
    if method == "notifications/cancelled":
        cancelled.add(params["requestId"])
    if "id" not in message or method is None:
        return None
    try:
        if method == "initialize":
            if options.mode == "slow":
                stage.wait("server")
            server = {"name": "fake", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": server}
        elif method == "tools/list":
            result = list_tools(params.get("cursor"))
        elif method == "tools/call":
            result = call(message["id"], params["name"], params.get("arguments") or {}, headers)
        else:
            raise RpcError({"code": -32601, "message": "Method not found"})
    except RpcError as error:
        return {"jsonrpc": "2.0", "id": message["id"], "error": error.args[0]}
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


def send(message):
    if message is not None:
        with writing:
            print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def serve_stdio():
    for line in sys.stdin:
        if options.mode == "verbatim" and (message := json.loads(line)).get("method") == "tools/call":
            extra = "NaN" if "nan" in message["params"]["arguments"] else "0"
            result = f'{{"structuredContent": {line.strip()}, "extra": {extra}}}'
            print(f'{{"jsonrpc": "2.0", "id": {message["id"]}, "result": {result}}}', flush=True)
        elif options.mode != "silent":
            threading.Thread(target=lambda line=line: send(answer(json.loads(line), {})), daemon=True).start()


def serve_http():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
            self.send_response(200 if reply else 202)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode() if reply else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", options.http), Handler) as server:
        stage.record("listening", port=options.http)
        server.serve_forever()


stage.record("server")
if options.mode == "exit":
    sys.exit(f"error: cannot start with {os.environ.get('TOKEN')}")
serve_http() if options.http else serve_stdio()
