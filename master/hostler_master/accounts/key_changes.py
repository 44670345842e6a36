"""What adding, editing, rotating and revoking do to the secrets of one name. No I/O.

Each takes the name's rows, and returns those to store, with the name's newest last.
"""

import re
from collections.abc import Callable

from msgspec.structs import replace

from hostler_common.errors import Conflict, NotFound
from hostler_master.accounts.keyring import why_ended
from hostler_master.store.keys import StoredKey

_BUILT_IN = re.compile(r"(inference|admin)(-[0-9]+)?|anonymous")


def add(earlier: list[StoredKey], new: StoredKey) -> list[StoredKey]:
    """Adds a key, perhaps under an ended key's name. The old secrets stay, to be told why they fail."""
    if _BUILT_IN.fullmatch(new.name):
        raise Conflict(f"{new.name} is a built-in name; choose another")
    if any(key.replaced_at is None and not why_ended(key, new.created_at) for key in earlier):
        raise Conflict(f"there is a key named {new.name}; rotate it, or revoke it and add it again")
    return [*_replaced(earlier, new.created_at), new]


def edit(
    earlier: list[StoredKey], name: str, now: float, change: Callable[[StoredKey], StoredKey]
) -> list[StoredKey]:
    """Changes a key's permissions or expiry. A secret that is in a rotation's overlap follows it."""
    current = _unrevoked(earlier, name)
    new = change(current)
    overlapping = [key for key in earlier if key.replaced_at is not None and not why_ended(key, now)]
    return [
        replace(key, permissions=new.permissions, expires_at=new.expires_at)
        for key in (*overlapping, current)
    ]


def rotate(
    earlier: list[StoredKey], name: str, digest: str, now: float, overlap: float, lifetime: float | None
) -> list[StoredKey]:
    """Gives a key a new secret. Without a `lifetime`, the new secret expires when the old one would have."""
    current = _unrevoked(earlier, name)
    if current.person:  # Whoever held the new secret could act with that person's own accounts.
        raise Conflict(f"{name} is a person's own key; revoke it, and have them make another")
    if lifetime is None and why_ended(current, now):
        raise Conflict(f"the key of {name} has expired; say when the new one expires")
    expires_at = current.expires_at if lifetime is None else now + lifetime
    return [*_replaced(earlier, now + overlap), replace(current, digest=digest, expires_at=expires_at)]


def revoke(earlier: list[StoredKey], name: str, now: float) -> list[StoredKey]:
    current = _current(earlier, name)
    overlapping = [key for key in earlier if key.replaced_at is not None and key.revoked_at is None]
    return [replace(key, revoked_at=key.revoked_at or now) for key in (*overlapping, current)]


def _unrevoked(earlier: list[StoredKey], name: str) -> StoredKey:
    current = _current(earlier, name)
    if current.revoked_at is not None:
        raise Conflict(f"the key of {name} is revoked; add it again")
    return current


def _current(keys: list[StoredKey], name: str) -> StoredKey:
    if _BUILT_IN.fullmatch(name):
        raise Conflict(f"{name} is a built-in name; change its key under `auth` in the YAML, and reload")
    for key in keys:
        if key.replaced_at is None:
            return key
    raise NotFound("there is no key of that name; `hostler key list` shows the names")


def _replaced(keys: list[StoredKey], when: float) -> list[StoredKey]:
    """Marks secrets as replaced, and cuts short any overlap, so that one rotation can end a leak."""
    return [
        replace(key, replaced_at=when) for key in keys if key.replaced_at is None or key.replaced_at > when
    ]
