import threading

from hostler_master.store import client
from tests.support.embedded import embedded_master


async def test_a_store_that_hangs_is_reported_and_is_followed_again_once_it_answers(tmp_path, monkeypatch):
    async with embedded_master(tmp_path) as master:
        cache, answers = master.ledger_cache, threading.Event()
        monkeypatch.setattr(client, "MAX_SECONDS", 0.1)
        monkeypatch.setattr("hostler_master.store.store.Store.has_changed", lambda *_: answers.wait(20))
        await cache.changes.wait_until(lambda: cache.store_error, 20)
        reported = cache.store_error
        monkeypatch.undo()
        answers.set()
        await cache.changes.wait_until(lambda: not cache.store_error, 20)
        await master.join("a")
        assert "did not answer" in reported and "M" in cache.by_id
