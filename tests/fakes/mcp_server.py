"""An MCP server over stdio or HTTP, that can misbehave on request. It is of the legacy era, and by mode:

- `modern` speaks only 2026-07-28, `serial` has one thread, and `events` answers with event streams.
- `sessions` forgets its first two sessions once the gate `expire` is open, which may hold the status to give.
- `strict` exits at a request before `initialize`, and `deaf` ignores it.
- `brittle` exits at an unknown method, as the Python SDK's 1.6 and 1.9 do.
- `locked` answers 401 unless its token is "right", and `tidy` needs a moment after its stdin closes.

Any call can have it `flood` its output for `seconds`, or report `steps` of progress.
"""

import argparse
import json
import os
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from attempts import allowed
from offers import Offers, RpcError
from stage import Stage

parser = argparse.ArgumentParser()
parser.add_argument("home")
parser.add_argument("--tools", help="a JSON file of tools, read at each listing")
parser.add_argument(
    "--mode",
    choices=[
        "silent",
        "exit",
        "exit-once",
        "pages",
        "loop",
        "slow",
        "verbatim",
        "modern",
        "sessions",
        "serial",
        "events",
        "tidy",
        "strict",
        "deaf",
        "brittle",
        "locked",
    ],
)
parser.add_argument("--offers", help="a JSON file of prompts and resources")
parser.add_argument("--given", action="append", help="a path that it does nothing with")
parser.add_argument("--http", type=int)
options = parser.parse_args()
stage = Stage(options.home)
calls, sessions, cancelled, writing = count(1), count(1), set(), threading.Lock()
offers, initialized = Offers(options.offers, stage), threading.Event()
MODERN = "2026-07-28"

NAMES = ["big", "crash", "echo", "environment", "fail", "image", "notify", "refuse", "wait", "whoami"]
SCRIPT_KEYS = ("gives", "raises", "steps", "asks")
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
FLOODS = {
    "text": b"retry\n",
    "stderr": b"retry\n",
    "no newline": b"x",
    "logs": b'{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"x"}}\n',
    "changes": b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n',
    "pings": b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n',
    "replies": b'{"jsonrpc":"2.0","id":0,"result":{}}\n',
}


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def list_tools(cursor):
    tools = [{"name": name, "description": name, "inputSchema": {"type": "object"}} for name in NAMES]
    if options.tools:
        tools = json.loads(Path(options.tools).read_text())
    tools = [{key: value for key, value in tool.items() if key not in SCRIPT_KEYS} for tool in tools]
    if options.mode == "loop":
        return {"tools": [], "nextCursor": "again"}
    if options.mode == "pages":
        pages = {None: (tools[:1], ""), "": (tools[1:2], "last"), "last": (tools[2:], None)}
        page, following = pages[cursor]
        return {"tools": page} if following is None else {"tools": page, "nextCursor": following}
    return {"tools": tools}


