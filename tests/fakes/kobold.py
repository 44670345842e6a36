"""KoboldCpp 1.115 as it was seen to behave, quirks included, with no model behind it."""

import json
import os
import random
import re
import sys
import threading
from pathlib import Path

import slots
from backend import Handler, Listener, Upstream, announce, event, flag, load_weights, stage

file = Path(flag("--config"))
settings = json.loads(file.read_text())
servers, tools = [], []
generating = []  # the `genkey` of each request that runs
aborted = set()
one_lock = threading.Lock()
queue_places = threading.Semaphore(10)
fast_forwards = not (settings.get("nofastforward") or "--nofastforward" in sys.argv)
PARSE_ERROR = 400, {"error": {"code": -32700, "message": "Parse error"}}

# Frozen by PyInstaller, it ignores PYTHONUNBUFFERED.
sys.stdout = os.fdopen(1, "w", buffering=1 if os.isatty(1) or stage.behaviour.get("from_source") else 65536)
if not settings.get("tensor_split"):
    for digit in {"0", "1", "2", "3"}.intersection(settings.get("usecuda") or ()):
        os.environ |= dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), digit)


def load_tools(servers_file):
    """Runs after the port is open, so the list grows while it is being served."""
    for name, definition in json.loads(Path(servers_file).read_text())["mcpServers"].items():
        print(f"Connecting to MCP Server {name}...")
        try:
            (server := Upstream(definition)).spawn()  # it ignores `cwd`
            servers.append(server)
        except OSError as error:
            print(f"MCP Init Error: {error}")
    for server in servers:
        try:
            server.ask("initialize", {}, 180)
            tools.extend((server, tool) for tool in server.ask("tools/list", {}, 180)["result"]["tools"])
        except OSError as error:
            print(f"MCP Setup Error: {error}")
    print(f"Completed load of MCP json file at {servers_file}.")


class Kobold(Handler):
    model = f"koboldcpp/{Path(settings.get('model_param') or 'inactive').stem}"
    chunked = False

    def route(self):
        if self.path == "/api/extra/version":
            return self.reply(200, {"result": "KoboldCpp", "version": "1.115.1", "llm": True, "mcp": True})
        if not self.has_key("KCPP_PASSWORD"):
            return self.reply(401, {"detail": {"error": "Unauthorized", "type": "unauthorized"}})
        if self.path == "/api/extra/perf":
            return self.reply(200, {"idle": int(not generating), "queue": 0})
        if self.path == "/api/extra/abort":
            aborted.update({self.body.get("genkey", "")}.intersection(generating))
            return self.reply(200, {"success": "true", "done": "true"})
        if self.path == "/mcp":
            with one_lock:
                return self.reply(*self.mcp())
        self.record_request()
        if status := self.body.get("status") or stage.behaviour.get("statuses", {}).get(self.path):
            return self.reply(status, {"detail": {"msg": "Error parsing input.", "type": "bad_input"}})
        if not queue_places.acquire(blocking=False):
            busy = {"msg": "Server is busy; please try again later.", "type": "service_unavailable"}
            return self.reply(503, {"detail": busy})
        generating.append(genkey := self.body.get("genkey", ""))
        try:
            throws = not all(isinstance(self.body.get(key, ""), str) for key in ("prompt", "negative_prompt"))
            if throws or not stage.behaviour.get("total_slots"):
                return self.throw() if throws else self.infer()
            with slots.running({**self.body, "cache_prompt": fast_forwards}) as self.reused:
                return self.infer()
        finally:
            generating.remove(genkey)
            queue_places.release()

    def tokens(self):
        return iter([json.dumps(self.reused)]) if self.body.get("recall") else super().tokens()

    def hung_up(self):
        """A plain request runs on until it is aborted."""
        return super().hung_up() if self.body.get("stream") else self.body.get("genkey", "") in aborted

    def throw(self):
        if not self.body.get("stream"):
            return self.reply(200, None)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        return self.end_headers()  # and the connection stays open

    def infer(self):
        match self.path:
            case "/v1/chat/completions" | "/v1/completions":
                self.complete(tool_calls=[])
            case "/v1/embeddings" | "/api/extra/embeddings":
                vector = [0.25, -0.5] if settings.get("embeddingsmodel") else []
                self.reply(
                    200, {"model": self.model if vector else "inactive", "data": [{"embedding": vector}]}
                )
            case "/api/v1/generate":
                self.reply(200, {"results": [{"text": "".join(self.tokens())}]})
            case "/api/extra/tokencount":
                self.reply(200, {"value": len(re.findall(r"\w+|[^\w\s]", self.body["prompt"]))})
            case "/api/extra/generate/stream":
                ends = [*((token, None) for token in self.tokens()), ("", "stop")]
                self.stream(event({"token": token, "finish_reason": end}, "message") for token, end in ends)
            case "/api/chat" | "/api/generate":
                lines = [{"response": token, "done": False} for token in self.tokens()] + [{"done": True}]
                self.stream(json.dumps({"model": self.model, **line}) + "\n" for line in lines)  # as SSE
            case _:
                self.reply(404, {"detail": "Not Found"})

    def mcp(self):
        if self.body["method"] == "tools/list":
            stage.record("listing")
            listed = {"tools": [tool for _, tool in tools]}
            return 200, {"jsonrpc": "2.0", "id": random.randrange(100_000, 999_999), "result": listed}
        reply = None
        try:
            for server, tool in tools:  # a duplicate runs on every server that has it
                if tool["name"] == self.body["params"]["name"]:
                    reply = {**server.ask("tools/call", self.body["params"], 180), "id": self.body["id"]}
        except OSError:
            return PARSE_ERROR  # and the server is never restarted
        return (200, reply) if reply else (400, {"error": {"code": -32700, "message": "Tool not found"}})


announce(Kobold.model, settings=settings, file=str(file), mode=file.stat().st_mode & 0o777)
print(f"Namespace({settings}, password={os.environ.get('KCPP_PASSWORD')!r})")
weights = settings.get("model_param")
if weights and not weights.startswith("http") and not Path(weights).exists():
    print(f"Cannot find text model file: {weights}")
    sys.exit(2)
load_weights()
port = settings["port_param"] if settings.get("port_param", 5001) != 5001 else int(flag("--port"))
listener = Listener((flag("--host"), port), Kobold)
if servers_file := flag("--mcpfile") or settings.get("mcpfile"):
    threading.Thread(target=load_tools, args=(servers_file,), daemon=True).start()
print("Please connect to custom endpoint", flush=True)
listener.serve_forever()
