"""OpenAI's Responses API."""

import re

from hostler_common.apis.base import Api, ApiRoute, Task, UsageFormat

RESPONSES = ApiRoute(
    "/v1/responses", Task.COMPLETION, UsageFormat((b"input_tokens",), b"output_tokens", b'.delta"')
)


class Responses(Api):
    title = "Responses"
    routes = (RESPONSES, ApiRoute("/v1/responses/input_tokens", None, None))
    last_event = re.compile(
        rb'"type": ?"response\.(completed|incomplete|failed)"|' + Api.last_event.pattern, re.MULTILINE
    )
    model_envelope = "response"
    names_events = True

    def owns(self, path: str) -> bool:
        return path.startswith(RESPONSES.path)


API = Responses()
