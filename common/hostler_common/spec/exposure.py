"""Finds where a `command` tells its server to listen beyond this host. No I/O."""

import re
from collections.abc import Mapping, Sequence

from hostler_common.spec.engine_flags import find_syntax

REMEDY = 'listen on 127.0.0.1, or give the server "{key}" as its API key'

_HOST_FLAG = re.compile(
    r"(?<!\S)(--(?:host|hostname|bind|listen|listen[-_](?:ip|host)|address))[=\s]+([^\s-]\S*)"
)
_HOST_VARIABLE = re.compile(r"HOST|[A-Z]+_ARG_HOST|UVICORN_HOST")
_LOOPBACK = re.compile(r"""['"]?(\w+://)?(127\.|localhost|\[?::1\b|unix:|/|\$)""", re.IGNORECASE)
_PUBLISHED = re.compile(r"(?<!\S)(?:-p|--publish)[=\s]+((?:\S+:)?)\{port\}:\d")


def open_address(command: Sequence[str], env: Mapping[str, str]) -> str:
    """Describes the setting that opens the server to the network, or returns "" if none does."""
    text = " ".join(command)  # so that the script of an `sh -c` is read too
    if published := _PUBLISHED.search(text):  # Inside a container, a server must listen on every address.
        return "" if _LOOPBACK.match(published[1]) else "publishes {port} on every address"
    hosts = [
        *((name, value) for name, value in env.items() if _HOST_VARIABLE.fullmatch(name)),
        *_HOST_FLAG.findall(text),
    ]
    if hosts:
        name, value = hosts[-1]
        return "" if _LOOPBACK.match(value) else f"has {name} {value[:100]}"
    is_open = find_syntax("", command)[0].listens_everywhere
    return "has no --host, so its server listens on every address" if is_open else ""
