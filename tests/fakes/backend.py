"""What the fake backends share: inference that a request can script, and an MCP client.

A request's `script` lists the steps of its reply: a string is a token, {"gate": NAME} waits,
{"pause": SECONDS} sleeps, {"flood": N} sends N tokens of 64 kB, {"weights": true} names the weights' file,
{"log": TEXT} prints a line, {"print": SECONDS} floods the output, and {"die": true} ends the process.
{"context_is_full": true} fails it as llama-server does.
{"try": PAIRS} answers with those of these attempts that its sandbox allows.
In a stream, {"call": NAME, "arguments": TEXT} calls a tool; a number for NAME picks one of the request's.
A client that cannot send `script` may give it as its last message. Tools' results are repeated back.
Every prompt counts as 7 tokens.
"""

import hashlib
import json
import os
import queue
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from attempts import allowed
from stage import Stage

stage = Stage(sys.argv.pop(1))
PROMPT_TOKENS = 7
CONTEXT_IS_FULL = {
    "error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}
}
STUBBORN = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(600)"


def flag(name):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else None


def announce(model, **facts):
    if stage.behaviour.get("hashes_weights") and flag("--model"):
        with open(flag("--model"), "rb") as weights:
            facts["weights_hash"] = hashlib.file_digest(weights, "sha256").hexdigest()
    stage.record("start", model=model, argv=sys.argv[1:], env=dict(os.environ), **facts)
    if stage.behaviour.get("stubborn_child"):
        child = subprocess.Popen([sys.executable, "-S", "-c", STUBBORN], stdout=subprocess.PIPE)
        child.stdout.readline()
        stage.record("child", child=child.pid)
    if stage.behaviour.get("daemon"):
        # In a session of its own, and with no parent left to lead to it.
        script = f'"{sys.executable}" -S -c "import time; time.sleep(600)" >/dev/null 2>&1 & echo $!'
        pid = subprocess.check_output(script, shell=True, start_new_session=True)
        stage.record("child", child=int(pid))
    if megabytes := stage.behaviour.get("gpu_mb"):
        import gpu

        gpu.hold(megabytes)
        worker = subprocess.Popen([sys.executable, gpu.__file__, str(megabytes)], stdout=subprocess.PIPE)
        worker.stdout.readline()
    if (times := stage.behaviour.get("out_of_memory", {}).get(model)) and times >= stage.starts(model):
        sys.exit("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory")
    if stage.behaviour.get("fail_start"):
        sys.exit(f"error: failed to load with {dict(os.environ)}")


def load_weights():
    if gate := stage.behaviour.get("load_gate"):
        stage.wait(gate)


