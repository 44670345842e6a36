"""Reads the OAuth client in a server's entry, in any client's spelling. No I/O."""

from typing import Any

from hostler_common.text import fold_key
from hostler_mcp.definition import EntryError, OAuthClient, Severity


def read_oauth(key: str, value: Any, warnings: list[EntryError]) -> OAuthClient | None:
    """Returns None if the entry turns OAuth off. Raises EntryError."""
    if isinstance(value, bool | str):
        return None if str(value).lower() == "false" else OAuthClient()
    if not isinstance(value, dict):
        raise EntryError(
            key, 'must be true, false, or {"clientId": ..., "clientSecret": ..., "scopes": [...]}'
        )
    client = OAuthClient()
    for name, given in value.items():
        meaning, place = fold_key(name), f"{key}.{name}"
        if meaning == "enabled":
            if str(given).lower() == "false":
                return None
        elif meaning in ("scope", "scopes"):
            client = client._replace(scopes=read_scopes(place, given))
        elif meaning not in ("clientid", "clientsecret"):
            message = (
                "is not used, as the master finds the endpoints and has a callback of its own; remove it"
            )
            warnings.append(EntryError(place, message, Severity.WARNING))
        elif not isinstance(given, str):
            raise EntryError(place, "must be text; put it in quotes")
        else:
            client = (
                client._replace(client_id=given)
                if meaning == "clientid"
                else client._replace(client_secret=given)
            )
    if client.client_secret and not client.client_id:
        raise EntryError(key, "has a clientSecret and no clientId; add that")
    return client


def read_scopes(key: str, value: Any) -> tuple[str, ...]:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise EntryError(key, 'must be a list, such as ["read", "write"]')
    return tuple(" ".join(parts).replace(",", " ").split())
