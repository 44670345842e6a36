"""llama-server as it was seen to behave, quirks included, with no model behind it."""

import json
import math
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from stage import Stage

IS_OLD = Stage(sys.argv[1]).behaviour.get("old")
if "--help" in sys.argv:
    text = Path(__file__).with_name("llama-help.txt").read_text()
    print(text.replace("--load-mode MODE --mcp-servers-config PATH", "--no-mmap --mlock") if IS_OLD else text)
    sys.exit()
if "--list-devices" in sys.argv:
    # A Vulkan build. It leaves software devices out, unless the variable names them.
    raw = json.loads((Path(sys.argv[1]) / "devices.json").read_text())
    shown = [index for index, (name, _) in enumerate(raw) if name != "llvmpipe"]
    if (named := os.environ.get("GGML_VK_VISIBLE_DEVICES")) is not None:
        shown = list(map(int, named.split(",")))
    if max(shown) >= len(raw):
        sys.exit("ggml_vulkan: Invalid device index in GGML_VK_VISIBLE_DEVICES.")
    print("Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)")
    for number, (name, megabytes) in enumerate(raw[index] for index in shown):
        print(f"  Vulkan{number}: {name} ({megabytes} MiB, {megabytes - 1024} MiB free)")
    sys.exit()

import slots  # noqa: E402
from backend import CONTEXT_IS_FULL, Handler, Upstream, announce, event, flag, listen, load_weights, stage  # noqa: E402

ready = threading.Event()
tools = {}
prompts = {}  # the tokens of each running request


def error(code, message, kind):
    return code, {"error": {"code": code, "message": message, "type": kind}}


NOT_FOUND = error(404, "File Not Found", "not_found_error")


def discover(file):
    """Each server is started, asked for its first page and killed. One that fails is only logged."""
    for name, definition in json.loads(Path(file).read_text())["mcpServers"].items():
        server = Upstream(definition)
        server.lock = threading.Lock()
        try:
            server.start(10)
            for tool in server.ask("tools/list", {}, 10)["result"]["tools"]:
                tools.setdefault(f"{name}_{tool['name']}", (server, tool))
        except OSError:
            print(f"MCP server {name} dropped", flush=True)
        with suppress(AttributeError):
            server.process.kill()
            server.process.wait()


