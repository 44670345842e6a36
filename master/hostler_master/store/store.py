"""The database, SQLite or PostgreSQL, and its ledger: one row, changed by compare-and-swap. It blocks."""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import msgspec
import sqlalchemy as sql
from sqlalchemy.exc import SQLAlchemyError

from hostler_common.config.settings import Config
from hostler_common.errors import CommitInDoubt, StoreError
from hostler_master.store import declarations
from hostler_master.store.commit_gate import current_gate
from hostler_master.store.data_keys import DataKeys
from hostler_master.store.document import FORMAT, edited
from hostler_master.store.heartbeats import MasterHeartbeat, exchange
from hostler_master.store.ledger import Ledger
from hostler_master.store.migrations import carry_over_ledger, migrate
from hostler_master.store.postgres_url import connection_parameters, sets_option, time_limits
from hostler_master.store.sqlite_file import SqliteFile

log = logging.getLogger("hostler.master")

T = TypeVar("T")

MAX_SWAP_ATTEMPTS = 50
TIMEOUT_SECONDS = 3

_table = sql.table(
    "hostler_ledger", sql.column("format"), sql.column("revision", sql.BigInteger), sql.column("document")
)


class _Version(NamedTuple):
    revision: int
    document: str


class Store:
    """Owns the database connections. Any thread may call it, and every failure is a StoreError.

    If the database is emptied under it, it writes the last ledger that it saw there again.
    """

    def __init__(self, config: Config) -> None:
        cluster = config.cluster
        self.data_keys = DataKeys(config)
        self.is_shared = bool(cluster.store_url)
        self.lone_poll_seconds = config.timings.lone_store_poll
        self._file = SqliteFile(cluster.store_dir)
        self._name = "the PostgreSQL store" if self.is_shared else str(self._file.path)
        self._password = ""
        self._chooses_schema = False
        self._last_seen = _Version(0, "{}")
        self._has_failed = False
        self._setting_up = threading.Lock()  # or one thread could use the file that another is still making
        with self._translated():
            self._engine = self._postgres(cluster.store_url) if self.is_shared else self._sqlite()
            self._set_up()

    def has_changed(self, revision: int) -> bool:
        """Returns whether another master has written since `revision`, or the SQLite file has gone."""
        if not self.is_shared:
            return not self._file.is_unchanged()
        with self._transaction() as connection:
            return int(connection.execute(sql.select(_table.c.revision)).scalar_one()) != revision

    def update(self, edit: Callable[[Ledger], T]) -> tuple[int, Ledger, T]:
        """Applies `edit` to the newest ledger, with retries. Returns the revision, ledger and outcome."""
        for _ in range(MAX_SWAP_ATTEMPTS):
            with self._transaction() as connection:
                row = connection.execute(sql.select(_table)).one()
                self._require_known_format(row.format)
                is_emptied = row.revision == 0 and self._last_seen.revision > 0
                known = self._last_seen if is_emptied else _Version(row.revision, row.document)
                document, ledger, outcome = edited(known.document, edit)
                if document is not None or is_emptied:
                    known = _Version(known.revision + 1, document or known.document)
                    swap = _table.update().where(_table.c.revision == row.revision)
                    if not connection.execute(swap.values(format=FORMAT, **known._asdict())).rowcount:
                        continue
            self._last_seen = known
            return known.revision, ledger, outcome
        raise StoreError(f"{self._name} is changing too fast to be updated")

    def exchange(self, ours: MasterHeartbeat, forget: Collection[str]) -> list[MasterHeartbeat]:
        """Tells the other masters which nodes this one has, and returns what they have told."""
        with self._transaction() as connection:
            return exchange(connection, ours, forget)

    def transact(self, work: Callable[[sql.Connection], T]) -> T:
        """Runs work on the tables beside the ledger, in one transaction."""
        with self._transaction() as connection:
            return work(connection)

    def close(self) -> None:
        self._engine.dispose()
        if self._setting_up.acquire(timeout=TIMEOUT_SECONDS):  # A thread that is stuck may hold it.
            self._file.close()
            self._setting_up.release()

    @contextmanager
    def _transaction(self) -> Iterator[sql.Connection]:
        with self._translated():
            with self._setting_up:
                if self._has_failed or not (self.is_shared or self._file.is_unchanged()):
                    self._set_up()
            with self._engine.connect() as connection:
                yield connection
                if gate := current_gate.get():
                    gate.pass_through()
                # SQLite's commit has either worked or failed. PostgreSQL's answer may have been lost.
                with self._translated(CommitInDoubt if self.is_shared else StoreError):
                    connection.commit()

    def _set_up(self) -> None:
        if not self.is_shared:
            self._file.open()
        migrate(self._engine)
        if self._chooses_schema:
            with self._engine.begin() as connection:
                if schema := carry_over_ledger(connection):
                    log.warning("copied the ledger from the schema %s to that of cluster.store_url", schema)
        self._encrypt_declarations()
        self._has_failed = False

    def _encrypt_declarations(self) -> None:
        """Encrypts declarations that were stored as plain text, and wipes the copies left in unused pages."""
        with self._engine.connect() as connection:
            if not declarations.has_plain_rows(connection):
                return
        if not self.is_shared:
            # This comes first, so that a crash between the two leaves nothing behind.
            self._outside_transaction("VACUUM")
        with self._engine.begin() as connection:
            declarations.encrypt_plain_rows(connection, self.data_keys)
        if self.is_shared:
            self._outside_transaction("VACUUM FULL hostler_declarations")

    def _outside_transaction(self, statement: str) -> None:
        with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(statement)

    def _require_known_format(self, stored: int) -> None:
        if stored > FORMAT:
            raise StoreError(f"{self._name} has format {stored}, from a newer Hostler; upgrade this master")

    def _sqlite(self) -> sql.Engine:
        # No pool: a connection keeps the file, and the right to write, that it found when it was opened.
        return sql.create_engine(
            sql.URL.create("sqlite", database=str(self._file.path)), poolclass=sql.NullPool
        )

    def _postgres(self, address: str) -> sql.Engine:
        parameters = connection_parameters(address, os.environ, TIMEOUT_SECONDS)
        self._password = parameters.get("password", "")
        self._chooses_schema = sets_option(parameters, "search_path")
        # Nothing may outlast a transaction, as a pooler such as PgBouncer lends a connection for only one.
        arguments = {**parameters, "prepare_threshold": None}
        engine = sql.create_engine(
            "postgresql+psycopg://", pool_pre_ping=True, connect_args=arguments, hide_parameters=True
        )
        if limits := time_limits(parameters, TIMEOUT_SECONDS):
            sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(limits))
        return engine

    @contextmanager
    def _translated(self, kind: type[StoreError] = StoreError) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, OSError, msgspec.DecodeError) as error:
            self._has_failed = True
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            cause = cause.replace(self._password, "[redacted]") if self._password else cause
            raise kind(f"cannot use {self._name}: {cause}") from None
