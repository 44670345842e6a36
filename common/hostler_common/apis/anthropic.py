"""Anthropic's Messages API."""

import re

from hostler_common.apis.base import Api, ApiRoute, Task, UsageFormat

_USAGE = UsageFormat(
    (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"),
    b"output_tokens",
    b'"content_block_delta"',
)
MESSAGES = ApiRoute("/v1/messages", Task.COMPLETION, _USAGE, max_tokens_is_a_cap=True)
COUNT_TOKENS = ApiRoute("/v1/messages/count_tokens", None, None)


class Anthropic(Api):
    title = "Anthropic"
    routes = (MESSAGES, COUNT_TOKENS)
    request_headers = ("anthropic-version", "anthropic-beta")
    last_event = re.compile(rb'"type": ?"message_stop"|' + Api.last_event.pattern, re.MULTILINE)
    model_envelope = "message"
    names_events = True

    def owns(self, path: str) -> bool:
        return path.startswith(MESSAGES.path)


API = Anthropic()
