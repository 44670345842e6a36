"""The ledger's one row, on SQLite."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from hostler_common.config.file import read_config
from hostler_common.errors import StoreError
from hostler_master.store.document import FORMAT
from hostler_master.store.store import Store


def store_in(folder):
    (folder / "config.yaml").write_text("cluster: {store_dir: .}")
    return closing(Store(read_config(folder / "config.yaml").require_config()))


def restore(folder, script):
    with closing(sqlite3.connect(folder / "hostler.db")) as database:
        database.executescript(script)


def test_a_store_from_a_newer_release_is_refused(tmp_path):
    with store_in(tmp_path) as store:
        restore(tmp_path, "UPDATE hostler_ledger SET format = 99")
        with pytest.raises(StoreError, match="from a newer Hostler"):
            store.update(lambda ledger: None)


def test_writers_that_race_lose_no_change(tmp_path):
    with store_in(tmp_path) as store, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store.update(lambda ledger: ledger.drained.append(str(n))), range(20)))
        assert len(store.update(lambda ledger: None)[1].drained) == 20


def stored_row(folder):
    with closing(sqlite3.connect(folder / "hostler.db")) as database:
        return database.execute("SELECT format, revision, document FROM hostler_ledger").fetchone()


def test_a_write_says_which_format_it_is_in(tmp_path):
    with store_in(tmp_path) as store:
        restore(tmp_path, f"UPDATE hostler_ledger SET format = {FORMAT - 1}")
        store.update(lambda ledger: ledger.drained.append("a"))
    assert stored_row(tmp_path)[0] == FORMAT


def test_a_read_writes_nothing(tmp_path):
    with store_in(tmp_path) as store:
        store.update(lambda ledger: ledger.drained.append("a"))
        before = stored_row(tmp_path)
        store.update(lambda ledger: None)
    assert stored_row(tmp_path) == before
