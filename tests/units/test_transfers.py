"""Files on their way from a hub that misbehaves into a cache that others share."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hostler_common.backoff import Backoff
from hostler_common.config.settings import Config
from hostler_common.errors import OverLimit, Unavailable
from hostler_common.spec import hub_client
from hostler_common.spec.hub import Layout, parse_reference
from hostler_common.spec.hub_client import resolve
from hostler_node.downloads import transfer
from hostler_node.downloads.cache import Cache, key_of
from hostler_node.downloads.transfer import Transfer
from tests.support.processes import until

SIZE = 400_000


def weights(seed):
    return random.Random(seed).randbytes(SIZE)


@pytest.fixture(autouse=True)
def quick(hub, monkeypatch):
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(transfer, "BACKOFF", Backoff(0, 0))


@pytest.fixture
def cache_of(tmp_path):
    def cache_of(node_id):
        settings = {"file": tmp_path, "cluster": {"node_id": node_id}, "models": {"cache_dir": "cache"}}
        return Cache(Config.model_validate(settings, context={"base": tmp_path, "windows": False}))

    return cache_of


@pytest.fixture
def cache(cache_of):
    return cache_of("a")


@pytest.fixture
def publish(hub):
    def publish(name, files=None):
        hub.publish(f"acme/{name}", files or {"m.gguf": weights(name)})
        return resolve(parse_reference(f"hf:acme/{name}", Layout.EITHER), 20)

    return publish


def fetch(cache, pin, timeout=20):
    Transfer(cache, pin, timeout).run([])
    return {file.path: (cache.folder(pin) / file.path).read_bytes() for file in pin.files}


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["cut", "cut"], [0, SIZE // 2, SIZE * 3 // 4]),
        (["stall"], [0, SIZE // 2]),
        (["cut", "corrupt"], [0, SIZE // 2, 0]),
        (["cut", "ignore_range"], [0, 0]),
        (["too_long"], [0, 0]),
        ([503, 429], [0]),
    ],
)
def test_a_transfer_resumes_and_only_the_right_bytes_get_the_name(hub, cache, publish, faults, starts):
    pin = publish("m")
    hub.faults += faults
    assert fetch(cache, pin, timeout=1 if "stall" in faults else 20) == {"m.gguf": weights("m")}
    assert [start for _, start in hub.transfers] == starts


def test_a_transfer_waits_as_long_as_a_rate_limit_says_unless_that_is_very_long(
    hub, cache, publish, monkeypatch
):
    pin, pauses = publish("m"), []
    hub.rate_limits += [55, 3000]
    transfer = Transfer(cache, pin, 20)
    monkeypatch.setattr(transfer.stop, "wait", pauses.append)
    with pytest.raises(OverLimit) as caught:
        transfer.run([])
    assert pauses == [55] and caught.value.retry_after == 3000


@pytest.mark.parametrize(
    ("fault", "error"), [("corrupt", r"wrong hash \(sha256\) 3 times"), (500, "answered 500")]
)
def test_a_transfer_that_gets_nowhere_gives_up_with_nothing_in_place(hub, cache, publish, fault, error):
    pin = publish("m")
    hub.faults += [fault] * 10
    with pytest.raises(Unavailable, match=error):
        fetch(cache, pin)
    assert not cache.is_whole(pin) and not list(cache.folder(pin).iterdir()) and hub.faults


def test_a_folders_small_files_are_checked_too_and_the_token_stays_off_the_cdn(
    hub, cache, publish, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", hub.tokens.setdefault("acme/m", "hf_secret"))
    files = {"config.json": b"{}", "empty.txt": b"", "model.safetensors": weights(1)}
    pin = publish("m", served := dict(files))
    served["config.json"] = b"[]"
    with pytest.raises(Unavailable, match=r"config\.json arrived with the wrong hash"):
        fetch(cache, pin)
    served.update(files)
    assert fetch(cache, pin) == files and not hub.tokens_at_cdn


def test_a_new_revision_fetches_only_the_files_that_changed(hub, cache, publish):
    for config in (b"{}", b"{ }"):
        files = {"config.json": config, "model.safetensors": weights(1)}
        assert fetch(cache, publish("m", files)) == files
    assert [path for path, _ in hub.transfers] == ["config.json", "model.safetensors", "config.json"]


def test_nodes_that_share_a_cache_fetch_once_and_one_finishes_what_another_began(hub, cache_of, publish):
    pin, gate = publish("m"), hub.hold()
    first, *others = transfers = [Transfer(cache_of(name), pin, 20) for name in "abc"]
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(first.run, [])]
        until(lambda: first.done_bytes == SIZE // 2)
        runs += [threads.submit(other.run, []) for other in others]
        until(lambda: all(each.done_bytes > SIZE // 3 for each in transfers))
        first.stop.set()
        gate.set()
        assert [type(run.exception()) for run in runs] == [Unavailable, type(None), type(None)]
    assert all(start > SIZE // 2 for _, start in hub.transfers[1:]) and len(hub.transfers) <= 2
    assert fetch(cache_of("d"), pin) == {"m.gguf": weights("m")}


@pytest.fixture
def room_for(cache, monkeypatch):
    """Makes the cache's disk as large as this many models, and a little more."""

    def disk_usage(count):
        used = sum(
            {
                (s := file.stat()).st_ino: s.st_size for file in cache.root.rglob("*") if file.is_file()
            }.values()
        )
        return SimpleNamespace(total=(total := int(SIZE * (count + 0.5))), free=total - used)

    return lambda count: monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage(count))


