"""The bounds on stored responses, which must hold on SQLite and on PostgreSQL."""

from hostler_master.store import responses
from hostler_master.store.responses import KEPT_DAYS, Link
from hostler_master.store.usage import DAY


def check_bounds(connection, monkeypatch):
    def add(row, conversation, day, owner="ann", size=10):
        responses.add(connection, Link(row, conversation, 0), owner, conversation, "x" * size, "", day * DAY)

    def kept():
        return [row for row in ("a", "a2", "b", "c", "d", "e", "bobs") if responses.find(connection, row)]

    monkeypatch.setattr(responses, "MAX_BYTES", 100)
    add("bobs", "bobs", 0, owner="bob")
    add("a", "a", 1)
    add("b", "b", 2, size=50)
    add("a2", "a", 3)
    add("c", "c", 4, size=40)
    assert kept() == ["a", "a2", "c", "bobs"]  # The first is the oldest row, but its conversation went on.
    assert responses.turns_up_to(connection, "a2").keys() == {"a", "a2"}
    assert responses.drop_old(connection, (KEPT_DAYS + 2) * DAY) and kept() == ["a", "a2", "c"]
    monkeypatch.setattr(responses, "MAX_RESPONSES", 3)
    add("d", "d", 5)
    assert kept() == ["c", "d"]
