"""The tables of what nodes have learned. Only a node can read a lesson; here it is a line of text. Blocking.

A subject is a toolset or a model, by the name of its file. Its lessons are appended, and published up to a
revision. A node then folds the published ones into one, which takes their place.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sql

from hostler_master.store.revisions import last_revision, next_revision_for_nodes
from hostler_master.store.upsert import upsert

_COUNTER = "learning"


class Subject(NamedTuple):
    name: str
    published: int = 0  # a revision; 0 until the first step
    published_at: float | None = None
    lessons: int = 0  # published since the last reset
    waiting: int = 0
    due_at: float | None = None  # of the next step


def _big(name: str) -> sql.ColumnClause[int]:
    return sql.column(name, sql.BigInteger)


_subjects = sql.table(
    "hostler_subjects",
    sql.column("name"),
    _big("published"),
    sql.column("published_at"),
    _big("lessons"),
    _big("waiting"),
    sql.column("due_at", sql.Double),
)
_lessons = sql.table("hostler_lessons", sql.column("subject"), _big("revision"), sql.column("lines"))


def read_if_changed(connection: sql.Connection, seen: int) -> tuple[int, dict[str, Subject] | None]:
    revision = last_revision(connection, _COUNTER)
    return revision, None if revision == seen else read_subjects(connection)


def read_subjects(connection: sql.Connection, names: Sequence[str] | None = None) -> dict[str, Subject]:
    query = sql.select(_subjects).where(sql.true() if names is None else _subjects.c.name.in_(names))
    return {row.name: Subject(*row) for row in connection.execute(query)}


def begin_change(connection: sql.Connection) -> int:
    """Keeps other masters out until the transaction ends."""
    return next_revision_for_nodes(connection, _COUNTER)


def write_subject(connection: sql.Connection, subject: Subject) -> None:
    upsert(connection, _subjects, ["name"], [subject._asdict()])


def append(connection: sql.Connection, revision: int, lines: Mapping[str, Sequence[str]]) -> None:
    rows = [{"subject": name, "revision": revision, "lines": "\n".join(each)} for name, each in lines.items()]
    if rows:
        connection.execute(_lessons.insert(), rows)


def read_published(connection: sql.Connection, name: str) -> tuple[int, int, bytes]:
    """Returns the published revision, that of its last row, and its lines."""
    published = read_subjects(connection, [name]).get(name, Subject(name)).published
    query = sql.select(_lessons).where(_up_to(name, published)).order_by(_lessons.c.revision)
    rows = connection.execute(query).all()
    return published, rows[-1].revision if rows else 0, "\n".join(row.lines for row in rows).encode()


def replace_with_merged(connection: sql.Connection, name: str, last: int, line: str) -> None:
    """Stores merged updates, unless the row at `last` is gone after a reset or a later merge."""
    begin_change(connection)
    update = _lessons.update().where(_lessons.c.subject == name, _lessons.c.revision == last)
    if connection.execute(update.values(lines=line)).rowcount:
        connection.execute(_lessons.delete().where(_up_to(name, last - 1)))


def reset(connection: sql.Connection, name: str, now: float) -> None:
    """Publishes an empty revision, so that nodes drop what they hold."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    revision = begin_change(connection)
    connection.execute(_lessons.delete().where(_lessons.c.subject == name))
    write_subject(connection, Subject(name, revision, now))


def _up_to(name: str, revision: int) -> sql.ColumnElement[bool]:
    return sql.and_(_lessons.c.subject == name, _lessons.c.revision <= revision)
