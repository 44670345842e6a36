"""Decides which nodes keep a declared model loaded. No I/O.

A node that can go on keeping it is never replaced by a better one. So masters that see the cluster
differently cannot undo each other's choices, and nothing is loaded twice for the sake of tidiness.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from hostler_master.declarations.rollout import ARRIVING
from hostler_master.declarations.sites import Site
from hostler_master.store.declarations import Declaration


def can_keep(site: Site) -> bool:
    return site.is_selected and site.is_in_service and bool(site.serving)


def choose_kept(
    row: Declaration,
    sites: Mapping[str, Site],
    may_return: Callable[[str], bool],
    kept_counts: Counter[str],
    about_to_load: Collection[str],
) -> tuple[str, ...]:
    """`kept_counts` has each node's kept models. A node that is `about_to_load` one reports stale room."""

    def has_room(site: Site) -> bool:
        return site.is_resident or (site.fits and site.node_id not in about_to_load)

    def cost(site: Site) -> tuple[object, ...]:
        fit = site.is_too_large, not site.has_gpu, not site.is_resident, not has_room(site)
        return *fit, kept_counts[site.node_id], -site.free_bytes, site.node_id

    able = sorted(filter(can_keep, sites.values()), key=cost)
    staying = [site.node_id for site in able if site.node_id in row.kept_on and not site.load_error]
    unseen = [node_id for node_id in row.kept_on if node_id not in sites and may_return(node_id)]
    fresh = [site for site in able if site.node_id not in row.kept_on and not site.load_error]
    # The node that finishes its download first need not be the best.
    if arriving := [s for s in sites.values() if s.is_selected and s.stage in ARRIVING and not s.serving]:
        gpu_is_coming = any(site.has_gpu for site in arriving)
        fresh = [s for s in fresh if has_room(s) and not s.is_too_large and (s.has_gpu or not gpu_is_coming)]
    failing = sorted((site.node_id for site in able if site.load_error), key=lambda n: n not in row.kept_on)
    return tuple(sorted([*staying, *unseen, *(site.node_id for site in fresh), *failing][: row.replicas]))
