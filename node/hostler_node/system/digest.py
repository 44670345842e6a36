"""A short, stable hash of any JSON value."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    """Hashes a JSON value. Stored model identities are made of these, so the method can never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
