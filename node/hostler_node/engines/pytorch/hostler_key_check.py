"""ASGI middleware that vLLM loads, in its own Python. So this file imports only the standard library.

vLLM has its routes for sleep only in development mode, where any process of the user could also call its
workers. Its own check of the key covers none of those routes.
"""

import os
from collections.abc import Awaitable, Callable
from hmac import compare_digest
from typing import Any


class RequireKey:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})
        else:
            await send({"type": "websocket.close"})
