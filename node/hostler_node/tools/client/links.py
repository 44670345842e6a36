"""Remembers the resources that a server's results have linked to, which no listing need hold. No I/O."""

import time
from collections.abc import Mapping
from typing import Any

MAX_LINKS = 10_000
MAX_URI_LENGTH = 2048


class RecentLinks:
    """Keeps each owner's links apart. When it is full, the owner who has most loses their oldest."""

    def __init__(self) -> None:
        self._by_owner: dict[str, dict[str, float]] = {}  # when each URI was given; the oldest is first
        self._count = 0

    def given_at(self, owner: str, uri: str) -> float | None:
        return self._by_owner.get(owner, {}).get(uri)

    def note(self, owner: str, result: Mapping[str, Any]) -> None:
        """Remembers the links in a tool's result or a prompt."""
        messages = (message.get("content") for message in _objects(result.get("messages")))
        for part in _objects([*_objects(result.get("content")), *messages]):
            holder = part.get("resource") if part.get("type") == "resource" else part
            uri = holder.get("uri") if isinstance(holder, dict) else None
            if isinstance(uri, str) and len(uri) <= MAX_URI_LENGTH:
                self._add(owner, uri)

    def _add(self, owner: str, uri: str) -> None:
        links = self._by_owner.setdefault(owner, {})
        self._count += links.pop(uri, None) is None
        links[uri] = time.monotonic()
        if self._count > MAX_LINKS:
            fullest, links = max(self._by_owner.items(), key=lambda each: len(each[1]))
            del links[next(iter(links))]
            self._count -= 1
            if not links:
                del self._by_owner[fullest]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
