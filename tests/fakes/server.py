"""An OpenAI-compatible server that, like vLLM and Ollama, answers only to its own name for the model.

It takes vLLM's and SGLang's flags, as their source has them.
"""

import os
import sys
from pathlib import Path

from backend import PROMPT_TOKENS, Handler, announce, flag, listen, load_weights, stage

# SGLang reads flags from this file too.
CONFIG = dict(line.split(": ") for line in Path(flag("--config") or os.devnull).read_text().splitlines())
KEY = flag("--api-key") or CONFIG.get("api-key") or os.environ.get("VLLM_API_KEY")
CONTEXT = int(flag("--context-length") or 0)
PREFIX = flag("--root-path") or ""
SLEEP_ROUTES = {
    **dict.fromkeys(("/sleep", "/release_memory_occupation"), "sleep"),
    **dict.fromkeys(("/wake_up", "/resume_memory_occupation"), "wake"),
    "/is_sleeping": "",
}


class Server(Handler):
    model = flag("--served-model-name")
    is_asleep = False

    def route(self):
        path = self.path.removeprefix(PREFIX) if self.path.startswith(PREFIX) else ""
        if path in ("/health", "/ready"):
            return self.reply(200, {})
        if KEY and self.headers.get("Authorization") != f"Bearer {KEY}":
            return self.reply(401, {"error": f"Unauthorized: {self.headers.get('Authorization')}"})
        if path == "/v1/models":
            return self.reply(200, {"object": "list", "data": [{"id": self.model, "max_model_len": CONTEXT}]})
        if path.partition("?")[0] in SLEEP_ROUTES:
            return self.reply(*self.sleep_or_wake(SLEEP_ROUTES[path.partition("?")[0]]))
        if path == "/tokenize":
            return self.reply(200, {"count": PROMPT_TOKENS})
        if path != "/v1/chat/completions":
            return self.reply(404, {"detail": "Not Found"})
        self.record_request()
        if Server.is_asleep:
            return self.reply(500, {"error": {"message": "it was sent a request in its sleep"}})
        if self.body.get("model") != self.model:
            message = f"The model `{self.body.get('model')}` does not exist."
            return self.reply(404, {"error": {"message": message, "type": "NotFoundError", "code": 404}})
        if status := self.body.get("status"):
            error = {"error": {"message": f"refused {self.headers['Authorization']}"}}
            return self.reply(status, error, {"Retry-After": "7"} if status in (429, 503) else {})
        if refusal := self.sglangs_refusal():
            return self.reply(
                400, {"object": "error", "message": refusal, "type": "BadRequestError", "code": 400}
            )
        return self.complete()

    def sleep_or_wake(self, step):
        """A wake that fails answers 200 all the same, as vLLM's may."""
        if step:
            stage.record(step, model=self.model)
            if gate := stage.behaviour.get("sleep_gate"):
                stage.wait(gate)
            if stage.behaviour.get("sleep_fault") == "cannot_sleep":
                return 500, {"error": "Sleep mode is not supported"}
            Server.is_asleep = step == "sleep" or stage.behaviour.get("sleep_fault") == "cannot_wake"
        return 200, {"is_sleeping": Server.is_asleep}

    def sglangs_refusal(self):
        if self.body.get("temperature", 0) < 0:
            return "temperature must be non-negative, got -1."
        context, asked = CONTEXT, self.body.get("max_tokens") or 0
        if 0 < context < asked:
            most = f"This model supports at most {context} completion tokens."
            return f"max_completion_tokens is too large: {asked}.{most}"
        if 0 < context < asked + PROMPT_TOKENS:
            return (
                f"Requested token count exceeds the model's maximum context length of {context} tokens. "
                f"You requested a total of {asked + PROMPT_TOKENS} tokens: "
                f"{PROMPT_TOKENS} tokens from the input messages and {asked} tokens for the completion."
            )
        return ""


announce(Server.model, config=CONFIG)
load_weights()
default_host = "0.0.0.0" if "--everywhere" in sys.argv else "127.0.0.1"
listen(flag("--uds") or flag("--host") or default_host, Server).serve_forever()
