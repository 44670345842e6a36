"""What the dashboard's feed is made of."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from hostler_master.accounts.caller import ANONYMOUS, Caller
from hostler_master.routing.record import RequestRecord
from hostler_master.status.cursors import Cursors
from hostler_master.status.table import MAX_REMOVALS, Table
from hostler_master.status.traffic import INTERVAL_SECONDS, KEPT_INTERVALS, Traffic, traffic_row
from hostler_master.store.keys import Permissions


class Row(BaseModel):
    value: int


def follow(table, facts, revision):
    """Facts that differ only in their last digit give the same row."""
    return table.follow(facts.items(), lambda fact: Row(value=fact // 10), revision)


def decoded(rows):
    return {key: json.loads(bytes(row)) for key, row in rows.items()}


states = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([10, 11, 20, 30]))


@given(st.lists(st.tuples(states, st.booleans(), st.booleans())))
def test_a_reader_of_changes_ends_with_the_whole_table_even_after_a_refresh_was_cut_short(steps):
    table, copy, seen = Table(1), {}, 0
    for revision, (facts, is_cut_short, is_read) in enumerate(steps, 1):
        if is_cut_short and facts:
            next(follow(table, facts, revision))
            continue
        list(follow(table, facts, revision))
        if is_read:
            copy = {key: row for key, row in (copy | decoded(table.changed_after(seen))).items() if row}
            assert (
                copy == decoded(table.rows()) == {key: {"value": fact // 10} for key, fact in facts.items()}
            )
            seen = revision


def test_only_a_row_that_reads_differently_is_a_change_and_removals_are_bounded():
    table = Table(1)
    list(follow(table, {"a": 10, "b": 10, "c": 10}, 1))
    list(follow(table, {"a": 11, "b": 20}, 2))
    assert decoded(table.changed_after(1)) == {"b": {"value": 2}, "c": None} and table.floor == 1
    list(follow(table, dict.fromkeys(map(str, range(MAX_REMOVALS)), 10), 3))
    list(follow(table, {}, 4))
    assert (table.floor, table.changed_after(0)) == (4, {})


def test_a_cursor_counts_only_where_it_was_given_out():
    ours, theirs = Cursors(), Cursors()
    assert ours.number_in([theirs.at(9), ours.at(4)]) == 4
    assert ours.number_in([theirs.at(9), "", ours.at(4) + "x", ours.at(-1)]) == 0


def record(model, ended_at, **fields):
    return RequestRecord("", "POST", "", 0, model=model, ended_at=ended_at, **{"status": 200, **fields})


def test_a_long_replys_tokens_are_spread_over_the_time_that_they_took():
    traffic = Traffic()
    traffic.add(record("M", 1012, seconds=30, first_token_seconds=20, completion_tokens=100))
    rows = sorted((traffic_row(each, ANONYMOUS) for each in traffic.recent(1012)), key=lambda row: row.start)
    assert [(row.start, row.tokens, row.requests) for row in rows] == [
        (1000, 30, 0),
        (1005, 50, 0),
        (1010, 20, 1),
    ]


@pytest.mark.parametrize(("patterns", "expected"), [((), (5, 3)), (("M",), (3, 1)), (("*",), (4, 2))])
def test_traffic_counts_errors_but_not_hang_ups_and_only_what_the_key_sees(patterns, expected):
    traffic = Traffic()
    for model, outcome in (
        ("M", {}),
        ("M", {"error": "cut"}),
        ("M", {"status": 499}),
        ("N", {"status": 502}),
    ):
        traffic.add(record(model, 1000, **outcome))
    traffic.add(record("", 1000, status=401))
    row = traffic_row(traffic.recent(1000)[0], Caller("wall", Permissions(("monitor",), models=patterns)))
    assert (row.requests, row.errors) == expected


def test_traffic_is_bounded():
    traffic = Traffic()
    for second in range(0, 5000, INTERVAL_SECONDS):
        traffic.add(record("M", second, seconds=3600, completion_tokens=1))
    assert len(traffic.recent(4999)) == KEPT_INTERVALS and traffic.recent(4000) == traffic.recent(6000) == []
