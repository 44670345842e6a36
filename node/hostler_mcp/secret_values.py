"""Finds the secrets among configured values, so that they can be redacted. No I/O.

Redacting `error` or `production` would ruin the messages that hold those words. So an ordinary
value is a secret only if its name says so.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_NAME = re.compile(r"[\w.-]+")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r".*(key|token|secret|password|passwd|passphrase|credential|cookie)"
    r"|keys|secrets|passwords|credentials|creds|pass|pwd?|pat|pin|auth|authorization|bearer|jwt|dsn|salt|sig|signature"
)
_WORD = r"(?:[a-z]{1,15}|[A-Z][a-z]{1,14}|[A-Z]{1,15})"
_ORDINARY = re.compile(
    rf"""{_WORD}(?:[ /_,]{_WORD}){{0,2}}  # production, America/New_York
    |(?=.{{0,12}}\Z){_WORD}(?:[-.](?:{_WORD}|\d{{1,2}})){{1,2}}  # read-only, us-east-1
    |\d{{1,6}}(?:[.:]\d{{1,5}}){{0,4}}[a-zA-Z]{{0,2}}  # 8080, 1.5, 30s, 127.0.0.1
    |(?:~|\.{{0,2}}|[A-Za-z]:)[/\\].*|[a-z][a-z0-9+.-]*://.*  # a path or a URL, which is searched instead
    """,
    re.VERBOSE,
)
_SWITCH = re.compile(r"true|false|none|null|enabled|disabled", re.IGNORECASE)
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
# Each of these starts only where a word does, so that a long value costs linear time.
_LOGIN = re.compile(r"(?<![^\s/=\"'])[^\s:/@=\"']{0,256}:(?!//)(\S{1,256})@")
_USER_ALONE = re.compile(r"://([^\s:/@]{16,256})@")
_QUERY_VALUE = re.compile(r"[?&][\w.-]{1,64}=([^\s&#]{8,})")
_VALUE = r"""(?=(?:(?i:bearer|basic|token) +)?(?:"([^"]+)"|'([^']+)'|([^\s"'&;,]+)))"""
_ASSIGNED = re.compile(r"""(?<![\w.-])([\w.-]{1,64})["']?(?:=|: ?)(?!//)""" + _VALUE)
_FLAG = re.compile(r"(?<!\S)(--?[\w.-]{1,64}) +(?!-)" + _VALUE)
_RANDOM = re.compile(
    r"(?<![\w+-])(?=[\w+-]{0,64}?(?<![^\W_])(?=[a-z]*\d)(?=\d*[a-z])[^\W_]{16})[\w+-]+", re.IGNORECASE
)


def suggests_secret(name: str) -> bool:
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _NAME_WORD.findall(name))


def secrets_in_text(text: str) -> Iterator[str]:
    """Passwords in URLs, values after a telling name, and words that look random."""
    for pattern in (_LOGIN, _USER_ALONE):
        for secret in pattern.findall(text):
            yield from (secret, unquote(secret))
    for value in _QUERY_VALUE.findall(text):
        if not _ORDINARY.fullmatch(value):
            yield from (value, unquote(value))
    for name, *values in (*_ASSIGNED.findall(text), *_FLAG.findall(text)):
        if suggests_secret(name) and not _SWITCH.fullmatch(value := "".join(values)):
            yield from (value, unquote(value))
    yield from _RANDOM.findall(text)


def secrets_in_arguments(arguments: Iterable[str]) -> Iterator[str]:
    previous = ""
    for argument in arguments:
        flag, has_value, value = argument.partition("=")
        if has_value and _NAME.fullmatch(flag) and suggests_secret(flag):
            yield from _whole(value)
        elif previous.startswith("-") and "=" not in previous and not argument.startswith("-"):
            if suggests_secret(previous):
                yield from _whole(argument)
            elif previous in ("-u", "--user"):  # as curl takes a login
                yield argument.partition(":")[2]
        yield from secrets_in_text(argument)
        previous = argument


def secrets_in_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """Yields the secrets in an environment or in headers, where a secret may have any name."""
    for name, value in variables.items():
        if suggests_secret(name) or not _ORDINARY.fullmatch(value):
            yield from _whole(value)
        yield from secrets_in_text(value)


def secrets_in_settings(value: Any, name: str = "") -> Iterator[str]:
    """Yields the secrets in any JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from secrets_in_settings(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in_settings(inner, name)
    elif isinstance(value, str):
        yield from _whole(value) if suggests_secret(name) else secrets_in_text(value)


def _whole(value: str) -> Iterator[str]:
    if not _SWITCH.fullmatch(value):
        yield from (value, _SCHEME.sub("", value))
