"""Keeps a chat within the context of an engine that would otherwise cut its prompt in silence."""

import msgspec

from hostler_common import exact_json
from hostler_common.apis.token_estimate import estimate_tokens
from hostler_common.errors import PromptTooLong
from hostler_node.engines.base import Backend, BackendRequest
from hostler_node.engines.refusals import Overflow
from hostler_node.inference.amendments import CAP_KEYS
from hostler_node.inference.token_claims import TEMPLATE_TOKENS

LEAST_OF_ESTIMATE = 0.8  # Few prompts have fewer tokens than this part of their estimate.
LEAST_FOR_REPLY = 1 / 8  # This part of the context stays the reply's, where the prompt may be cut.


def too_long(overflow: Overflow, *, is_prompt: bool = True) -> PromptTooLong:
    """Words the error as Anthropic does, from which Claude Code and OpenCode read how much to drop."""
    figures = f"is too long: {overflow.tokens} tokens > {overflow.limit} maximum"
    if is_prompt:
        return PromptTooLong(f"prompt {figures}; shorten it, or ask an admin to raise the model's context")
    return PromptTooLong(f"an input {figures}; shorten it, or split it")


async def caps_that_fit(backend: Backend, request: BackendRequest) -> dict[str, int]:
    """Returns each cap on the reply that must be lowered. Raises PromptTooLong."""
    caps = _caps_in(request.body) if backend.dialect.cuts_for_reply else {}
    if request.may_be_cut and not caps:
        return {}
    context = await backend.context_to_cut_at()
    # A token has at least one byte.
    if not context or len(request.body) + TEMPLATE_TOKENS + max(caps.values(), default=0) <= context:
        return {}
    counted = await backend.tokenizer.count_chat(request.body)
    prompt = counted or int(estimate_tokens(request.body) * LEAST_OF_ESTIMATE)
    if prompt >= context and not request.may_be_cut:
        raise too_long(Overflow(prompt, context))
    most = counted or int(prompt / LEAST_OF_ESTIMATE**2)
    room = max(context - most - TEMPLATE_TOKENS, int(context * LEAST_FOR_REPLY) if request.may_be_cut else 1)
    return {key: room for key, cap in caps.items() if cap > room}


def _caps_in(body: bytes) -> dict[str, int]:
    members = exact_json.members(body)
    digits = {key: bytes(members.get(key, msgspec.Raw())) for key in CAP_KEYS}
    return {key: int(cap[:12]) for key, cap in digits.items() if cap.isdigit()}
