"""Moves a SQLite store's data to PostgreSQL, when a master that has one is given `store_url`. Blocking."""

import logging
from contextlib import closing
from functools import partial

import sqlalchemy as sql

from hostler_common.config.settings import Config
from hostler_common.errors import StoreError
from hostler_master.store.migrations import lock
from hostler_master.store.revisions import last_revision, set_counter
from hostler_master.store.sqlite_file import SqliteFile
from hostler_master.store.store import Store

log = logging.getLogger("hostler.master")

ROWS_AT_ONCE = 5000
_WAS_UPGRADED = "was_upgraded"
_NOT_COPIED = {"hostler_migrations", "hostler_sightings"}
_SIGNS_OF_USE = (
    "hostler_ledger WHERE revision > 0",
    *("hostler_keys", "hostler_usage", "hostler_declarations", "hostler_subjects"),
    *("hostler_people", "hostler_secrets", "hostler_example_tools"),
)


def carry_over_sqlite(config: Config, store: Store) -> None:
    """Copies the data and renames the file. Raises StoreError if both stores have data."""
    file = SqliteFile(config.cluster.store_dir)
    if not (store.is_shared and file.path.exists()):
        return
    without_url = config.model_copy(update={"cluster": config.cluster.model_copy(update={"store_url": ""})})
    with closing(Store(without_url)) as sqlite:
        if not sqlite.transact(_has_data):
            return
        if not sqlite.transact(lambda source: store.transact(partial(_copy, source, file))):
            return
    file.path.replace(file.carried_over)
    log.warning("copied %s to the PostgreSQL store, and renamed it %s", file.path, file.carried_over.name)


def _copy(source: sql.Connection, file: SqliteFile, target: sql.Connection) -> bool:
    lock(target)
    if _has_data(target):
        remedy = f"to use the PostgreSQL store as it is, move {file.path} away"
        if not last_revision(target, _WAS_UPGRADED):
            raise StoreError(
                f"both {file.path} and the PostgreSQL store have data. To carry the file's over, give "
                f"cluster.store_url an empty database, and run `hostler serve` here before any other "
                f"master; {remedy}"
            )
        # An earlier release has already served from it, and left the file behind.
        log.warning("%s is not used, as cluster.store_url is set; %s", file.path, remedy)
        return False
    log.info("copying %s to the PostgreSQL store; this master serves once that is done", file.path)
    for name in (_tables_of(source) & _tables_of(target)) - _NOT_COPIED:
        rows = source.execute(sql.select(sql.text("*")).select_from(sql.table(name))).mappings()
        table = sql.table(name, *map(sql.column, rows.keys()))
        target.execute(table.delete())
        for some in rows.partitions(ROWS_AT_ONCE):
            target.execute(table.insert(), list(map(dict, some)))
    set_counter(target, _WAS_UPGRADED, 0)
    return True


def _tables_of(connection: sql.Connection) -> set[str]:
    return set(sql.inspect(connection).get_table_names())


def _has_data(connection: sql.Connection) -> bool:
    return any(connection.exec_driver_sql(f"SELECT 1 FROM {rows} LIMIT 1").first() for rows in _SIGNS_OF_USE)
