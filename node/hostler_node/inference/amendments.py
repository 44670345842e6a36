"""Changes a chat that an engine has refused over something that the client can do without. No I/O."""

from contextlib import suppress

import msgspec

from hostler_common import exact_json
from hostler_node.engines import refusals
from hostler_node.tools.selection.schemas import with_patterns_described

CAP_KEYS = ("max_tokens", "max_completion_tokens")
MAX_AMENDMENTS = 4  # for the cap, the patterns and two hints


def amended(body: bytes, error: bytes, hints: tuple[str, ...]) -> bytes | None:
    """Returns the request to send in place of a refused one, if any. `hints` are members that may go."""
    members = exact_json.members(body)
    changes: dict[str, object] = {}
    if refusals.is_about_max_tokens(error):
        # With no cap, a chat may fill the context, which the engine has just said is less. A completion on
        # SGLang must have one.
        cap = refusals.room_in(error) if "prompt" in members else None
        changes = {key: cap for key in CAP_KEYS if exact_json.first_byte(members.get(key)).isdigit()}
    if not changes and refusals.is_about_grammar(error):
        changes = _without_patterns(members)
    if changes:
        return exact_json.encode(members | changes)
    if (given := [key for key in hints if key in members]) and refusals.is_about_thinking(error):
        del members[next((key for key in given if key.encode() in error), given[0])]
        return exact_json.encode(members)
    return None


def _without_patterns(members: dict[str, msgspec.Raw]) -> dict[str, object]:
    """Loosens the tools' schemas. Whoever runs a tool still checks its arguments."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        tools, is_changed = exact_json.decode(members["tools"]), False
        for function in (tool["function"] for tool in tools):
            loosened = with_patterns_described(function.get("parameters"))
            if loosened != function.get("parameters"):
                function["parameters"], is_changed = loosened, True
        return {"tools": tools} if is_changed else {}
    return {}
