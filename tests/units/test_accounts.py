"""Limits, patterns, and the usage tables, with a clock that the test moves."""

import asyncio
import threading
import time
from functools import partial

import pytest

from hostler_common.config.settings import Auth, Cluster, Config
from hostler_common.errors import OverLimit, StoreError, Unconfirmed
from hostler_common.patterns import matches
from hostler_master.accounts.accounts import Accounts
from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.accounts.rate_limiter import RateLimiter
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.api.admin import auditing
from hostler_master.routing.record import Attempt, RequestRecord
from hostler_master.status.history import MAX_RECORDS, MAX_TURNED_AWAY, History
from hostler_master.store import idempotency, key_names, keys, spans, usage
from hostler_master.store.client import StoreClient, not_saved
from hostler_master.store.keys import Permissions, StoredKey
from hostler_master.store.store import Store
from hostler_master.store.usage import DAY, HOUR, UsageQuery

MIDNIGHT = 20_000 * DAY


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    url = request.getfixturevalue("postgres").url if request.param == "postgresql" else ""
    cluster = Cluster.model_construct(store_dir=tmp_path, store_url=url)
    store = Store(Config.model_construct(file=tmp_path / "config.yaml", cluster=cluster))
    yield store
    store.close()


def save(store, buffer, now=MIDNIGHT):
    buffer.seal(now)
    batch = buffer.batches[-1]
    store.transact(partial(usage.save, batch=batch))
    buffer.apply_stored_totals(store.transact(partial(usage.read_activity, seen=0, day=now // DAY)), batch)
    return batch


def rows(store, *by):
    totals = {}
    store.transact(
        partial(usage.add_to_totals, span=usage.HOURS >= 0, query=UsageQuery(by, 0), totals=totals)
    )
    return [(*group, *totals[group]) for group in sorted(totals)]


def test_masters_add_up_a_batch_counts_once_and_a_day_starts_afresh(store):
    one, other = UsageBuffer("one"), UsageBuffer("other")
    one.add(MIDNIGHT - 1, "ann", "M", 1, 100, 0, 0)
    one.add(MIDNIGHT, "ann", "M", 1, 5, 2, 1)
    other.add(MIDNIGHT + 1, "ann", "M", 1, 10, 0, 0)
    assert one.tokens_today("ann", MIDNIGHT) == 7
    batch = save(store, one)
    store.transact(partial(usage.save, batch=batch))  # as after an answer that was lost
    save(store, other)
    one.add(MIDNIGHT - 1, "ann", "M", 1, 100, 0, 0)  # from a master whose clock is behind
    save(store, one)
    assert [buffer.tokens_today("ann", MIDNIGHT) for buffer in (one, other)] == [17, 17]
    assert one.tokens_today("ann", MIDNIGHT + DAY) == 0
    assert rows(store, "hour") == [(MIDNIGHT // HOUR - 1, 2, 200, 0, 0), (MIDNIGHT // HOUR, 2, 15, 2, 1)]


def test_a_clock_that_was_ahead_for_one_request_stops_no_daily_limit(store):
    buffer = UsageBuffer("one")
    for now, tokens in ((MIDNIGHT, 5), (MIDNIGHT + 30 * DAY, 1000)):
        buffer.add(now, "ann", "M", 1, tokens, 0, 0)
        buffer.note_use("ann", now)
        save(store, buffer, now)
    assert buffer.tokens_today("ann", MIDNIGHT) == 5
    restarted = UsageBuffer("two")
    restarted.add(MIDNIGHT + 9, "ann", "M", 1, 10, 0, 0)
    restarted.note_use("ann", MIDNIGHT + 9)
    save(store, restarted, MIDNIGHT + 9)
    assert (restarted.tokens_today("ann", MIDNIGHT), restarted.last_used("ann")) == (15, MIDNIGHT + 9)


async def test_a_clock_that_is_years_ahead_deletes_nothing_until_that_time_has_really_passed(store, tmp_path):
    now, buffer = int(time.time()), UsageBuffer("one")
    buffer.add(now, "ann", "M", 1, 10, 0, 0)
    save(store, buffer, now)
    key = StoredKey("digest", "ann", Permissions(("tools",)), now, now + 90 * DAY)
    store.transact(partial(keys.restore, keys=[key], seen=0))
    config = Config.model_construct(auth=Auth(), cluster=Cluster.model_construct(store_dir=tmp_path))
    accounts = Accounts(config, store, time.monotonic)

    def kept():
        return len(rows(store, "key")), len(store.transact(partial(keys.read_since, seen=0))[1])

    for seconds_run in (5, HOUR, HOUR):
        await accounts.drop_old_rows(now + 730 * DAY, seconds_run)
    assert kept() == (1, 1)
    await accounts.drop_old_rows(now + 730 * DAY, 730 * DAY)
    assert kept() == (0, 0)
    await accounts.close()


async def test_a_long_report_is_read_in_short_transactions(store, monkeypatch):
    monkeypatch.setattr(spans, "SPAN_ROWS", 30)
    buffer, client, totals = UsageBuffer("one"), StoreClient(store, ""), {}
    for hour in range(240):
        buffer.add(MIDNIGHT + hour * HOUR, "ann", "M", 1, 10, 0, 0)
    save(store, buffer)
    read = partial(usage.add_to_totals, query=UsageQuery(["key"], 0), totals=totals)
    so_far = [totals["ann",][0] async for _ in spans.read_in_spans(client, usage.HOURS, 0, read)]
    assert so_far == [48, 96, 144, 192, 240, 240]
    client.close()


async def test_a_transaction_whose_caller_has_given_up_takes_no_effect(store):
    client, thaw, ended = StoreClient(store, ""), threading.Event(), threading.Event()

    def update():
        try:
            store.update(lambda ledger: (thaw.wait(), ledger.drained.append("a")))
        finally:
            ended.set()

    with pytest.raises(StoreError) as refusal:
        await client.call(update, 0.05)
    thaw.set()
    await asyncio.to_thread(ended.wait)
    assert type(refusal.value) is StoreError and store.update(lambda ledger: None)[1].drained == []
    client.close()


async def test_a_change_that_was_committed_but_not_confirmed_says_so_and_is_audited(store, monkeypatch):
    client, thaw = StoreClient(store, ""), threading.Event()
    with pytest.raises(StoreError) as refusal:
        await client.call(lambda: (store.update(lambda ledger: ledger.drained.append("a")), thaw.wait()), 2)
    thaw.set()
    logged = []
    monkeypatch.setattr(auditing, "audit", lambda *given, **details: logged.append((*given, details)))
    with (
        pytest.raises(Unconfirmed, match="may have been saved"),
        auditing.audited(ANONYMOUS, "drain", node="a"),
    ):
        raise not_saved(refusal.value)
    assert logged == [("anonymous", "drain", {"node": "a", "outcome": "unconfirmed"})]
    client.close()


def test_a_yaml_key_keeps_its_name_and_no_other_key_ever_gets_it(store):
    def names(*secrets):
        listed = [("inference", secret) for secret in secrets]
        found, _ = store.transact(partial(key_names.claim, keys=listed))
        return [found[key] for key in listed]

    assert names("a", "b") == ["inference", "inference-2"]
    assert names("b") == ["inference-2"]
    assert names("c", "b", "a") == ["inference-3", "inference-2", "inference"]


def test_a_callers_stored_replies_are_bounded_and_push_out_no_others(store, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_REPLY_BYTES", 10)
    monkeypatch.setattr(idempotency, "MAX_REQUESTS", 3)

    def claim(request):
        caller, now = request[:3], MIDNIGHT + int(request[3:])
        return store.transact(
            partial(idempotency.claim, request=request, caller=caller, fingerprint="", now=now)
        )

    requests = ["ann0", "bob1", "bob2", "bob3"]
    for request in requests:
        assert claim(request) is None
        store.transact(partial(idempotency.finish, request=request, caller=request[:3], reply="reply"))
    assert [claim(request).reply for request in requests] == ["reply", "", "reply", "reply"]
    with pytest.raises(OverLimit):
        claim("bob4")


def test_old_hours_become_days_and_the_oldest_rows_and_keys_go(store):
    buffer = UsageBuffer("one")
    for age in (35, 36, 400, 401):
        for hour in (0, 5, 23):
            buffer.add(MIDNIGHT - age * DAY + hour * HOUR, "ann", "M", 1, 10, 1, 0)
    save(store, buffer)
    by_day = rows(store, "day", "key")
    while store.transact(partial(usage.tidy, now=MIDNIGHT + HOUR)):
        pass
    assert rows(store, "day", "key") == by_day[1:] and len(by_day) == 4
    assert [requests for _, requests, *_ in rows(store, "hour")] == [3, 3, 1, 1, 1]

    ends = {"live": {}, "lately": {"revoked_at": 200}, "long ago": {"expires_at": 99}}
    stored = [StoredKey(name, name, Permissions(("tools",)), 1, **end) for name, end in ends.items()]
    store.transact(partial(keys.restore, keys=stored, seen=0))
    store.transact(partial(keys.drop_ended, before=100))
    assert {key.name for key in store.transact(partial(keys.read_since, seen=0))[1]} == {"live", "lately"}


def test_no_minute_holds_more_than_the_limit_and_retry_after_is_exact():
    limiter, caller = RateLimiter(), Caller("ann", Permissions((), requests_per_minute=2, concurrency=1))
    with limiter.admit(caller, 0), pytest.raises(OverLimit, match="concurrency"):
        limiter.admit(caller, 1)
    limiter.admit(caller, 50).release()
    limiter.forget_idle(55)
    with pytest.raises(OverLimit) as refusal:
        limiter.admit(caller, 55)
    assert refusal.value.retry_after == 5
    limiter.admit(caller, 60).release()
    with pytest.raises(OverLimit) as refusal:
        limiter.admit(caller, 61)
    assert refusal.value.retry_after == 49


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("qwen*", "qwen", "Qwen3"),
        ("qwen", "qwen", "qwen-2"),
        ("read", "read", "read\n"),
        ("*_get", "a\nb_get", "a_get_all"),
        ("a.b", "a.b", "axb"),
        ("a?[bc]|d", "a?[bc]|d", "axb"),
        ("*a" * 100 + "b", "a" * 100 + "b", "a" * 10_000),
    ],
    ids=range(7),
)
def test_only_a_star_is_special(pattern, inside, outside):
    assert matches(("other", pattern), inside) and not matches(("other", pattern), outside)


def test_the_history_is_bounded_and_refusals_push_out_no_served_request():
    history = History()
    for number in range(MAX_RECORDS + 1):
        history.add(RequestRecord(str(number), "", "", number, attempts=[Attempt("a")] * 20, status=200))
    for _ in range(MAX_RECORDS):
        history.add(RequestRecord("refused", "", "", 0.5, status=429))
    records = list(history.visible_to(ANONYMOUS))
    assert len(records) == MAX_RECORDS + MAX_TURNED_AWAY and len(records[0].attempts) == 8
    assert (records[0].request_id, records[MAX_RECORDS - 1].request_id) == (str(MAX_RECORDS), "1")
