"""Decides the next step in changing a declared model's version, or its nodes. No I/O.

1. Every node downloads the new version, and goes on serving the old one.
2. One node loads it, which proves it.
3. Nodes that do not have the model loaded change at once. The others take turns, and each loads it.
4. If a node that serves the model fails at any of this, all go back to the old version, as in step 3.

A node that is drained or away holds nothing up, and takes step 3 when it can.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from hostler_common.rpc.route_pb2 import Assignment
from hostler_common.spec.versions import Stage
from hostler_master.declarations.node_status import NodeStatus
from hostler_master.store.declarations import Declaration

ARRIVING = (Stage.WAITING, Stage.DOWNLOADING)
CHANGING = (Stage.STAGED, Stage.UPDATING)
_GIVEN_UP = (Stage.FAILED, Stage.REFUSED)


def next_step(
    row: Declaration, statuses: Mapping[str, NodeStatus], may_return: Callable[[str], bool], *, sees_all: bool
) -> Declaration:
    """Returns the row after the rollout's next step. `sees_all` is false while nodes have yet to rejoin."""
    chosen = [status for status in statuses.values() if status.is_selected and not status.is_stopping]
    active = [status for status in chosen if status.is_in_service]
    if failed := failure_that_stops(row, chosen):
        return replace(row, failure=f"{failed.node_id}: {failed.error}"[:1200], turn="", spare="")
    if row.is_rolling_out and any(status.stage is Stage.CURRENT for status in chosen):
        row = replace(row, is_proven=True)
    if row.turn and not _is_at_work(statuses.get(row.turn), row.turn, may_return):
        row = replace(row, turn="")
    is_downloading = any(status.serving and status.stage in ARRIVING for status in active)
    if row.turn or (row.is_rolling_out and is_downloading):
        return row
    if row.is_rolling_out and not row.is_proven:
        return _begin_proof(row, [status for status in active if status.stage is Stage.STAGED])
    if loaded := [status for status in chosen if status.stage is Stage.STAGED and status.is_resident]:
        return replace(row, turn=loaded[0].node_id)
    if row.is_rolling_out and sees_all and not any(status.stage in CHANGING for status in active):
        row = replace(row, stable=row.wanted, spare="")
    if row.is_moving and not row.is_rolling_out and any(_has_taken_over(row, status) for status in active):
        row = replace(row, is_moving=False)
    return row


def failure_that_stops(row: Declaration, chosen: Iterable[NodeStatus]) -> NodeStatus | None:
    """Returns a node whose failure ends the rollout, if there is one."""
    for status in chosen if row.is_rolling_out else ():
        has_its_turn = status.node_id == row.turn and not status.is_stopping
        if (has_its_turn or (status.serving and status.is_in_service)) and status.stage in _GIVEN_UP:
            return status
    return None


def assignment_for(row: Declaration, status: NodeStatus) -> Assignment | None:
    """Returns what a node should do about a declaration, or None to leave it as it is."""
    if row.target is None or not status.is_selected:
        return None if row.is_moving and status.serving else Assignment()
    switch = Assignment.WAIT if row.is_rolling_out and not row.is_proven else Assignment.IF_IDLE
    return Assignment(
        version=row.target.id,
        applied=row.applied,
        switch=Assignment.NOW if status.node_id == row.turn else switch,
        keep_loaded=status.node_id in (*row.kept_on, row.spare),
    )


def _is_at_work(status: NodeStatus | None, node_id: str, may_return: Callable[[str], bool]) -> bool:
    if status is None:
        return may_return(node_id)
    return status.is_selected and not status.is_stopping and status.stage in (*ARRIVING, *CHANGING)


def _begin_proof(row: Declaration, staged: list[NodeStatus]) -> Declaration:
    """Picks the node that loads a new version first.

    A lone loaded replica goes last if another node has room, which then serves while that one changes.
    """
    loaded = [status for status in staged if status.is_resident]
    idle = [status for status in staged if status.fits and not (status.is_resident or status.load_error)]
    if len(loaded) == 1:
        idle = [status for status in idle if status.has_gpu or not loaded[0].has_gpu]
    candidates = (idle if len(loaded) < 2 else []) or loaded or staged
    if not candidates:
        return row
    first = min(candidates, key=lambda status: (status.is_too_large, not status.has_gpu, -status.free_bytes))
    return replace(
        row, turn=first.node_id, spare=first.node_id if row.replicas and not first.is_resident else ""
    )


def _has_taken_over(row: Declaration, status: NodeStatus) -> bool:
    return bool(status.serving) and (status.is_loaded or not row.replicas)
