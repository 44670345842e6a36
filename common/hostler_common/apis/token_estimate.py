"""Estimates the tokens in a request's body, for when the engine has not counted them. No I/O."""

import re

BYTES_PER_TOKEN = 4
_SAMPLES, _SAMPLE_BYTES = 256, 200
# A character outside ASCII takes about a token, however it is written. A pair of escapes is one character.
_OTHER_CHARACTER = re.compile(rb"(?:\\u[dD][89abAB]..)?\\u(?!00[0-7])[0-9a-fA-F]{4}|[\xc0-\xff][\x80-\xbf]*")
_BASE64 = re.compile(rb"[A-Za-z0-9+/=\\]+")
_MEDIA_KEY = re.compile(rb'"(url|image_url|data|file_data|images|image_data|multimodal_data)\Z')


def estimate_tokens(body: bytes) -> int:
    """Leaves out images and sounds. A body may be very large, so only samples of it are read."""
    if len(body) < 10 * _SAMPLE_BYTES:
        return int(_tokens_in(body))
    starts = range(0, len(body) - _SAMPLE_BYTES, max(len(body) // _SAMPLES, _SAMPLE_BYTES))
    tokens, is_under_media_key, searched = 0.0, False, 0
    for start in starts:
        if (key_end := body.rfind(b'":', searched, start + 1)) >= 0:
            is_under_media_key = _MEDIA_KEY.search(body, max(key_end - 12, 0), key_end) is not None
        searched, sample = start, body[start : start + _SAMPLE_BYTES]
        if not (is_under_media_key and _BASE64.fullmatch(sample) and b"\\u" not in sample):
            tokens += _tokens_in(sample)
    return int(tokens * len(body) / (len(starts) * _SAMPLE_BYTES))


def _tokens_in(text: bytes) -> float:
    if text.isascii() and b"\\u" not in text:
        return len(text) / BYTES_PER_TOKEN
    rest, others = _OTHER_CHARACTER.subn(b"", text)
    return others + len(rest) / BYTES_PER_TOKEN
