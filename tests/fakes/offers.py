"""The prompts and resources of the fake MCP server. Each item's `gives` is its content, and is not listed."""

import json
from pathlib import Path

LISTS = {
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}


class RpcError(Exception):
    pass


class Offers:
    def __init__(self, file, stage):
        self._offers = json.loads(Path(file).read_text()) if file else {}
        self._stage = stage
        self.capabilities = {name: {} for name in self._offers.get("capabilities", ["tools"])}

    def answer(self, method, params):
        if method in LISTS and LISTS[method] in self._offers:
            items = [{k: v for k, v in item.items() if k != "gives"} for item in self._offers[LISTS[method]]]
            if params.get("cursor") or len(items) < 2:
                return {LISTS[method]: items[bool(params.get("cursor")) :]}
            return {LISTS[method]: items[:1], "nextCursor": "rest"}
        if method == "prompts/get":
            prompt = next(item for item in self._offers["prompts"] if item["name"] == params["name"])
            said = {"type": "text", "text": json.dumps(params.get("arguments"))}
            return {"messages": [{"role": "user", "content": part} for part in prompt.get("gives", [said])]}
        if method == "resources/read":
            return self._read(params["uri"])
        if method == "completion/complete":
            return {"completion": {"values": [params["ref"].get("name") or params["ref"]["uri"]]}}
        raise RpcError({"code": -32601, "message": "Method not found"})

    def _read(self, uri):
        self._stage.record("read", uri=uri)
        for kind in ("resources", "resourceTemplates", "unlisted"):
            for item in self._offers.get(kind, []):
                if uri == item.get("uri") or uri.startswith(item.get("uriTemplate", "-").partition("{")[0]):
                    return {"contents": [{"uri": uri, **item["gives"]}]}
        raise RpcError({"code": -32002, "message": "Resource not found"})
