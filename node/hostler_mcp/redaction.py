"""Removes secrets from text that a backend or an MCP server wrote."""

import json
import re
from collections.abc import Iterable
from typing import Any, ClassVar
from urllib.parse import quote

# Hiding values like "1" or "on" would shred every message and protect nothing.
MIN_SECRET_LENGTH = 4


class Redactor:
    _everywhere: ClassVar["Redactor | None"] = None

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = list(secrets)
        spellings = {
            spelling
            for secret in self._secrets
            for part in (secret, *secret.splitlines())
            if len(part.strip()) >= MIN_SECRET_LENGTH
            for spelling in (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe=""))
        }
        longest_first = sorted(spellings, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @classmethod
    def hide_everywhere(cls, secrets: Iterable[str]) -> None:
        """Adds secrets to every redactor, for credentials that a reload has brought."""
        cls._everywhere = Redactor({*secrets, *(cls._everywhere._secrets if cls._everywhere else ())})

    def including(self, *secrets: str) -> "Redactor":
        return Redactor([*self._secrets, *secrets])

    def text(self, text: str) -> str:
        text = self._pattern.sub("[redacted]", text)
        return text if self._everywhere is None else self._everywhere._pattern.sub("[redacted]", text)

    def json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.json(item) for item in value]
        if isinstance(value, dict):
            # `type` is the protocol's word, even when an env value happens to equal it.
            return {key: item if key == "type" else self.json(item) for key, item in value.items()}
        return value
