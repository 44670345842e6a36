"""Numbered steps under a lock, on real SQLite and PostgreSQL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from hostler_common.errors import StoreError
from hostler_master.store.migrations import STEPS, migrate


@pytest.fixture(params=["sqlite", "postgres"])
def engine(request, tmp_path):
    url = f"sqlite:///{tmp_path}/hostler.db"
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").url.replace(":", "+psycopg:", 1) + "?client_encoding=utf8"
    engine = sql.create_engine(url, poolclass=sql.NullPool)
    yield engine
    engine.dispose()


def add_notes(connection):
    connection.exec_driver_sql("CREATE TABLE notes (text TEXT)")
    connection.exec_driver_sql("INSERT INTO notes VALUES ('first')")


def rows(engine, query):
    with engine.connect() as connection:
        return list(connection.exec_driver_sql(query).scalars())


@pytest.mark.parametrize("applied", [0, len(STEPS)])
def test_masters_that_start_at_once_run_each_step_once(engine, applied):
    migrate(engine, STEPS[:applied])
    together = threading.Barrier(6)

    def start(_):
        together.wait()
        migrate(engine, [*STEPS, add_notes])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))
    assert rows(engine, "SELECT text FROM notes") == ["first"]
    assert rows(engine, "SELECT step FROM hostler_migrations ORDER BY step") == [*range(1, len(STEPS) + 2)]


def test_a_failed_step_leaves_no_trace_and_can_be_run_again(engine):
    def fail(connection):
        connection.exec_driver_sql("CREATE TABLE half (id INTEGER)")
        connection.exec_driver_sql("SELECT * FROM nowhere")

    migrate(engine)
    before = sql.inspect(engine).get_table_names()
    with pytest.raises(sql.exc.DBAPIError):
        migrate(engine, [*STEPS, add_notes, fail])
    assert sql.inspect(engine).get_table_names() == before
    migrate(engine, [*STEPS, add_notes])
    assert rows(engine, "SELECT text FROM notes") == ["first"]


def test_a_store_that_a_newer_master_has_migrated_is_refused(engine):
    migrate(engine, [*STEPS, add_notes])
    with pytest.raises(StoreError, match="upgrade this master"):
        migrate(engine)
