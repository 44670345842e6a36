"""A declaration's secrets are encrypted in the store, and no ordinary change loses them."""

import shutil

import pytest

from tests.support.processes import until
from tests.support.router import KEYS

SECRET = "typed-in-a-declaration"
DOCUMENT = {"engine": "external", "url": "http://127.0.0.1:9/v1", "api_key": SECRET}


def stored_bytes(router):
    return b"".join(
        file.read_bytes() for file in (router.folder / "router-store").rglob("*") if file.is_file()
    )


def restart(router, **changes):
    router.stop()
    return router.start(**changes)


def test_the_store_folder_holds_neither_a_secret_nor_the_key_to_it(fleet):
    router = fleet.router("solo", "standalone").start(models={"from_master": "any"})
    version = router.apply("cloud", **DOCUMENT)["version"]
    router.stop()
    key_file, stored = router.folder / "store.key", stored_bytes(router)
    assert (
        b"cloud" in stored and SECRET.encode() not in stored and key_file.read_bytes().strip() not in stored
    )
    assert key_file.stat().st_mode & 0o77 == 0 and router.start().declaration("cloud")["version"] == version


def test_either_the_key_file_or_a_current_token_opens_them(fleet):
    master = fleet.master()
    version = master.declare("cloud", **DOCUMENT).json()["version"]
    assert restart(master, cluster={"token": "second"}).declaration("cloud")["version"] == version
    (master.folder / "store.key").unlink()
    assert restart(master).declaration("cloud")["version"] == version

    shutil.move(master.folder / "store.key", fleet.home / "kept.key")
    assert restart(master, cluster={"token": KEYS["cluster"]}).listed("declarations") == []
    until(lambda: "cannot decrypt the declaration cloud; restore store.key" in master.log)
    master.declare("other", **DOCUMENT).raise_for_status()
    rows = restart(master, cluster={"token": [KEYS["cluster"], "second"]}).listed("declarations")
    assert [row["name"] for row in rows] == ["cloud", "other"]


@pytest.mark.processes
def test_a_further_master_needs_only_the_token_also_after_a_rotation(postgres, fleet):
    store = {"store_url": postgres.url}
    first = fleet.master("first", cluster=store)
    version = first.declare("cloud", **DOCUMENT).json()["version"]
    assert SECRET not in str(postgres.query("SELECT * FROM hostler_declarations"))
    before = postgres.query("SELECT * FROM hostler_data_keys ORDER BY wrapped")
    first.edit(cluster={"token": "rotated"})
    first.admin("reload").raise_for_status()
    until(lambda: postgres.query("SELECT * FROM hostler_data_keys ORDER BY wrapped") != before)
    second = fleet.master("second", cluster=store | {"token": "rotated"})
    assert second.declaration("cloud")["version"] == version
    assert fleet.master("stale", cluster=store).listed("declarations") == []
