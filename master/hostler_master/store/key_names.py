"""The table that gives each key in the YAML a name for good, so that its usage stays its own. Blocking."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import count

import sqlalchemy as sql

from hostler_common.config.credentials import derive_key
from hostler_master.store.revisions import next_revision

_COUNTER = "key_names"
_table = sql.table("hostler_key_names", sql.column("digest"), sql.column("name"))
YamlKey = tuple[str, str]  # its right, and its secret


def with_new_names(
    keys: Sequence[YamlKey], known: Mapping[YamlKey, str], taken: Collection[str]
) -> dict[YamlKey, str]:
    """Names each key. A new one gets the first of `RIGHT`, `RIGHT-2` and so on that no key has ever had."""
    names = {key: known[key] for key in keys if key in known}
    for right, secret in keys:
        candidates = (right if number == 1 else f"{right}-{number}" for number in count(1))
        used = {*taken, *names.values()}
        names.setdefault((right, secret), next(name for name in candidates if name not in used))
    return names


def claim(connection: sql.Connection, keys: Sequence[YamlKey]) -> tuple[dict[YamlKey, str], set[str]]:
    """Returns the name of each key, which it stores if it is new, and every name that has been given."""
    digests = {key: _digest(key) for key in keys}
    stored = _read(connection)
    if not stored.keys() >= set(digests.values()):
        next_revision(connection, _COUNTER)  # which keeps other masters out
        stored = _read(connection)
    known = {key: stored[digest] for key, digest in digests.items() if digest in stored}
    names = with_new_names(keys, known, stored.values())
    for key in names.keys() - known.keys():
        connection.execute(_table.insert().values(digest=digests[key], name=names[key]))
    return names, {*stored.values(), *names.values()}


def _read(connection: sql.Connection) -> dict[str, str]:
    return {row.digest: row.name for row in connection.execute(sql.select(_table))}


@cache
def _digest(key: YamlKey) -> str:
    """The hash is a slow one, as a person may have chosen the secret."""
    right, secret = key
    return derive_key(secret, f"{right} key name")[:16].hex()
