"""Who sent a request, and what their key allows. No I/O."""

import hashlib

from hostler_common.patterns import matches
from hostler_master.store.keys import Permissions

PRIORITIES = {"low": -1, "normal": 0, "high": 1}


class Caller:
    def __init__(
        self,
        name: str,
        permissions: Permissions,
        *,
        is_named: bool = False,
        origin: str = "",
        digest: str = "",
    ) -> None:
        """`is_named` is for a key from the store, and not from the YAML.

        A name may pass to someone else. `origin` tells its holders apart, and stays through a rotation.
        """
        self.name = name
        self.digest = digest  # of the secret that was sent
        self.owner = hashlib.sha256(f"{name if is_named else ''} {origin}".encode()).hexdigest()[:16]
        self.permissions = permissions
        self.is_named = is_named
        self.rights = (
            (*permissions.allow, "monitor", "tools") if "admin" in permissions.allow else permissions.allow
        )
        self.priority = PRIORITIES.get(permissions.priority, 0)
        self.is_limited = bool(
            permissions.requests_per_minute or permissions.tokens_per_day or permissions.concurrency
        )
        self._last_seen: str | None = None

    @property
    def has_patterns(self) -> bool:
        return bool(self.permissions.models or self.permissions.tools)

    def sees(self, public_id: str) -> bool:
        """Returns whether the key's patterns allow a model, given its own ID and not an alias."""
        if public_id == self._last_seen:  # a request asks several times, and a client keeps to its model
            return True
        if is_seen := matches(self.permissions.models, public_id):
            self._last_seen = public_id
        return is_seen


ANONYMOUS = Caller("anonymous", Permissions(allow=()))  # on a route that needs no key
