"""Keeps the ledger in SQLite or PostgreSQL: one row, changed by compare-and-swap. Blocking."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sql
from sqlalchemy.exc import IntegrityError, ProgrammingError, SQLAlchemyError

from hostler_common.config import Cluster
from hostler_common.errors import StoreError
from hostler_master.store.public_ids import Ledger

T = TypeVar("T")

# A release opens every earlier format. To change the document, raise this and migrate in `_read`.
FORMAT = 1
MAX_SWAP_ATTEMPTS = 50
TIMEOUT_SECONDS = 3

_table = sql.Table(
    "hostler_ledger",
    sql.MetaData(),
    sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("format", sql.Integer, nullable=False),
    sql.Column("revision", sql.BigInteger, nullable=False),
    sql.Column("document", sql.Text, nullable=False),
)


class Store:
    def __init__(self, cluster: Cluster) -> None:
        self.is_shared = bool(cluster.store_url)
        self._file = cluster.store_dir / "hostler.db"
        self._name = "the PostgreSQL store" if self.is_shared else str(self._file)
        self._password = ""
        with self._translated():
            self._engine = self._postgres(cluster.store_url) if self.is_shared else self._sqlite()
            try:
                self._create()
            except (IntegrityError, ProgrammingError):  # another master created it at the same moment
                self._create()

    def revision(self) -> int:
        with self._translated(), self._engine.connect() as connection:
            return int(connection.execute(sql.select(_table.c.revision)).scalar_one())

    def update(self, edit: Callable[[Ledger], T]) -> tuple[int, Ledger, T]:
        """Apply `edit` to the newest ledger, as often as it takes. Returns the revision too."""
        with self._translated():
            for _ in range(MAX_SWAP_ATTEMPTS):
                with self._engine.begin() as connection:
                    row = connection.execute(sql.select(_table)).one()
                    ledger = self._read(row)
                    outcome = edit(ledger)
                    document = msgspec.json.encode(ledger).decode()
                    if document == row.document:
                        return row.revision, ledger, outcome
                    swap = _table.update().where(_table.c.revision == row.revision)
                    if connection.execute(swap.values(revision=row.revision + 1, document=document)).rowcount:
                        return row.revision + 1, ledger, outcome
        raise StoreError(f"{self._name} is changing too fast to be updated")

    def close(self) -> None:
        self._engine.dispose()

    def _read(self, row: sql.Row[Any]) -> Ledger:
        if row.format > FORMAT:
            raise StoreError(
                f"{self._name} has format {row.format}, from a newer Hostler; upgrade this master"
            )
        return msgspec.json.decode(row.document, type=Ledger)

    def _create(self) -> None:
        with self._engine.begin() as connection:
            _table.create(connection, checkfirst=True)
            if connection.execute(sql.select(_table.c.id)).first() is None:
                connection.execute(_table.insert().values(id=1, format=FORMAT, revision=0, document="{}"))

    def _sqlite(self) -> sql.Engine:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        return sql.create_engine(sql.URL.create("sqlite", database=str(self._file)))

    def _postgres(self, address: str) -> sql.Engine:
        try:
            url = sql.make_url(re.sub(r"^[^:]+", "postgresql+psycopg", address))
        except (SQLAlchemyError, ValueError):
            raise StoreError(
                "cluster.store_url must look like postgresql://user:password@host/database"
            ) from None
        self._password = url.password or ""
        options = {
            "client_encoding": "utf8",  # or a database made under the C locale would give bytes
            "connect_timeout": TIMEOUT_SECONDS,
            "tcp_user_timeout": TIMEOUT_SECONDS * 1000,
            "options": f"-c statement_timeout={TIMEOUT_SECONDS}s -c idle_in_transaction_session_timeout=10s",
        }
        try:
            return sql.create_engine(url, pool_pre_ping=True, connect_args=options, hide_parameters=True)
        except ImportError as error:
            raise StoreError(
                "cluster.store_url needs the postgres extra: pip install '.[postgres]'"
            ) from error

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError, msgspec.DecodeError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            cause = cause.replace(self._password, "[redacted]") if self._password else cause
            raise StoreError(f"cannot use {self._name}: {cause}") from None