class Upstream:
    """One MCP server, spoken to one request at a time."""

    def __init__(self, definition):
        self.definition = definition
        self.process = None
        self._ids = count(1)

    def start(self, seconds):
        self.spawn()
        self.ask("initialize", {}, seconds)

    def spawn(self):
        if command := self.definition.get("command"):
            self.process = subprocess.Popen(
                [command, *self.definition.get("args", [])],
                env=os.environ | self.definition.get("env", {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self._lines = queue.Queue()
            threading.Thread(target=self._read, args=(self.process, self._lines), daemon=True).start()

    def ask(self, method, params, seconds, given_up=lambda: False):
        """Raises OSError if the server is gone or late."""
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        if url := self.definition.get("url"):
            import urllib.request  # here, as hundreds of fakes start and few need it

            post = urllib.request.Request(
                url, json.dumps(request).encode(), self.definition.get("headers", {})
            )
            return json.load(urllib.request.urlopen(post))
        self._write(request)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not given_up():
            with suppress(queue.Empty):
                if (reply := self._lines.get(timeout=0.02)) is None:
                    os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)  # KoboldCpp reaps none
                    raise OSError("transport closed")
                if reply.get("id") == request["id"]:
                    return reply
        self._write({"method": "notifications/cancelled", "params": {"requestId": request["id"]}})
        raise OSError("request timed out")

    def _write(self, message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    @staticmethod
    def _read(process, lines):
        for line in process.stdout:
            lines.put(json.loads(line))
        lines.put(None)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    model = ""  # the name that replies carry
    chunked = True
    sends_timings = False

    def do_GET(self):
        self.raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body = json.loads(self.raw) if self.raw else {}
        try:
            self.route()
        except ConnectionError:
            stage.record("hang_up", tag=self.body.get("tag"))
            self.close_connection = True

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def has_key(self, variable):
        return self.headers.get("Authorization") == f"Bearer {os.environ[variable]}"

    def hung_up(self):
        readable, _, _ = select.select([self.connection], [], [], 0)
        return bool(readable) and not self.connection.recv(1, socket.MSG_PEEK)

    def reply(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json; charset=utf-8")
        for name, value in {**(headers or {}), "Content-Length": str(len(data))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def record_request(self):
        facts = {"sha": hashlib.sha256(self.raw).hexdigest(), "raw": self.raw[:2000].decode(errors="replace")}
        stage.record("request", path=self.path, tag=self.body.get("tag"), headers=dict(self.headers), **facts)

    def script(self):
        messages = self.body.get("messages")
        last = messages[-1] if "script" not in self.body and isinstance(messages, list) and messages else {}
        if last.get("role") == "tool":
            return [message["content"] for message in messages if message["role"] == "tool"]
        is_script = str(last.get("content")).startswith(('["', '[{"'))
        return json.loads(last["content"]) if is_script else self.body.get("script", [stage.node])

    def call_deltas(self):
        """As llama-server streams them: the name first, and then the arguments in pieces."""
        for index, step in enumerate(
            step for step in self.script() if isinstance(step, dict) and "call" in step
        ):
            name, arguments = step["call"], step["arguments"]
            name = self.body["tools"][name]["function"]["name"] if isinstance(name, int) else name
            opening = {"name": name, "arguments": arguments[:1]}
            yield {
                "tool_calls": [
                    {"index": index, "id": f"call{index}", "type": "function", "function": opening}
                ]
            }
            for start in range(1, len(arguments), 8):
                yield {
                    "tool_calls": [{"index": index, "function": {"arguments": arguments[start : start + 8]}}]
                }

    def tokens(self):
        time.sleep(stage.behaviour.get("delay", 0))
        for step in self.script():
            if isinstance(step, str):
                yield step
            elif "gate" in step and not stage.wait(step["gate"], self.hung_up):
                raise ConnectionError
            elif "weights" in step:
                yield os.path.basename(flag("--model"))
            elif "try" in step:
                yield json.dumps(allowed(step["try"]))
            elif "pause" in step:
                time.sleep(step["pause"])
            elif "flood" in step:
                for number in range(step["flood"]):
                    stage.record("flooded", count=number + 1)
                    yield "x" * 65536
            elif "log" in step:
                print(step["log"], flush=True)
            elif "print" in step:
                stage.flood(b"retry\n", step["print"], sys.stderr.buffer)
            elif "context_is_full" in step:
                yield CONTEXT_IS_FULL
            elif "die" in step:
                os._exit(9)

    def stream(self, pieces, content_type="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header(*(("Transfer-Encoding", "chunked") if self.chunked else ("Connection", "close")))
        self.end_headers()
        for piece in pieces:
            data = piece.encode()
            # A long event is cut inside its first character that is not ASCII.
            cut = data.find(b"\xc3") + 1 if len(data) > 65536 else 0
            for part in filter(None, (data[:cut], data[cut:])):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part) if self.chunked else part)
        self.wfile.write(b"0\r\n\r\n" * self.chunked)

    def timings(self, generated):
        return {"cache_n": PROMPT_TOKENS - 1, "prompt_n": 1, "predicted_n": generated}

    def complete(self, **message_extras):
        def chunk(delta, finish=None, **extras):
            said = {"delta": delta} if is_chat else {"text": delta.get("content") or ""}
            choice = {"index": 0, **said, "finish_reason": finish}
            return event({**head, "object": "chat.completion.chunk", "choices": [choice], **extras})

        def chunks():
            number = 0
            for number, token in enumerate(self.tokens(), 1):
                if number == 1:
                    yield chunk({"role": "assistant", "content": None})
                if token is CONTEXT_IS_FULL:
                    yield event(token)
                    return
                running = {"timings": self.timings(number)} if self.body.get("timings_per_token") else {}
                yield chunk({"content": token}, **running)
            calls = list(self.call_deltas())
            yield from map(chunk, calls)
            finish = "tool_calls" if calls else "stop"
            last = {"timings": self.timings(number)} if self.sends_timings else {}
            if self.body.get("stream_options", {}).get("include_usage"):
                yield chunk({}, finish)
                yield event(
                    {**head, "object": "chat.completion.chunk", "choices": [], **usage(number), **last}
                )
            else:
                yield chunk({}, finish, **last)
            yield "data: [DONE]\n\n"
            if gate := self.body.get("gate_after_done"):  # a real server's gap here is a moment long
                stage.wait(gate, self.hung_up)

        def usage(number):
            counts = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": number}
            return {"usage": {**counts, "total_tokens": PROMPT_TOKENS + number}}

        is_chat = "chat" in self.path
        head = {"id": "chatcmpl-1", "created": 1, "model": self.model}
        if self.body.get("stream"):
            return self.stream(chunks())
        if CONTEXT_IS_FULL in (pieces := list(self.tokens())):
            return self.reply(500, CONTEXT_IS_FULL)
        content = "".join(pieces)
        message = {"role": "assistant", "content": content, **message_extras}
        said = {"message": message} if is_chat else {"text": content}
        choice = {"index": 0, **said, "finish_reason": "stop"}
        counts = usage(len(pieces)) | ({"timings": self.timings(len(pieces))} if self.sends_timings else {})
        return self.reply(200, {**head, "object": "chat.completion", "choices": [choice], **counts})


def event(data, name=None):
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, ensure_ascii=False)}\n\n"


class Listener(ThreadingHTTPServer):
    request_queue_size = 1024


class UnixListener(socketserver.ThreadingUnixStreamServer):
    request_queue_size = 1024
    daemon_threads = True


def listen(host, handler):
    if not host.endswith(".sock"):
        return Listener((host, int(flag("--port"))), handler)
    handler.disable_nagle_algorithm = False
    return UnixListener(host, handler)
