"""Text that people type or programs write: folded keys, and halves of characters. No I/O.

JSON and YAML can escape one half of a UTF-16 surrogate pair. Python keeps such a half, but no reply, store or
log can then encode it. Our own inputs are refused for one, and a tool server's output is repaired.
"""

import json
import re

# An escaped backslash and a whole pair are matched too, so that neither is taken apart.
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.IGNORECASE)


def fold_key(key: str) -> str:
    """Returns a key without letter case and separators, for comparing."""
    return re.sub(r"[\s_-]", "", key).lower()


def join_surrogates(text: str) -> str:
    """Joins the halves that PyYAML and json5 leave apart. Raises UnicodeError for a lone half."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16")


def require_whole_characters(value: object) -> None:
    """Raises UnicodeError if a decoded JSON value holds half of a character."""
    json.dumps(value, ensure_ascii=False).encode()


def well_formed(text: bytes) -> bytes:
    """Returns JSON with U+FFFD in place of each half of a character, which parsers and clients would refuse.

    JavaScript writes half an emoji when it cuts a string, and other programs cut inside UTF-8.
    """
    if b"\\ud" in text or b"\\uD" in text:
        text = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)
    return text if text.isascii() else text.decode(errors="replace").encode()
