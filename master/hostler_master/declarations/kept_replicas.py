"""Decides which nodes keep a declared model loaded. No I/O.

A replica moves only if its node cannot go on, or to get out of RAM. Each of those leads one way, so
masters that see the cluster differently cannot undo each other's choices.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from hostler_master.declarations.node_status import NodeStatus
from hostler_master.declarations.rollout import ARRIVING, CHANGING
from hostler_master.store.declarations import Declaration


def can_keep(status: NodeStatus) -> bool:
    return status.is_selected and status.is_in_service and bool(status.serving)


def choose_kept(
    row: Declaration,
    statuses: Mapping[str, NodeStatus],
    may_return: Callable[[str], bool],
    kept_counts: Counter[str],
    about_to_load: Collection[str],
) -> tuple[str, ...]:
    """`kept_counts` has each node's kept models. A node that is `about_to_load` one reports stale room.

    1. Nodes that keep it go on. Others fill the gaps, the best first, and those that have failed last.
    2. A loaded replica that is one too many stays until the others are loaded.
    3. When all are loaded and one runs in RAM, a GPU that has room is added. By 2, it then takes over.
    """

    def has_room(status: NodeStatus) -> bool:
        return status.is_resident or (status.fits and status.node_id not in about_to_load)

    def cost(status: NodeStatus) -> tuple[object, ...]:
        fit = status.is_too_large, not status.has_gpu, not status.is_resident, not has_room(status)
        return *fit, kept_counts[status.node_id], -status.free_bytes, status.node_id

    able = sorted(filter(can_keep, statuses.values()), key=cost)
    staying = [status for status in able if status.node_id in row.kept_on and not status.load_error]
    fresh = [status for status in able if status.node_id not in row.kept_on and not status.load_error]
    failing = sorted(
        (status for status in able if status.load_error), key=lambda s: s.node_id not in row.kept_on
    )
    # The node that finishes its download first need not be the best.
    if arriving := list(filter(_is_arriving, statuses.values())):
        gpu_is_coming = any(status.has_gpu for status in arriving)
        fresh = [s for s in fresh if has_room(s) and not s.is_too_large and (s.has_gpu or not gpu_is_coming)]
    ranked = [
        *(status.node_id for status in staying if not _runs_in_ram(status)),
        *(node_id for node_id in row.kept_on if node_id not in statuses and may_return(node_id)),
        *(status.node_id for status in (*filter(_runs_in_ram, staying), *fresh, *failing)),
    ]
    kept = set(ranked[: row.replicas])
    seen = [statuses[node_id] for node_id in kept & statuses.keys()]
    if not all(status.is_loaded for status in seen):
        kept.update(status.node_id for status in staying if status.is_loaded)
    elif any(map(_runs_in_ram, seen)):
        kept.update([status.node_id for status in fresh if has_room(status) and not _runs_in_ram(status)][:1])
    return tuple(sorted(kept))


def _runs_in_ram(status: NodeStatus) -> bool:
    return status.is_too_large or not status.has_gpu


def _is_arriving(status: NodeStatus) -> bool:
    is_wanted = status.is_selected and status.is_in_service
    return is_wanted and not status.serving and status.stage in (*ARRIVING, *CHANGING)
