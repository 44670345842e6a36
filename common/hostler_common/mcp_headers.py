"""How modern MCP spells values in HTTP headers."""

import base64


def decode_header(value: str) -> str | None:
    """The text that a header stands for, or None if its base64 form is malformed."""
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None
