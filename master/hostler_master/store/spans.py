"""Reads a table of hours in short transactions, as a reader keeps SQLite from saving anything."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

import sqlalchemy as sql

from hostler_master.store.client import StoreClient

T = TypeVar("T")
SPAN_ROWS = 20_000
Read = Callable[[sql.Connection, sql.ColumnElement[bool]], T]


async def read_in_spans(
    store: StoreClient, hour: sql.ColumnElement[int], first: int, read: Read[T]
) -> AsyncIterator[T]:
    """Yields what `read` makes of each span from the hour `first` on. Raises StoreError.

    A span ends at midnight, so that no day is read in two parts while its hours are being merged.
    """
    start: int | None = first
    while start is not None:
        start, result = await store.run(partial(_read_span, hour=hour, start=start, read=read))
        yield result


def _read_span(
    connection: sql.Connection, hour: sql.ColumnElement[int], start: int, read: Read[T]
) -> tuple[int | None, T]:
    further = sql.select(hour).where(hour >= start).order_by(hour).offset(SPAN_ROWS).limit(1)
    if (last := connection.execute(further).scalar()) is None:
        return None, read(connection, hour >= start)
    end = last - last % 24 + 24
    return end, read(connection, hour.between(start, end - 1))
