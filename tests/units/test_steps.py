"""When lessons are published, and how many wait for the store."""

from hostler_common.route_pb2 import Lesson
from hostler_master.learning import steps
from hostler_master.learning.inbox import MAX_LESSONS_A_KEY, Inbox
from hostler_master.store.learning import Subject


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
