"""Inserts or updates rows in one statement, on SQLite and on PostgreSQL. It blocks."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite


def upsert(
    connection: sql.Connection,
    table: sql.TableClause,
    key: Sequence[str],
    rows: Sequence[Mapping[str, Any]],
    *,
    adds: bool = False,
) -> None:
    """Inserts rows. One whose `key` is there replaces the stored values, or with `adds` is added to them."""
    if rows:
        insert = insert_for(connection, table)
        new = {name: insert.excluded[name] for name in rows[0] if name not in key}
        changes = {name: table.c[name] + value for name, value in new.items()} if adds else new
        connection.execute(insert.on_conflict_do_update(index_elements=key, set_=changes), rows)


def insert_for(connection: sql.Connection, table: sql.TableClause) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)
