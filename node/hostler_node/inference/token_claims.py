"""Works out what a request needs of a context that it shares with others. No I/O."""

import msgspec

from hostler_common.apis import openai
from hostler_common.apis.base import Task
from hostler_common.apis.token_estimate import estimate_tokens
from hostler_common.exact_json import first_byte
from hostler_node.engines.base import BackendRequest
from hostler_node.engines.slots import SlotLayout
from hostler_node.inference.images import has_images
from hostler_node.scheduling.shared_context import TokenClaim

TEMPLATE_TOKENS = 256  # A chat template may add this many of its own.
LENGTH_KEYS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")


class _Message(msgspec.Struct):
    role: str = ""


class _Format(msgspec.Struct):
    type: str = "text"


class _Request(msgspec.Struct):
    stream: bool | None = None
    n_predict: float | None = None
    max_completion_tokens: float | None = None
    max_tokens: float | None = None
    max_output_tokens: float | None = None
    messages: list[_Message] = []
    prompt: msgspec.Raw = msgspec.Raw()
    # With any of these, a reply cannot be taken up in its middle.
    response_format: _Format | None = None
    json_schema: msgspec.Raw = msgspec.Raw()
    grammar: msgspec.Raw = msgspec.Raw()
    echo: bool | None = None


def claim_for(request: BackendRequest, layout: SlotLayout, *, takes_images: bool) -> TokenClaim:
    """A token has at least one byte, so the body's length bounds the prompt's."""
    route, body, whole = request.route, request.body, layout.shared_context
    if route.task is not Task.COMPLETION:
        return TokenClaim(0, min(len(body), whole), can_resume=True)
    try:
        asked = msgspec.json.decode(body, type=_Request)
    except (ValueError, RecursionError):
        return TokenClaim(whole, whole, can_resume=False)
    lengths = [length for key in LENGTH_KEYS if (length := getattr(asked, key)) is not None]
    reply = int(min(max(lengths), whole)) if lengths and min(lengths) >= 0 else whole
    prompt = whole if takes_images and has_images(body) else len(body) + TEMPLATE_TOKENS
    expected = estimate_tokens(body) + min(reply, whole // (2 * layout.slots))
    return TokenClaim(
        expected, min(prompt + reply, whole), not asked.stream or _can_continue(request, asked, layout)
    )


def _can_continue(request: BackendRequest, asked: _Request, layout: SlotLayout) -> bool:
    is_constrained = (asked.response_format or _Format()).type != "text" or any(
        first_byte(value) not in b"n" for value in (asked.json_schema, asked.grammar)
    )
    if is_constrained or asked.echo:
        return False
    if request.route is openai.CHAT:
        return layout.continues_replies and bool(asked.messages) and asked.messages[-1].role != "assistant"
    return request.route is openai.COMPLETIONS and first_byte(asked.prompt) == b'"'
