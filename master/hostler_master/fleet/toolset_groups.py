"""Finds the models whose tool calls belong on one node, because they share toolsets. No I/O."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hostler_master.fleet.pool import Pool
from hostler_master.store.ledger import ModelKey


@dataclass(eq=False)
class ToolsetGroup:
    """Toolsets and their users, joined directly or through one another."""

    name: str  # the first of its toolsets' names, so that every master calls it the same
    members: dict[ModelKey, Pool] = field(default_factory=dict)  # the toolsets among them
    toolsets: dict[str, ModelKey] = field(default_factory=dict)


def toolset_groups(pools: Mapping[ModelKey, Pool]) -> dict[ModelKey, ToolsetGroup]:
    users: dict[str, list[ModelKey]] = defaultdict(list)
    for key, pool in pools.items():
        for name in pool.toolsets:
            users[name].append(key)
    groups: dict[ModelKey, ToolsetGroup] = {}
    for first in sorted(users):
        group, names = ToolsetGroup(first), [first]
        for name in names:  # grows as it is walked
            for key in users.pop(name, []):
                if key not in groups:
                    groups[key], group.members[key] = group, pools[key]
                    names += pools[key].toolsets
                    if any(replica.report.toolset_digest for replica in pools[key].replicas.values()):
                        group.toolsets[key[0]] = key
    return groups
