"""An OpenAI-compatible server that, like vLLM and Ollama, answers only to its own name for the model.

It takes vLLM's and SGLang's flags, as their source has them.
"""

import os
from pathlib import Path

from backend import Handler, announce, flag, listen, load_weights

# SGLang reads flags from this file too.
CONFIG = dict(line.split(": ") for line in Path(flag("--config") or os.devnull).read_text().splitlines())
KEY = flag("--api-key") or CONFIG.get("api-key") or os.environ.get("VLLM_API_KEY")
PREFIX = flag("--root-path") or ""


class Server(Handler):
    model = flag("--served-model-name")

    def route(self):
        path = self.path.removeprefix(PREFIX) if self.path.startswith(PREFIX) else ""
        if path in ("/health", "/ready"):
            return self.reply(200, {})
        if KEY and self.headers.get("Authorization") != f"Bearer {KEY}":
            return self.reply(401, {"error": f"Unauthorized: {self.headers.get('Authorization')}"})
        if path == "/v1/models":
            return self.reply(200, {"object": "list", "data": [{"id": self.model}]})
        if path != "/v1/chat/completions":
            return self.reply(404, {"detail": "Not Found"})
        self.record_request()
        if self.body.get("model") != self.model:
            message = f"The model `{self.body.get('model')}` does not exist."
            return self.reply(404, {"error": {"message": message, "type": "NotFoundError", "code": 404}})
        if status := self.body.get("status"):
            return self.reply(status, {"error": {"message": f"refused {self.headers['Authorization']}"}})
        return self.complete()


announce(Server.model, config=CONFIG)
load_weights()
listen(flag("--uds") or flag("--host") or "127.0.0.1", Server).serve_forever()
