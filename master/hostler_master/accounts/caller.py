"""Who sent a request, and what their key allows. No I/O."""

import hashlib

from hostler_common.patterns import matches
from hostler_master.store.keys import Grant

PRIORITIES = {"low": -1, "normal": 0, "high": 1}


class Caller:
    __slots__ = ("_last_seen", "grant", "is_limited", "is_named", "name", "owner", "priority", "rights")

    def __init__(self, name: str, grant: Grant, *, is_named: bool = False, origin: str = "") -> None:
        """`is_named` is for a key from the store, and not from the YAML.

        A name may pass to someone else. `origin` tells its holders apart, and stays through a rotation.
        """
        self.name = name
        self.owner = hashlib.sha256(f"{name if is_named else ''} {origin}".encode()).hexdigest()[:16]
        self.grant = grant
        self.is_named = is_named
        self.rights = (*grant.allow, "monitor", "tools") if "admin" in grant.allow else grant.allow
        self.priority = PRIORITIES.get(grant.priority, 0)
        self.is_limited = bool(grant.requests_per_minute or grant.tokens_per_day or grant.concurrency)
        self._last_seen: str | None = None

    @property
    def has_patterns(self) -> bool:
        return bool(self.grant.models or self.grant.tools)

    def sees(self, public_id: str) -> bool:
        """For a model's own ID, and not for an alias."""
        if public_id == self._last_seen:  # a request asks several times, and a client keeps to its model
            return True
        if is_seen := matches(self.grant.models, public_id):
            self._last_seen = public_id
        return is_seen


ANONYMOUS = Caller("anonymous", Grant(allow=()))  # on a route that needs no key
