"""The names of an upstream server's tokens and callback, for code that must not load the MCP SDK. No I/O."""

import hashlib

from hostler_master.store.secrets import TOKENS

# The SDK gives each authorization server a callback of its own, so that one cannot pass for another.
CALLBACK_PATH = "/router/auth/servers/{issuer_hash}/callback"


def server_id(url: str) -> str:
    """Returns what stands for a server in listings and links, as its URL may hold a secret."""
    return hashlib.sha256(url.encode()).hexdigest()[:24]


def tokens_name(url: str) -> str:
    return TOKENS + server_id(url)
