"""Limits, patterns, and the usage tables, with a clock that the test moves."""

from functools import partial

import pytest

from hostler_common.config.settings import Cluster, Config
from hostler_common.errors import OverLimit
from hostler_common.patterns import matches
from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.accounts.rate_limiter import RateLimiter
from hostler_master.accounts.usage_buffer import UsageBuffer
from hostler_master.routing.record import Attempt, RequestRecord
from hostler_master.status.history import MAX_RECORDS, MAX_TURNED_AWAY, History
from hostler_master.store import keys, usage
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


def save(store, buffer):
    buffer.seal(MIDNIGHT)
    batch = buffer.batches[-1]
    store.transact(partial(usage.save, batch=batch))
    buffer.apply_stored_totals(store.transact(partial(usage.read_activity, seen=0))[1], batch)
    return batch


def rows(store, *by):
    found = store.transact(partial(usage.summarize, query=UsageQuery(by, 0), limit=100))
    return [tuple(row.values()) for row in found]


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
