"""Whether a request to Ollama's API only loads or unloads. Master and node both ask. No I/O."""

import re
from math import inf

import msgspec

from hostler_common.api_paths import EMBEDDING_PATHS
from hostler_common.errors import BadRequest

_NOTHING = re.compile(rb'(null|""|\[\s*\])?')
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}  # Go's
_PART = re.compile(rf"([0-9]{{1,20}}(?:\.[0-9]{{0,20}})?|\.[0-9]{{1,20}})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(0|({_PART.pattern}){{1,8}})")


class Intent(msgspec.Struct):
    messages: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    input: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    prompt: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    keep_alive: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)

    def is_empty(self, path: str) -> bool:
        """With nothing to answer, a request loads its model, or unloads it."""
        content = {"/api/chat": self.messages, "/api/embed": self.input}.get(path, self.prompt)
        return _NOTHING.fullmatch(content) is not None

    def unloads(self, path: str) -> bool:
        return path not in EMBEDDING_PATHS and self.is_empty(path) and self.keep_alive_seconds() == 0

    def keep_alive_seconds(self) -> float | None:
        """Infinite for a negative one. Raises BadRequest."""
        remedy = 'keep_alive must be a number of seconds, or a duration with its unit such as "5m"'
        try:
            given: float | str | None = msgspec.json.decode(
                self.keep_alive or b"null", type=float | str | None
            )
        except ValueError:
            raise BadRequest(remedy) from None
        if isinstance(given, str):
            if not _DURATION.fullmatch(given):
                raise BadRequest(remedy)
            seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(given))
            given = -seconds if given.startswith("-") else seconds
        return inf if given is not None and given < 0 else given