def test_space_comes_from_the_oldest_unused_downloads_and_from_nothing_else(
    cache, cache_of, publish, room_for
):
    room_for(4)
    pins = {name: publish(name) for name in ("theirs", "ours", "old", "recent", "new")}
    for age, name in enumerate(["theirs", "ours", "old", "recent"]):
        fetch(cache, pins[name])
        os.utime(cache.pin_file(key_of(pins[name])), (age, age))
    strangers = [cache.root / "mine.gguf", cache.folder(pins["old"]) / "notes.txt"]
    for file in strangers:
        file.write_text("keep")
    cache_of("b").claim({key_of(pins["theirs"])})
    cache.claim({key_of(pins["ours"])})
    for age, name in enumerate(["theirs", "ours"]):
        os.utime(cache.pin_file(key_of(pins[name])), (age, age))

    fetch(cache, pins["new"])
    assert [name for name, pin in pins.items() if not cache.is_whole(pin)] == ["old"]
    assert all(file.exists() for file in strangers)
    with pytest.raises(Unavailable, match="free some space there"):
        fetch(cache, publish("huge", {"m.gguf": weights(1) * 3}))
    assert [name for name, pin in pins.items() if not cache.is_whole(pin)] == ["old"]

    for claim in (cache.root / ".hostler/claims").iterdir():  # b has been gone for long
        os.utime(claim, (0, 0))
    fetch(cache, publish("huge", {"m.gguf": weights(1) * 3}))
    assert [name for name, pin in pins.items() if cache.is_whole(pin)] == ["ours"]


def test_a_download_leaves_the_room_that_a_running_one_needs(hub, cache, publish, room_for):
    room_for(1)
    first, second, gate, arriving = Transfer(cache, publish("1"), 20), publish("2"), hub.hold(), []
    with ThreadPoolExecutor() as threads:
        running = threads.submit(first.run, arriving)
        until(lambda: first.done_bytes)
        with pytest.raises(Unavailable, match="to spare"):
            Transfer(cache, second, 20).run(arriving)
        gate.set()
        assert running.result() is None and not arriving


@pytest.fixture
def in_parts(hub, publish, monkeypatch):
    """A pin of one file, which comes in 20 parts from a gated repository."""
    monkeypatch.setattr(hub_client, "PART_BYTES", SIZE // 20 + 7)
    monkeypatch.setattr(hub_client, "MIN_BYTES_IN_PARTS", SIZE // 5)
    monkeypatch.setenv("HF_TOKEN", hub.tokens.setdefault("acme/parts", "hf_secret"))
    return publish("parts")


def test_a_large_file_comes_over_several_connections_and_the_cdn_gets_no_token(hub, cache, in_parts):
    together = threading.Barrier(hub_client.CONNECTIONS - 1, timeout=10)

    def meet(first, _):
        if 0 < first < hub_client.CONNECTIONS * hub_client.PART_BYTES:
            together.wait()

    hub.on_request = meet
    assert fetch(cache, in_parts) == {"m.gguf": weights("parts")}
    assert not (together.broken or hub.tokens_at_cdn or hub.transfers)


@pytest.mark.parametrize("fault", ["cut", "corrupt", "too_long", "ignore_range", 403, 503])
@pytest.mark.parametrize("at", [0, SIZE // 2])
def test_a_part_that_fails_is_fetched_again(hub, cache, in_parts, fault, at):
    faults = [503 if (fault, at) == (403, 0) else fault]  # At the first, it would be the hub's own refusal.
    hub.on_request = lambda start, end: faults.pop() if faults and start <= at < end else None
    assert fetch(cache, in_parts) == {"m.gguf": weights("parts")} and not faults
