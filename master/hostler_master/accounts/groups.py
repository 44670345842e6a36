"""Works out what a person may do from their groups. No I/O.

Groups only add. Each right comes with the patterns and limits of the groups that give it, so that a group
which gives one right never widens another.
"""

from collections.abc import Collection, Iterable, Sequence

import msgspec

from hostler_common.config.permissions import PermissionSettings
from hostler_common.config.settings import Oidc
from hostler_master.accounts.caller import PRIORITIES, rights_in
from hostler_master.store.keys import Permissions

EVERYONE = "*"


def permissions_from(settings: PermissionSettings) -> Permissions:
    return msgspec.convert(settings.model_dump(exclude_none=True), Permissions)


def listed_groups(oidc: Oidc, groups: Collection[str]) -> list[str]:
    return [name for name in oidc.groups if name == EVERYONE or name in groups]


def groups_giving(right: str, groups: Sequence[Permissions]) -> Sequence[Permissions]:
    """Returns all the groups if none gives the right, as for a route that is open to anyone."""
    return [group for group in groups if right in rights_in(group)] or groups


def combined(groups: Sequence[Permissions], right: str, key: Permissions | None) -> Permissions:
    """Returns a person's rights, within those of their key if they sent one, and their limits for `right`."""
    rights = dict.fromkeys(each for group in groups for each in rights_in(group))
    giving = groups_giving(right, groups)
    return Permissions(
        allow=tuple(each for each in rights if key is None or each in rights_in(key)),
        models=key.models if key else (),
        tools=key.tools if key else (),
        requests_per_minute=_highest(group.requests_per_minute for group in giving),
        tokens_per_day=_highest(group.tokens_per_day for group in giving),
        concurrency=_highest(group.concurrency for group in giving),
        priority=max((group.priority for group in giving), key=PRIORITIES.__getitem__),
    )


def _highest(limits: Iterable[int | None]) -> int | None:
    given = list(limits)
    return None if None in given else max(filter(None, given))
