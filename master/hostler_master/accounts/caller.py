"""Who sent a request, and what they may do. No I/O."""

from collections.abc import Callable, Sequence

from hostler_common.patterns import NameFilter, Patterns
from hostler_master.store.keys import Permissions, owner_id

PRIORITIES = {"low": -1, "normal": 0, "high": 1}
_NOTHING = ("!*",)


def rights_in(permissions: Permissions) -> tuple[str, ...]:
    """Returns the rights that are given, with those that `admin` brings."""
    allow = permissions.allow
    return tuple(dict.fromkeys((*allow, "monitor", "tools"))) if "admin" in allow else allow


class Caller:
    """It never changes. The keyring makes a new one when a key, a person or a group does."""

    def __init__(
        self,
        name: str,
        permissions: Permissions,
        *,
        owner: str = "",
        is_named: bool = False,
        digest: str = "",
        key_name: str = "",
        groups: Sequence[Permissions] = (),
        local_id_of: Callable[[str], str] = str,
    ) -> None:
        """`is_named` is for a person or a key from the store, and not for a key from the YAML.

        The patterns in `permissions` are the key's. A person is also held to those of one of their `groups`.
        """
        self.name = name  # Limits and usage go by it, so all of a person's keys have the person's.
        self.key_name = key_name or name
        self.is_person = bool(groups)
        self.digest = digest  # It identifies the secret that was sent, or the sign-in that it came from.
        self.owner = owner or owner_id("", "")
        self.permissions = permissions
        self.is_named = is_named
        self.rights = rights_in(permissions)
        self.priority = PRIORITIES.get(permissions.priority, 0)
        self.is_limited = bool(
            permissions.requests_per_minute or permissions.tokens_per_day or permissions.concurrency
        )
        self.models = _filter(permissions.models, [group.models for group in groups])
        self._groups = () if any(not (group.models or group.tools) for group in groups) else groups
        self.has_tool_patterns = bool(permissions.tools) or any(group.tools for group in self._groups)
        self._key_tools = NameFilter(permissions.tools)
        self._local_id_of = local_id_of
        self._last_seen: str | None = None

    @property
    def has_patterns(self) -> bool:
        return bool(self.models) or self.has_tool_patterns

    def sees(self, public_id: str) -> bool:
        """Returns whether the patterns allow a model, given its own ID and not an alias.

        To exclude `billing` is also to exclude `billing-2`, the ID of another node's differing copy.
        """
        if public_id == self._last_seen:  # a request asks several times, and a client keeps to its model
            return True
        if is_seen := not self.models or self.models.allows(public_id, self._local_id_of(public_id)):
            self._last_seen = public_id
        return is_seen

    def tools_on(self, public_id: str) -> NameFilter:
        """Returns the tools that are allowed on a model. A group's tools hold only on that group's models."""
        if not (self._groups and self.has_tool_patterns):
            return self._key_tools
        local_id = self._local_id_of(public_id)
        of_groups = [
            each.tools for each in self._groups if NameFilter(each.models).allows(public_id, local_id)
        ]
        return _filter(self.permissions.tools, of_groups or [_NOTHING])


def _filter(of_key: Patterns, of_groups: Sequence[Patterns]) -> NameFilter:
    return NameFilter(of_key, tuple(dict.fromkeys(of_groups)) if all(of_groups) else ())


ANONYMOUS = Caller("anonymous", Permissions(allow=()))  # on a route that needs no key
