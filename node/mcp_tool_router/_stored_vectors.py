"""Keeps the vectors of tools' texts in a SQLite file. It needs numpy, and it blocks."""

import logging
import sqlite3
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np

from mcp_tool_router._vectors import Vectors
from mcp_tool_router.embedders import is_same_model

log = logging.getLogger("hostler.ranking")

MAX_BYTES = 2 * 1024**3
_DAY_SECONDS = 86_400
_SCHEMA = """
CREATE TABLE IF NOT EXISTS models (id INTEGER PRIMARY KEY, signature BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, day INTEGER NOT NULL, vector BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS vectors_by_day ON vectors (day);
"""


class StoredVectors:
    """One model's vectors, by a hash of their text. Threads, processes and other models may share the file.

    It is only a cache. A file that is damaged is begun afresh, and one that cannot be used is done without.
    """

    def __init__(self, file: Path, signature: Vectors) -> None:
        """`signature` is the model's vector for a fixed text, as an embedder has no name to go by."""
        self._file = file
        self._signature = signature
        self._lock = threading.Lock()
        self._warning = ""

    def read(self, texts: Sequence[str]) -> dict[str, Vectors]:
        return self._exchange(texts, {})

    def write(self, vectors: Mapping[str, Vectors]) -> None:
        self._exchange((), vectors)

    def _exchange(self, wanted: Sequence[str], new: Mapping[str, Vectors]) -> dict[str, Vectors]:
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._lock, closing(sqlite3.connect(self._file)) as database, database:
                database.executescript(_SCHEMA)
                model, today = self._model_in(database), int(time.time() // _DAY_SECONDS)
                found = {text: self._read(database, _key(model, text), today) for text in wanted}
                rows = [(_key(model, text), today, vector.tobytes()) for text, vector in new.items()]
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
                if rows:
                    _hold_size(database)
            return {text: vector for text, vector in found.items() if vector is not None}
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self._file.unlink()
            if self._warning != str(error):
                self._warning = str(error)
                log.warning(
                    "cannot use the tool vectors in %s (%s), so they are made anew", self._file, error
                )
            return {}

    def _model_in(self, database: sqlite3.Connection) -> int:
        ours = self._signature
        for model, stored in database.execute("SELECT id, signature FROM models ORDER BY id").fetchall():
            if is_same_model(ours.tolist(), _vector(stored).tolist()):
                return int(model)
        return database.execute("INSERT INTO models (signature) VALUES (?)", [ours.tobytes()]).lastrowid or 0

    def _read(self, database: sqlite3.Connection, key: bytes, today: int) -> Vectors | None:
        row = database.execute("SELECT day, vector FROM vectors WHERE key = ?", [key]).fetchone()
        if row is None or len(row[1]) != self._signature.nbytes:
            return None
        if row[0] != today:
            database.execute("UPDATE vectors SET day = ? WHERE key = ?", [today, key])
        return _vector(row[1])


def _hold_size(database: sqlite3.Connection) -> None:
    """Past the limit, drops the tenth that has gone unused for longest."""
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    if (pages - free) * size > MAX_BYTES:
        oldest = "SELECT rowid FROM vectors ORDER BY day LIMIT (SELECT count(*) / 10 + 1 FROM vectors)"
        database.execute(f"DELETE FROM vectors WHERE rowid IN ({oldest})")


def _key(model: int, text: str) -> bytes:
    return blake2b(f"{model} {text}".encode(errors="surrogatepass"), digest_size=16).digest()


def _vector(stored: bytes) -> Vectors:
    return np.frombuffer(stored, np.float32)
