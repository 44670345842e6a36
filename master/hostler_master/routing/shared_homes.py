"""Decides the tool homes of models that share toolsets. No I/O."""

import hashlib
from collections import Counter
from collections.abc import Mapping

from hostler_master.fleet.toolset_groups import ToolsetGroup
from hostler_master.store.ledger import ModelKey


def plan_homes(
    asked: ModelKey, group: ToolsetGroup, homes: Mapping[ModelKey, str], allowed: Mapping[ModelKey, set[str]]
) -> dict[ModelKey, str]:
    """Returns the homes that must change before `asked` is served. `homes` has each enabled member's, or "".

    `allowed` has the nodes that each may be on, which for one that keeps state is only its home.

    1. If some node will do for every member, they all go there.
    2. If not, only `asked` moves, to where its toolsets are, and takes along those that have no home.

    Among equals, the node that keeps the most state wins, then the one with the fewest errors, then a hash.
    """
    nodes = {key: allowed[key] for key in homes if allowed[key]}  # one that is down holds nobody back
    if asked not in nodes:
        return {}
    own_toolsets = [
        key for name in group.members[asked].toolsets if (key := group.toolsets.get(name)) in nodes
    ]
    settled = {key: homes[key] for key in nodes if homes[key] in nodes[key]}
    residents = Counter(settled.values())

    def merit(node_id: str) -> tuple[int, bool, int, int, int, bytes]:
        here = [group.members[key].replicas[node_id] for key in nodes if node_id in nodes[key]]
        return (
            sum(settled.get(key) == node_id for key in own_toolsets if key),
            settled.get(asked) == node_id,
            residents[node_id],
            len(here),
            -sum(len(replica.report.tool_errors) for replica in here),
            hashlib.blake2b(f"{group.name}\n{node_id}".encode()).digest(),
        )

    if complete := set.intersection(*nodes.values()):
        home = max(complete, key=merit)
        movers = list(nodes)
    else:
        home = max(nodes[asked], key=merit)
        movers = [asked, *(key for key in own_toolsets if key and key not in settled and home in nodes[key])]
    return {key: home for key in movers if homes[key] != home}


def nodes_with_all(group: ToolsetGroup) -> set[str]:
    served = [nodes for key in group.members if (nodes := serving_nodes(group, key))]
    return set.intersection(*served) if served else set()


def serving_nodes(group: ToolsetGroup, key: ModelKey) -> set[str]:
    replicas = group.members[key].replicas.items()
    return {node_id for node_id, replica in replicas if replica.takes_tool_calls}
