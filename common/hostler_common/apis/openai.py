"""OpenAI's chat, completions and embeddings, and the rerank route that engines serve beside them."""

import re
from dataclasses import replace

from hostler_common.apis.base import Api, ApiRoute, BatchFormat, Task, UsageFormat

BASE = "/v1"
MODELS = "/v1/models"
STREAM_END = b"[DONE]\n\n"  # Its clients hang up at this, ahead of the body's end.

USAGE = UsageFormat((b"prompt_tokens",), b"completion_tokens", b'"choices"')
PROMPT_USAGE = UsageFormat(USAGE.prompt)
_USAGE_OR_TIMINGS = replace(
    USAGE,
    per_choice=UsageFormat((b"cache_n", b"prompt_n"), b"predicted_n"),  # These are llama-server's `timings`.
    choice_end=re.compile(rb'"finish_reason": ?"|"choices": ?\[\]'),
    usage_event=re.compile(rb'"choices": ?\[\]'),
)

EMBEDDING_BATCH = BatchFormat(("input", "content"), "data", per_part=16)
_RERANK_BATCH = BatchFormat(("documents", "texts"), "results", per_part=16, is_ranked=True)

CHAT = ApiRoute(
    "/v1/chat/completions",
    Task.COMPLETION,
    _USAGE_OR_TIMINGS,
    takes_template_kwargs=True,
    max_tokens_is_a_cap=True,
    has_usage_option=True,
    batch=BatchFormat((), "choices", has_choices=True),
)
COMPLETIONS = ApiRoute(
    "/v1/completions",
    Task.COMPLETION,
    _USAGE_OR_TIMINGS,
    takes_prompt=True,
    has_usage_option=True,
    batch=BatchFormat(("prompt",), "choices", has_choices=True),
)
EMBEDDINGS = ApiRoute(
    "/v1/embeddings", Task.EMBEDDING, PROMPT_USAGE, model_is_optional=True, batch=EMBEDDING_BATCH
)
RERANK = ApiRoute("/v1/rerank", Task.RERANK, PROMPT_USAGE, batch=_RERANK_BATCH)
ROUTE_FOR = {route.task: route for route in (CHAT, EMBEDDINGS, RERANK)}


class OpenAi(Api):
    title = "OpenAI"
    routes = (CHAT, COMPLETIONS, EMBEDDINGS, RERANK, replace(RERANK, path="/v1/reranking"))


API = OpenAi()
