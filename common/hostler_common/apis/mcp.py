"""MCP over HTTP: its path, its errors and headers, and its methods besides those for tools.

A reply that reports progress crosses the node route as JSON lines, of which the last holds the outcome.
"""

import base64
from typing import Any, NamedTuple

import msgspec

from hostler_common.apis.base import Api
from hostler_common.errors import RequestError, RpcError

PATH = "/router/mcp"
MODEL_PATH = PATH + "/{model:path}"
SECRET_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"  # It is the NAME in `${secret:NAME}`.
NULL_ID = msgspec.Raw(b"null")


class Method(NamedTuple):
    capability: str  # that a model must have
    items: str = ""  # for a listing, the result's member that holds them
    named_by: str = ""  # the parameter that names its target, which modern clients repeat in `Mcp-Name`
    has_cache_hints: bool = True


METHODS = {
    "prompts/list": Method("prompts", items="prompts"),
    "prompts/get": Method("prompts", named_by="name", has_cache_hints=False),
    "resources/list": Method("resources", items="resources"),
    "resources/templates/list": Method("resources", items="resourceTemplates"),
    "resources/read": Method("resources", named_by="uri"),
    "completion/complete": Method("completions", has_cache_hints=False),
}
CAPABILITIES = ("tools", "prompts", "resources", "completions")
# The master's own question, for a handshake. It starts the servers, and gives a list from CAPABILITIES.
ASK_CAPABILITIES = "capabilities"

CLIENT_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


class ProgressLine(msgspec.Struct, omit_defaults=True):
    """One line of a reply that reports progress: either a report, or the final outcome."""

    progress: dict[str, float | int | str] | None = None  # a notification's parameters, without its token
    outcome: msgspec.Raw = msgspec.Raw()
    error_kind: str = ""  # It is set if the outcome is a JSON-RPC error.


def model_in(path: str) -> str:
    """Returns the ID in the path of a model's MCP endpoint, or "" for any other path."""
    return path[len(PATH) + 1 :].removesuffix("/") if path.startswith(f"{PATH}/") else ""


def decode_header(value: str) -> str | None:
    """Returns the text that a header stands for, or None if its base64 form is malformed."""
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


class Mcp(Api):
    title = "MCP"

    def owns(self, path: str) -> bool:
        return path == PATH or path.startswith(f"{PATH}/")

    def error(self, error: RequestError, request_id: msgspec.Raw) -> dict[str, Any]:
        # Our own codes are HTTP's, which lie outside the range that JSON-RPC reserves.
        own = {"code": error.status, "message": error.for_caller}
        return {
            "jsonrpc": "2.0",
            "id": request_id,
            "error": error.as_object() if isinstance(error, RpcError) else own,
        }


API = Mcp()