class Llama(Handler):
    model = flag("--alias")
    sends_timings = True
    reused = None

    def route(self):
        if self.path != "/health" and not self.has_key("LLAMA_API_KEY"):
            return self.reply(*error(401, "Invalid API Key", "authentication_error"))
        if "Origin" in self.headers or not self.headers["Host"].startswith("127.0.0.1"):
            return self.reply(*error(403, "foreign origin", "permission_error"))
        if not ready.is_set():
            return self.reply(*error(503, "Loading model", "unavailable_error"))
        if self.path == "/health":
            return self.reply(200, {"status": "ok"})
        if self.path == "/props":
            count, settings = stage.behaviour.get("total_slots"), {"n_ctx": stage.behaviour.get("n_ctx", 0)}
            return self.reply(200, {"total_slots": count, "default_generation_settings": settings})
        if self.path == "/tools":
            return self.reply(*(self.call_tool() if self.command == "POST" else self.list_tools()))
        if self.path.startswith("/slots/"):
            number, _, action = self.path.removeprefix("/slots/").partition("?action=")
            return self.reply(*slots.act(int(number), action, self.body["filename"]))
        self.record_request()
        if status := self.body.get("status") or stage.behaviour.get("status"):
            return self.reply(*error(status, f"refused {self.headers['Authorization']}", "server_error"))
        for kind, key in (("image", b'"image_url"'), ("audio", b'"input_audio"')):
            if key in self.raw and not flag("--mmproj"):
                hint = "hint: if this is unexpected, you may need to provide the mmproj"
                return self.reply(*error(500, f"{kind} input is not supported - {hint}", "server_error"))
        return self.infer()

    def infer(self):
        match self.path, self.body.get("stream"):
            case "/v1/chat/completions" | "/v1/completions", _:
                self.complete_within_context()
            case "/v1/embeddings", _ if "--embeddings" not in sys.argv:
                self.reply(*error(501, "This server does not support embeddings", "not_supported_error"))
            case "/v1/embeddings", _:
                inputs = self.body["input"] if isinstance(self.body.get("input"), list) else [""]
                data = [
                    {"object": "embedding", "index": n, "embedding": [0.25, -0.5]} for n in range(len(inputs))
                ]
                self.reply(200, {"model": self.body.get("model"), "object": "list", "data": data})
            case "/infill", _ if "--spm-infill" not in sys.argv:
                self.reply(*error(501, "Infill is not supported by this model", "not_supported_error"))
            case "/infill", is_stream:
                text = f"between {self.body['input_prefix']} and {self.body['input_suffix']}"
                last = {"stop": True, "model": self.model, "tokens_predicted": 4, "tokens_evaluated": 7}
                if is_stream:
                    self.stream(map(event, ({"content": text, "stop": False}, {"content": "", **last})))
                else:
                    self.reply(200, {"content": text, **last})
            case "/v1/rerank", _ if len(self.raw) > 4096:
                cause = "is too large to process. increase the physical batch size (current batch size: 512)"
                self.reply(*error(500, f"input (1502 tokens) {cause}", "server_error"))
            case path, _ if path.startswith("/v1/"):
                self.reply(200, {"model": self.model, "path": path})
            case _:
                self.reply(*NOT_FOUND)

    def complete_within_context(self):
        """The real server fails every running request when its context is full, and not only the last."""
        prompts[self] = len(self.raw) // 4
        try:
            if sum(prompts.copy().values()) > stage.behaviour.get("n_ctx", math.inf):
                stage.record("context_is_full")
                return self.reply(500, CONTEXT_IS_FULL)
            if not stage.behaviour.get("total_slots"):
                return self.complete()
            with slots.running(self.body) as reused:
                self.reused = reused if self.body.get("recall") else None
                return self.complete()
        finally:
            prompts.pop(self, None)

    def timings(self, generated):
        if not self.reused:
            return super().timings(generated)
        cached, read = self.reused["cached"], self.reused["read"]
        return {"cache_n": cached, "prompt_n": read, "prompt_ms": read * 2.5, "predicted_n": generated}

    def tokens(self):
        if self.reused:
            yield json.dumps(self.reused | {"node": stage.node})
        yield from super().tokens() if "script" in self.body or not self.reused else ()
        prompts.pop(self, None)  # It is free before the reply has ended.

    def list_tools(self):
        stage.record("listing")
        if not flag("--mcp-servers-config"):
            return 403, {"error": {"message": "this feature is disabled", "type": "feature_disabled"}}
        entries = []
        for name, (_, tool) in tools.items():
            function = {
                "name": name,
                "description": tool.get("description", ""),
                "parameters": tool["inputSchema"],
            }
            entries.append(
                {"tool": name, "type": "mcp", "definition": {"type": "function", "function": function}}
            )
        return 200, entries

    def call_tool(self):
        if self.body["tool"] not in tools:
            return NOT_FOUND
        server, tool = tools[self.body["tool"]]
        arguments = {k: v for k, v in self.body["params"].items() if k not in ("cwd", "runtime", "resp_type")}
        if "x-tool-cwd" in self.headers:
            arguments["cwd"] = self.headers["x-tool-cwd"]
        seconds = server.definition.get("timeout_ms", 30_000) / 1000
        try:
            with server.lock:
                if server.process.poll() is not None:
                    server.start(10)
                reply = server.ask(
                    "tools/call", {"name": tool["name"], "arguments": arguments}, seconds, self.hung_up
                )
        except OSError as failure:
            return 200, {"error": str(failure)}
        if "error" in reply:
            return 200, {"error": reply["error"]["message"]}
        text = "\n".join(part["text"] for part in reply["result"]["content"] if part["type"] == "text")
        return 200, {"error" if reply["result"].get("isError") else "plain_text_response": text}


announce(Llama.model)
for rejected in {"--no-flash-attn", *["--mcp-servers-config"] * bool(IS_OLD)} & set(sys.argv):
    sys.exit(f"error: invalid argument: {rejected}")
if Path(flag("--model") or "").name.startswith("broken"):
    sys.exit("llama_model_load: error loading model")
if servers_file := flag("--mcp-servers-config"):
    discover(servers_file)
listener = listen(flag("--host"), Llama)
threading.Thread(target=lambda: (load_weights(), ready.set()), daemon=True).start()
listener.serve_forever()
