"""llama.cpp's route that fills in the middle of a text, which editors call for autocomplete."""

import re

from hostler_common.apis.base import Api, ApiRoute, Task, UsageFormat

INFILL = ApiRoute(
    "/infill",
    Task.COMPLETION,
    UsageFormat((b"tokens_evaluated",), b"tokens_predicted", b'"content"'),
    model_is_optional=True,
)


class Infill(Api):
    title = "infill"
    routes = (INFILL,)
    last_event = re.compile(rb'"stop": ?true')


API = Infill()
