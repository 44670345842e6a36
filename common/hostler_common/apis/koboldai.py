"""The KoboldAI API. Its clients have no field for a model."""

import re
from dataclasses import replace
from typing import Any

from hostler_common.apis import openai
from hostler_common.apis.base import Api, ApiRoute, Task

GENERATE = ApiRoute(
    "/api/v1/generate", Task.COMPLETION, openai.USAGE, model_is_optional=True, takes_prompt=True
)
STREAM = replace(
    GENERATE,
    path="/api/extra/generate/stream",
    usage=replace(openai.USAGE, token_event=b'"token"'),
    always_streams=True,
)
COUNT_TOKENS = ApiRoute("/api/extra/tokencount", None, None, model_is_optional=True)


class KoboldAi(Api):
    title = "KoboldCpp"
    routes = (
        GENERATE,
        STREAM,
        COUNT_TOKENS,
        ApiRoute(
            "/api/extra/embeddings",
            Task.EMBEDDING,
            openai.PROMPT_USAGE,
            model_is_optional=True,
            batch=openai.EMBEDDING_BATCH,
        ),
    )
    last_event = re.compile(rb'"finish_reason": ?"(?!null)|' + Api.last_event.pattern, re.MULTILINE)

    def engine_error(self, error: Any, status: int, program: str) -> Any:
        return error


API = KoboldAi()
