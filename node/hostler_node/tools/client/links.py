"""Remembers the resources that a server's results have linked to, which no listing need hold. No I/O."""

import time
from collections.abc import Mapping
from typing import Any

MAX_LINKS = 10_000
MAX_URI_LENGTH = 2048


class RecentLinks:
    def __init__(self) -> None:
        self._given_at: dict[str, float] = {}  # the oldest is first

    def given_at(self, uri: str) -> float | None:
        return self._given_at.get(uri)

    def note(self, result: Mapping[str, Any]) -> None:
        """For a tool's result or a prompt."""
        messages = (message.get("content") for message in _objects(result.get("messages")))
        for part in _objects([*_objects(result.get("content")), *messages]):
            holder = part.get("resource") if part.get("type") == "resource" else part
            uri = holder.get("uri") if isinstance(holder, dict) else None
            if isinstance(uri, str) and len(uri) <= MAX_URI_LENGTH:
                self._given_at.pop(uri, None)
                self._given_at[uri] = time.monotonic()
                if len(self._given_at) > MAX_LINKS:
                    del self._given_at[next(iter(self._given_at))]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
