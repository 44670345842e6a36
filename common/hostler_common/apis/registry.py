"""Every client API. Only the paths that these list ever reach a backend."""

from collections.abc import Container

from hostler_common.apis import anthropic, infill, koboldai, mcp, ollama, openai, responses
from hostler_common.apis.base import Api

APIS: list[Api] = [
    openai.API,
    responses.API,
    anthropic.API,
    ollama.API,
    koboldai.API,
    infill.API,
    mcp.API,
]
ROUTES = {route.path: (api, route) for api in APIS for route in api.routes}
# Every request asks for its API, and those for a model or its tools must not wait for a search.
_BY_PATH = {path: api for path, (api, _) in ROUTES.items()} | {mcp.PATH: mcp.API}


def api_at(path: str, headers: Container[bytes] = ()) -> Api:
    """Returns the API whose clients would ask for this path. Our own routes share OpenAI's errors."""
    if known := _BY_PATH.get(path):
        return known
    usual = anthropic.API if anthropic.VERSION_HEADER.encode() in headers else openai.API
    return next((api for api in APIS if api.owns(path)), usual)
