"""Removes secrets from text that a backend or an MCP server wrote."""

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

# Hiding values like "1" or "on" would shred every message and protect nothing.
MIN_SECRET_LENGTH = 4


class Redactor:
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

    def including(self, secret: str) -> "Redactor":
        return Redactor([*self._secrets, secret])

    def text(self, text: str) -> str:
        return self._pattern.sub("[redacted]", text)

    def json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.json(item) for item in value]
        if isinstance(value, dict):
            # `type` is the protocol's word, even when an env value happens to equal it.
            return {key: item if key == "type" else self.json(item) for key, item in value.items()}
        return value
