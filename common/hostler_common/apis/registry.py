"""Every client API. Only the paths that these list ever reach a backend."""

from hostler_common.apis import anthropic, koboldai, mcp, ollama, openai, responses
from hostler_common.apis.base import Api

APIS: list[Api] = [
    openai.API,
    responses.API,
    anthropic.API,
    ollama.API,
    koboldai.API,
    mcp.API,
]
ROUTES = {route.path: (api, route) for api in APIS for route in api.routes}


def api_at(path: str) -> Api:
    """Returns the API whose clients would ask for this path. Our own routes share OpenAI's errors."""
    return next((api for api in APIS if api.owns(path)), openai.API)
