"""Mends the JSON that servers write. No I/O."""

import re

# An escaped backslash and a whole pair are matched too, so that neither is taken apart.
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f]\w\w))", re.IGNORECASE)


def well_formed(text: bytes) -> bytes:
    """JSON with U+FFFD in place of each half of a character, which parsers and clients would refuse.

    JavaScript writes half an emoji when it cuts a string, and other programs cut inside UTF-8.
    """
    if b"\\ud" in text or b"\\uD" in text:
        text = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], text)
    return text if text.isascii() else text.decode(errors="replace").encode()