def call(request_id, params, headers):
    name, arguments = params["name"], params.get("arguments") or {}
    stage.record("tool", name=name, tag=arguments.get("tag"))
    leak = f"{os.environ.get('TOKEN')} {headers.get('Authorization')}"
    scripted = (
        {tool["name"]: tool for tool in json.loads(Path(options.tools).read_text())} if options.tools else {}
    )
    steps = arguments.get("steps") or scripted.get(name, {}).get("steps", 0)
    # FastMCP writes its progress as 1.0, and not as 1.
    for step in range(steps if "progressToken" in params.get("_meta", {}) else 0):
        progress = {
            "progressToken": params["_meta"]["progressToken"],
            "progress": float(step),
            "total": float(steps),
        }
        send(
            {"method": "notifications/progress", "params": {**progress, "message": arguments.get("tag", "")}}
        )
    if "asks" in scripted.get(name, {}):
        if "inputResponses" in params:
            return text(params)
        return {"resultType": "input_required", "inputRequests": scripted[name]["asks"], "requestState": "s1"}
    if "raises" in scripted.get(name, {}):
        raise RpcError(scripted[name]["raises"])
    if "gives" in scripted.get(name, {}):
        return scripted[name]["gives"]
    if (kind := arguments.get("flood")) and not options.http:
        with writing:
            pipe = sys.stderr if kind == "stderr" else sys.stdout
            stage.flood(FLOODS[kind], arguments["seconds"], pipe.buffer)
            print(flush=True)
        return text("flooded")
    match name:
        case "big":
            return text("x" * arguments["size"])
        case "crash":
            print(f"fatal error: lost {leak} on {arguments}", file=sys.stderr, flush=True)
            os._exit(3)
        case "environment":
            return text({**os.environ, **headers, **{name.lower(): value for name, value in headers.items()}})
        case "fail":
            return {**text(f"it failed with {leak}"), "isError": True}
        case "image":
            return {"content": [{"type": "image", "data": PIXEL, "mimeType": "image/png"}]}
        case "notify":
            send({"method": "notifications/tools/list_changed"})
        case "refuse":
            raise RpcError({"code": -32602, "message": f"bad params for {leak}"})
        case _ if name == "wait" or name.startswith("wait_"):
            if not stage.wait(arguments["gate"], lambda: request_id in cancelled):
                stage.record("tool_cancelled")
        case "try":
            return text(allowed(arguments["attempts"]))
        case "save_note" | "read_notes":
            with (stage.shared / f"{stage.node}.notes").open("a+") as notes:
                notes.write(f"{arguments['note']}\n" if name == "save_note" else "")
                notes.seek(0)
                return text(notes.read().split())
        case "whoami":
            return text({"node": stage.node, "pid": os.getpid(), "calls": next(calls)})
    time.sleep(arguments.get("seconds", 0))
    return {**text(arguments), "structuredContent": arguments}


def check_modern(method, params, headers):
    meta = params.get("_meta", {})
    if method == "initialize":
        raise RpcError({"code": -32601, "message": "Method not found"})
    if meta.get("io.modelcontextprotocol/protocolVersion") != MODERN:
        raise RpcError({"code": -32602, "message": "_meta names no protocol version"})
    if "io.modelcontextprotocol/clientCapabilities" not in meta:
        raise RpcError({"code": -32602, "message": "_meta names no capabilities"})
    mirrored = {
        "MCP-Protocol-Version": MODERN,
        "Mcp-Method": method,
        "Mcp-Name": params.get("name") or params.get("uri"),
    }
    if options.http and any(headers.get(name) != value for name, value in mirrored.items()):
        raise RpcError({"code": -32020, "message": "a header differs from the body"})


def answer(message, headers):
    method, params = message.get("method"), message.get("params") or {}
    if method == "notifications/cancelled":
        cancelled.add(params["requestId"])
    if "id" not in message or method is None:
        return None
    if options.mode == "brittle" and method not in ("initialize", "tools/list", "tools/call"):
        os._exit(1)
    if options.mode in ("strict", "deaf") and method != "initialize" and not initialized.is_set():
        return None if options.mode == "deaf" else os._exit(1)
    try:
        if options.mode == "modern":
            check_modern(method, params, headers)
        if options.mode == "modern" and method == "server/discover":
            result = {"supportedVersions": [MODERN], "capabilities": offers.capabilities}
        elif method == "initialize":
            if options.mode == "slow":
                stage.wait("server")
            server = {"name": "fake", "version": "1"}
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": offers.capabilities,
                "serverInfo": server,
            }
            initialized.set()
        elif method == "tools/list" and "tools" in offers.capabilities:
            result = list_tools(params.get("cursor"))
        elif method == "tools/call":
            result = call(message["id"], params, headers)
        else:
            result = offers.answer(method, params)
    except RpcError as error:
        return {"jsonrpc": "2.0", "id": message["id"], "error": error.args[0]}
    if options.mode == "modern":
        cache_hints = {} if method == "tools/call" else {"ttlMs": 0, "cacheScope": "private"}
        result = {"resultType": "complete", **result, **cache_hints}
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


