"""Decides which nodes keep a declared model loaded. No I/O.

A replica moves only if its node cannot go on, or to get out of RAM. Each of those leads one way, so
masters that see the cluster differently cannot undo each other's choices.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from hostler_master.declarations.rollout import ARRIVING, CHANGING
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
    """`kept_counts` has each node's kept models. A node that is `about_to_load` one reports stale room.

    1. Nodes that keep it go on. Others fill the gaps, the best first, and those that have failed last.
    2. A loaded replica that is one too many stays until the others are loaded.
    3. When all are loaded and one runs in RAM, a GPU that has room is added. By 2, it then takes over.
    """

    def has_room(site: Site) -> bool:
        return site.is_resident or (site.fits and site.node_id not in about_to_load)

    def cost(site: Site) -> tuple[object, ...]:
        fit = site.is_too_large, not site.has_gpu, not site.is_resident, not has_room(site)
        return *fit, kept_counts[site.node_id], -site.free_bytes, site.node_id

    able = sorted(filter(can_keep, sites.values()), key=cost)
    staying = [site for site in able if site.node_id in row.kept_on and not site.load_error]
    fresh = [site for site in able if site.node_id not in row.kept_on and not site.load_error]
    failing = sorted((site for site in able if site.load_error), key=lambda s: s.node_id not in row.kept_on)
    # The node that finishes its download first need not be the best.
    if arriving := list(filter(_is_arriving, sites.values())):
        gpu_is_coming = any(site.has_gpu for site in arriving)
        fresh = [s for s in fresh if has_room(s) and not s.is_too_large and (s.has_gpu or not gpu_is_coming)]
    ranked = [
        *(site.node_id for site in staying if not _runs_in_ram(site)),
        *(node_id for node_id in row.kept_on if node_id not in sites and may_return(node_id)),
        *(site.node_id for site in (*filter(_runs_in_ram, staying), *fresh, *failing)),
    ]
    kept = set(ranked[: row.replicas])
    seen = [sites[node_id] for node_id in kept & sites.keys()]
    if not all(site.is_loaded for site in seen):
        kept.update(site.node_id for site in staying if site.is_loaded)
    elif any(map(_runs_in_ram, seen)):
        kept.update([site.node_id for site in fresh if has_room(site) and not _runs_in_ram(site)][:1])
    return tuple(sorted(kept))


def _runs_in_ram(site: Site) -> bool:
    return site.is_too_large or not site.has_gpu


def _is_arriving(site: Site) -> bool:
    is_wanted = site.is_selected and site.is_in_service
    return is_wanted and not site.serving and site.stage in (*ARRIVING, *CHANGING)
