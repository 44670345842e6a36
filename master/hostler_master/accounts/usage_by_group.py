"""Sums people's usage by the groups that they are in now. No I/O."""

from collections.abc import Mapping, Sequence
from operator import add

from hostler_master.store.usage import COUNTS, Totals


def regrouped(
    totals: Totals, stored_by: Sequence[str], by: Sequence[str], groups: Mapping[str, list[str]], only: str
) -> Totals:
    """Someone in several groups counts in each. Usage that is in no group goes under the empty name."""
    sums: Totals = {} if by else {(): (0,) * len(COUNTS)}
    for values, counts in totals.items():
        row = dict(zip(stored_by, values, strict=True))
        for group in groups.get(row["key"]) or [""]:
            if only in ("", group):
                place = tuple(group if name == "group" else row[name] for name in by)
                sums[place] = tuple(map(add, sums[place], counts)) if place in sums else counts
    return sums
