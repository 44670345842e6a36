"""When lessons are published, how many wait for the store, and how it folds them."""

import sqlalchemy as sql

from hostler_common.rpc.route_pb2 import Lesson
from hostler_master.learning import steps
from hostler_master.learning.inbox import MAX_LESSONS_A_KEY, Inbox
from hostler_master.store import learning
from hostler_master.store.learning import Subject
from hostler_master.store.migrations import migrate


def test_steps_come_soon_at_first_and_then_only_every_so_often():
    subject, moments = Subject("M"), []
    for second in range(1, 7200):
        subject = steps.with_lessons(subject, 1, second, 600)
        if steps.is_due(subject, second):
            subject = steps.published(subject, second, second)
            moments.append(second)
    assert moments[0] == 6 and moments[-1] - moments[-2] == 601 and len(moments) < 35
    assert subject.lessons + subject.waiting == 7199


def test_one_key_cannot_fill_the_inbox_and_a_node_cannot_store_what_is_no_line():
    inbox = Inbox()
    for _ in range(MAX_LESSONS_A_KEY + 5):
        inbox.add("ann", Lesson(subject="M", learned=b"{}"), 0)
    for data in (b"\xff", b"a\0", b"a\nb", b"x" * 100_000, b"{}"):
        inbox.add("bob", Lesson(subject="N", learned=data), 0)
    assert len(inbox.lines["M"]) == MAX_LESSONS_A_KEY and inbox.lines["N"] == ["{}"]


def test_a_fold_replaces_only_what_was_published_and_a_late_one_undoes_nothing():
    migrate(engine := sql.create_engine("sqlite://"))
    with engine.begin() as connection:

        def published_at(revision):
            learning.write_subject(connection, Subject("M", revision))
            return learning.read_published(connection, "M")[1:]

        for revision, line in ((1, "a"), (2, "b"), (4, "c")):
            learning.append(connection, revision, {"M": [line], "N": ["other"]})
        assert published_at(3) == (2, b"a\nb")
        learning.replace_with_merged(connection, "M", 2, "ab")
        assert published_at(5) == (4, b"ab\nc")
        learning.replace_with_merged(connection, "M", 4, "abc")
        learning.replace_with_merged(connection, "M", 2, "ab")  # another master's
        assert published_at(5) == (4, b"abc")
        learning.reset(connection, "M", 0)
        learning.replace_with_merged(connection, "M", 4, "abc")
        assert published_at(5) == (0, b"")
