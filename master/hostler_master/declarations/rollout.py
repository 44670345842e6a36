"""Decides the next step in changing a declared model's version, or its nodes. No I/O.

1. Every node downloads the new version, and goes on serving the old one.
2. One node loads it, which proves it.
3. Nodes that do not have the model loaded change at once. The others take turns, and each loads it.
4. If a node that serves the model fails at any of this, all go back to the old version, as in step 3.

A node that is drained or away holds nothing up, and takes step 3 when it can.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from hostler_common.rpc.route_pb2 import Terms
from hostler_common.spec.versions import Stage
from hostler_master.declarations.sites import Site
from hostler_master.store.declarations import Declaration

ARRIVING = (Stage.WAITING, Stage.DOWNLOADING)
CHANGING = (Stage.STAGED, Stage.UPDATING)
_GIVEN_UP = (Stage.FAILED, Stage.REFUSED)


def next_step(
    row: Declaration, sites: Mapping[str, Site], may_return: Callable[[str], bool], *, sees_all: bool
) -> Declaration:
    """`may_return` is for a node that is not among `sites`. Without `sees_all`, some have yet to rejoin."""
    chosen = [site for site in sites.values() if site.is_selected and not site.is_stopping]
    active = [site for site in chosen if site.is_in_service]
    if failed := site_that_stops(row, chosen):
        return replace(row, failure=f"{failed.node_id}: {failed.error}"[:1200], turn="", spare="")
    if row.is_rolling_out and any(site.stage is Stage.CURRENT for site in chosen):
        row = replace(row, is_proven=True)
    if row.turn and not _is_at_work(sites.get(row.turn), row.turn, may_return):
        row = replace(row, turn="")
    if row.turn or (row.is_rolling_out and any(site.serving and site.stage in ARRIVING for site in active)):
        return row
    if row.is_rolling_out and not row.is_proven:
        return _begin_proof(row, [site for site in active if site.stage is Stage.STAGED])
    if loaded := next((site for site in chosen if site.stage is Stage.STAGED and site.is_resident), None):
        return replace(row, turn=loaded.node_id)
    if row.is_rolling_out and sees_all and not any(site.stage in CHANGING for site in active):
        row = replace(row, stable=row.wanted, spare="")
    if row.is_moving and not row.is_rolling_out and any(_has_taken_over(row, site) for site in active):
        row = replace(row, is_moving=False)
    return row


def site_that_stops(row: Declaration, chosen: Iterable[Site]) -> Site | None:
    """One whose failure ends the rollout."""
    for site in chosen if row.is_rolling_out else ():
        matters = (site.node_id == row.turn and not site.is_stopping) or (site.serving and site.is_in_service)
        if matters and site.stage in _GIVEN_UP:
            return site
    return None


def terms_for(row: Declaration, site: Site) -> Terms | None:
    """None leaves the node as it is."""
    if row.target is None or not site.is_selected:
        return None if row.is_moving and site.serving else Terms()
    switch = Terms.WAIT if row.is_rolling_out and not row.is_proven else Terms.IF_IDLE
    return Terms(
        version=row.target.id,
        applied=row.applied,
        switch=Terms.NOW if site.node_id == row.turn else switch,
        keep_loaded=site.node_id in (*row.kept_on, row.spare),
    )


def _is_at_work(site: Site | None, node_id: str, may_return: Callable[[str], bool]) -> bool:
    if site is None:
        return may_return(node_id)
    return site.is_selected and not site.is_stopping and site.stage in (*ARRIVING, *CHANGING)


def _begin_proof(row: Declaration, staged: list[Site]) -> Declaration:
    """A lone loaded replica goes last if another node has room, which then serves while that one changes."""
    loaded = [site for site in staged if site.is_resident]
    idle = [site for site in staged if site.fits and not (site.is_resident or site.load_error)]
    if len(loaded) == 1:
        idle = [site for site in idle if site.has_gpu or not loaded[0].has_gpu]
    candidates = (idle if len(loaded) < 2 else []) or loaded or staged
    if not candidates:
        return row
    first = min(candidates, key=lambda site: (site.is_too_large, not site.has_gpu, -site.free_bytes))
    return replace(
        row, turn=first.node_id, spare=first.node_id if row.replicas and not first.is_resident else ""
    )


def _has_taken_over(row: Declaration, site: Site) -> bool:
    return bool(site.serving) and (site.is_loaded or not row.replicas)
