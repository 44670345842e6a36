"""The SQLite store's file, which is put back whole if it is deleted under a running master. Blocking."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from hostler_common.errors import StoreError


class SqliteFile:
    """Owns an idle connection, which keeps a deleted file readable. One thread at a time may call it."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "hostler.db"
        self.carried_over = folder / "hostler.db.moved"  # what it is renamed to once PostgreSQL has its data
        self._kept: sqlite3.Connection | None = None
        self._inode: int | None = None

    def is_unchanged(self) -> bool:
        """Returns whether the path still leads to the file that was opened."""
        with suppress(OSError):
            return self.path.stat().st_ino == self._inode
        return False

    def open(self) -> None:
        """Makes or restores the file if it is missing. Raises StoreError, OSError or sqlite3.Error."""
        if not self.path.exists():
            if self._kept is None and self.carried_over.exists():
                raise StoreError(
                    f"the store in {self.path.parent} has moved to PostgreSQL; set cluster.store_url again, "
                    f"or rename {self.carried_over.name} to {self.path.name} for the data as it was then"
                )
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._write_again()
        if not self.is_unchanged():
            self.close()
            self._inode = self.path.stat().st_ino
            self._kept = sqlite3.connect(self.path, check_same_thread=False)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = self._inode = None

    def _write_again(self) -> None:
        copy = self.path.with_suffix(".new")
        copy.unlink(missing_ok=True)
        copy.touch(0o600)  # It holds usage, and traces of users' questions.
        if self._kept is not None:
            with closing(sqlite3.connect(copy)) as target:
                try:
                    self._kept.backup(target)
                except sqlite3.DatabaseError as error:
                    # A damaged file is given up, and its contents are written again from memory.
                    if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                        raise
        os.replace(copy, self.path)