def send(message):
    if message is not None:
        with writing, suppress(BrokenPipeError):  # its host may have crashed
            print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def serve_stdio():
    for line in sys.stdin:
        if '"method"' not in line:
            continue
        if options.mode == "verbatim" and (message := json.loads(line)).get("method") == "tools/call":
            extra = "NaN" if "nan" in message["params"]["arguments"] else "0"
            result = f'{{"structuredContent": {line.strip()}, "extra": {extra}}}'
            print(f'{{"jsonrpc": "2.0", "id": {message["id"]}, "result": {result}}}', flush=True)
        elif options.mode == "serial":
            send(answer(json.loads(line), {}))
        elif options.mode != "silent":
            threading.Thread(target=lambda line=line: send(answer(json.loads(line), {})), daemon=True).start()
    if options.mode == "tidy":
        time.sleep(0.3)
        stage.record("cleaned_up")


def serve_http():
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        cookie = None

        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if options.mode == "sessions" and self.path == "/mcp":  # as the Python SDK's first releases do
                self.send_response(307)
                self.send_header("Location", "/mcp/")
                return self.end_headers()
            if self.headers.get("Mcp-Session-Id") in ("1", "2") and (stage.home / "gates/expire").exists():
                stage.record("session_refused", method=message.get("method"))
                error = {"code": -32000, "message": "Bad Request"}
                status = int((stage.home / "gates/expire").read_text() or 404)
                return self.reply(status, {"jsonrpc": "2.0", "id": None, "error": error})
            if options.mode == "locked" and self.headers.get("Authorization") != "Bearer right":
                return self.reply(401, {"error": "invalid_token"})
            if options.mode == "events" and "id" in message:
                return self.stream(message)
            reply = answer(message, self.headers)
            status = 200 if reply else 202
            if reply and "error" in reply and options.mode == "modern":
                status = 404 if reply["error"]["code"] == -32601 else 400
            arguments = (message.get("params") or {}).get("arguments", {})
            status, self.cookie = arguments.get("status", status), arguments.get("cookie")
            if arguments.get("garbled"):
                reply = {"jsonrpc": "2.0", "id": message["id"], "result": arguments["tag"]}
            if arguments.get("denied"):
                status, reply = 403, {"error": {"code": -32000, "message": arguments["tag"]}}
            opens_session = options.mode == "sessions" and message.get("method") == "initialize"
            self.reply(status, reply, next(sessions) if opens_session else None)
            if gate := arguments.get("body_ends_at"):
                stage.wait(gate)  # the body has no length, so it lasts until the connection closes
            return None

        def stream(self, message):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            arguments = (message.get("params") or {}).get("arguments", {})
            with suppress(ConnectionError):
                if kind := arguments.get("flood"):
                    stage.flood(b"data: " + FLOODS[kind] + b"\n", arguments["seconds"], self.wfile)
                self.wfile.write(f"data: {json.dumps(answer(message, self.headers))}\n\n".encode())

        def reply(self, status, body, session=None):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if self.cookie:
                self.send_header("Set-Cookie", self.cookie)
            if status == 303:
                self.send_header("Location", "/mcp")
            if session:
                self.send_header("Mcp-Session-Id", str(session))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(json.dumps(body).encode() if body else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", options.http), Handler) as server:
        stage.record("listening", port=options.http)
        server.serve_forever()


stage.record("server", token=os.environ.get("TOKEN"))
if options.mode == "exit-once" and not (marker := stage.shared / "exited-once").exists():
    marker.touch()
    options.mode = "exit"
if options.mode == "exit" or (stage.home / "gates/no-restart").exists():
    sys.exit(f"error: cannot start with {os.environ.get('TOKEN')}")
serve_http() if options.http else serve_stdio()
