"""Gives the tools of several servers names that every LLM API accepts."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

MAX_LENGTH = 64
RESERVED = ("search_tools", "call_tool")


def public_names(tools: Sequence[tuple[str, str]]) -> list[str]:
    """Names each tool: by its own name, as `server_tool` if that clashes, or else with a hash too."""
    names = [_safe(tool) for _, tool in tools]
    for fallback in (_with_server, _with_hash):
        counts = Counter([*names, *RESERVED])
        # A tool that keeps its own name wins over one that has just been renamed to the same.
        names = [
            fallback(*pair) if counts[name] > 1 and (fallback is _with_server or name != pair[1]) else name
            for name, pair in zip(names, tools, strict=True)
        ]
    return names


def _safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return safe if 0 < len(safe) <= MAX_LENGTH else f"{safe[: MAX_LENGTH - 9]}_{_hash(name)}"


def _with_server(server: str, tool: str) -> str:
    return _safe(f"{server}_{tool}")


def _with_hash(server: str, tool: str) -> str:
    return f"{_with_server(server, tool)[: MAX_LENGTH - 9]}_{_hash(repr((server, tool)))}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
