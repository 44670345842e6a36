"""A server that only chats, with a chat template as strict as any.

A request's `reply` gives the `thinking`, `text`, `calls` and `finish` of its answer, and may name a `gate` to
wait at or say `die`. With none, the server plays a model that does a coding agent's task: it runs a shell
command, finds and calls the MCP tool `whoami`, and reports what that gave. Each request is saved whole.
"""

import json
import os
import re
import sys
import time
from itertools import pairwise

from backend import Handler, announce, event, flag, listen, stage

PROMPT_TOKENS, CACHED_TOKENS = 100, 60
CONTEXT = int(flag("--context") or 32768)
COMMAND = "echo neigh > done.txt"
SHELLS = {
    "Bash": {"command": COMMAND},
    "exec_command": {"cmd": COMMAND},
    "bash": {"command": COMMAND, "description": "Writes a file"},
    "run_shell_command": {"command": COMMAND, "is_background": False},
}
SEARCHES = {name: {"query": "select:mcp__hostler__whoami"} for name in ("ToolSearch", "tool_search")}


def refusal(body):
    roles = [message["role"] for message in body["messages"]]
    if "system" in roles[1:] or not set(roles) <= {"system", "user", "assistant", "tool"}:
        return "System message must be at the beginning."
    if "--alternate" in sys.argv and any(a == b != "tool" for a, b in pairwise(roles)):
        return "Conversation roles must alternate user/assistant/user/assistant/..."
    if (asked := body.get("max_tokens") or 0) + PROMPT_TOKENS > CONTEXT:
        return (
            f"This model's maximum context length is {CONTEXT} tokens. However, you requested "
            f"{asked + PROMPT_TOKENS} tokens ({PROMPT_TOKENS} in the messages, {asked} in the completion)."
        )
    return body.get("refuse", {}).get(next((key for key in body.get("refuse", {}) if key in body), ""), "")


def next_step(body):
    tools = [tool["function"]["name"] for tool in body.get("tools") or ()]
    called = [call["function"]["name"] for each in body["messages"] for call in each.get("tool_calls") or ()]
    if "*file listing*" in json.dumps(body["messages"]):  # This is Aider's format for an edit.
        return {"text": "done.txt\n```\nneigh\n```\n"}
    whoami = {name: {} for name in tools if name.endswith("whoami")}
    for choices in (SHELLS, whoami or SEARCHES):
        for name in choices.keys() & set(tools) - set(called):
            return {
                "thinking": "Next step.",
                "calls": [{"name": name, "arguments": json.dumps(choices[name])}],
            }
    results = json.dumps([each["content"] for each in body["messages"] if each["role"] == "tool"])
    node = re.search(r"node\W+(\w+)", results[results.rfind("node") :])
    return {"text": f"The tool ran on node {node[1]}." if node else "Hello."}


class ChatOnly(Handler):
    model = "theirs"

    def route(self):
        if self.path == "/health":
            return self.reply(200, {})
        if self.path in ("/v1/messages", "/v1/responses") and "--native" in sys.argv:
            return self.native()
        if self.path != "/v1/chat/completions":
            return self.reply(404, {"detail": "Not Found"})
        self.save_request()
        if message := refusal(self.body):
            return self.reply(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})
        wanted = self.body.get("reply") or next_step(self.body)
        finish = wanted.get("finish", "tool_calls" if wanted.get("calls") else "stop")
        calls = [
            {"id": f"call_{index}", "type": "function", "function": call}
            for index, call in enumerate(wanted.get("calls", ()))
        ]
        details = {"prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
        usage = {"usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": 5, **details}}
        if self.body.get("stream"):
            return self.stream(self.events(wanted, calls, finish, usage))
        message = {
            "content": wanted.get("text"),
            "reasoning_content": wanted.get("thinking"),
            "tool_calls": calls,
        }
        return self.reply(
            200, {"choices": [{"index": 0, "message": message, "finish_reason": finish}], **usage}
        )

    def save_request(self):
        (file := stage.shared / f"request-{time.time_ns()}.json").write_bytes(self.raw)
        stage.record("request", path=self.path, file=str(file), headers=dict(self.headers))

    def native(self):
        self.save_request()
        whole = {
            "id": "resp_theirs",
            "model": self.model,
            "output": [{"role": "assistant", "content": "Native."}],
        }
        if not self.body.get("stream"):
            return self.reply(200, whole)
        key, last = (
            ("message", "message_stop") if "messages" in self.path else ("response", "response.completed")
        )
        return self.stream([event({"type": last, key: whole}, last)])

    def events(self, wanted, calls, finish, usage):
        def chunk(delta, finish=None):
            return event({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": self.model}
        yield chunk({"role": "assistant", "content": ""})
        for key, name in (("reasoning_content", "thinking"), ("content", "text")):
            yield from (chunk({key: piece}) for piece in pieces(wanted.get(name, "")))
        for index, call in enumerate(calls):
            opening = {"name": call["function"]["name"], "arguments": ""}
            yield chunk({"tool_calls": [{**call, "index": index, "function": opening}]})
            for piece in pieces(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if "gate" in wanted and not stage.wait(wanted["gate"], self.hung_up):
            raise ConnectionError
        if wanted.get("die"):
            os._exit(9)
        yield chunk({}, finish)
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield event({**head, "choices": [], **usage})
        yield "data: [DONE]\n\n"


def pieces(text):
    return [text[start : start + 5] for start in range(0, len(text), 5)]


announce(ChatOnly.model)
listen("127.0.0.1", ChatOnly).serve_forever()
